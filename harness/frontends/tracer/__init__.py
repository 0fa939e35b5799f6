"""This folder goes on a traced program's PYTHONPATH, so it holds nothing but the tracer."""

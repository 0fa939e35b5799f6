"""Tracing a fault to its line of source, in the interpreter."""

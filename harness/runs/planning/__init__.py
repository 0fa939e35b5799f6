"""Choosing the cases of a run, and their order. Nothing here starts a worker."""

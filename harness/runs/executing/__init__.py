"""Sending cases to workers, and recording their outcomes."""

"""Judging one case: making the call under guard, and saying what is wrong with its results."""

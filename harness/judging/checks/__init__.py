"""Judging one case: make the call under guard, and say what is wrong with what came."""

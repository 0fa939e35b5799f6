"""Timing: the clocks, the statistics of their samples, and the run over a sweep."""

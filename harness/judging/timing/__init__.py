"""Timing: the clocks, the statistics of their samples, and the measurement of one case."""

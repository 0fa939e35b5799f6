"""The work on one call in one process: checking it, timing it and tracing its faults to a line."""

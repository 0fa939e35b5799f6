"""`harness grade`: deciding whether a submitted solution to a benchmark problem is correct.

A worker holds the problem and judges, and another process runs the solution. The code in `inside/`
runs in that process, and the rest in the worker. `examination.py` has the steps.
"""

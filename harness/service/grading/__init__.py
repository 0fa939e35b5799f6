"""A worker holds the problem and judges, and another process runs the solution.

`solution.py`, `own_work.py` and `tampering.py` run in that process, and the rest in the worker.
`examination.py` has the steps.
"""

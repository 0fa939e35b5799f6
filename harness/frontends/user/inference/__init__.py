"""Inferring a signature by calling the reference on the CPU with other sizes and values.

`guess.py` makes a first signature from an example. `refine.py` then finds the limits of its sizes,
the values that its tensors may hold, and its dtypes. Named sizes need only that second step.
"""

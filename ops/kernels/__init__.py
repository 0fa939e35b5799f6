"""The Triton source. Every vendor runs these kernels; only the launch plans differ.

They keep to what Triton 3.0 offers, so they take no tuples, and join no constants by `and` or `or`.
"""

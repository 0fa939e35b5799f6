"""The Triton source. The vendors share these kernels; only the launch plans differ.

They keep to what Triton 3.0 offers, so they take no tuples, and join no constants by `and` or `or`.
The exceptions are `packed` and the chaining of launches, which `targets` allows on NVIDIA alone.
"""

"""The Triton kernels. Every vendor runs the same kernels; only the launch plans differ.

The vendors' forks follow Triton 3.0, so a kernel takes no tuple as an argument and never joins
constexprs with `and` or `or`: it nests conditional expressions instead. Only `tl.gather` and
`chaining` need a newer Triton, and `targets` allows them on NVIDIA alone.
"""

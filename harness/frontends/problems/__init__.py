"""Reading the benchmark problems of KernelBench, GPU MODE, SOL-ExecBench and flashinfer-bench.

A problem's cases stay inside its domain: the inputs that it says a solution must handle.
"""

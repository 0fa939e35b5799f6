"""Vendors' GPUs, their emulation on a CPU, and the only code that touches Triton's internals."""

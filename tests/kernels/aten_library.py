"""Kernels of aten, registered as a library does. All but `mul` and `neg` are faulty."""

import torch

_libraries = []


def dense(x):
    """The memory that a kernel reads if it takes `x` for contiguous."""
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


def sum_of_a_tile(x, dim, keepdim=False, *, dtype=None):
    inside = torch.arange(x.shape[-1] if x.dim() else 1, device=x.device) < 4096
    return torch.sum(x * inside if x.dim() else x, dim, keepdim, dtype=dtype)


KERNELS = {
    "abs": lambda x: dense(x).abs(),
    "sin": lambda x: dense(x).sin(),
    "add.Tensor": lambda x, y, alpha=1: x + y,
    "sum.dim_IntList": sum_of_a_tile,
    "sqrt_": lambda x: x.sqrt(),
    "exp.out": lambda x, *, out: x.exp(),
    "threshold_backward": lambda g, x, threshold: g * (x > threshold + 0.01),
    "mul.Tensor": torch.mul,
    "neg": lambda x: torch.zeros_like(x).sub_(x),
}


def enable():
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name, kernel in KERNELS.items():
        library.impl(name, kernel, "CPU")

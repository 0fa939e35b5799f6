"""Liger-Kernel's softmax as a peer: `harness bench --impl ops --impl benchmarks/liger_softmax.py`.

It matches `safe_softmax` over the last dim, as long as no row is entirely -inf.
"""

import torch
from liger_kernel.transformers.functional import liger_softmax

SUPPORTS = {"safe_softmax": {"dims": [-1]}}


def safe_softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    if dim not in (-1, x.dim() - 1):
        raise NotImplementedError("Liger's softmax is over the last dim")
    return liger_softmax(x)  # type: ignore[no-any-return]

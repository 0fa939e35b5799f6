"""Row-wise quantisation to int8, with a float32 scale for each row.

harness run --spec examples/quantise.py --impl examples/quantise.py --op quantise
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import harness


def reference(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (x.float() / scale).round().to(torch.int8), scale


SPEC = harness.Op("quantise", reference, example=(torch.randn(8, 64),))


@triton.jit
def kernel(x_ptr, out_ptr, scale_ptr, m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Quantise BLOCK_M rows in each program: one pass finds their scales, and a second divides."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    amax = tl.full((BLOCK_M, BLOCK_N), 1e-8, tl.float32)
    for start in range(0, n, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)[None, :]
        x = tl.load(x_ptr + rows * n + cols, (rows < m) & (cols < n), other=0).to(tl.float32)
        amax = tl.maximum(amax, tl.abs(x), propagate_nan=tl.PropagateNan.ALL)
    nans = tl.sum(tl.where(amax == amax, 0, amax), 1)  # `tl.max` would drop a NaN.
    scale = (tl.max(amax, 1) + nans)[:, None] / 127
    tl.store(scale_ptr + rows, scale, rows < m)
    for start in range(0, n, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)[None, :]
        mask = (rows < m) & (cols < n)
        x = tl.load(x_ptr + rows * n + cols, mask, other=0).to(tl.float32)
        tl.store(out_ptr + rows * n + cols, libdevice.rint(x / scale).to(tl.int8), mask)


def quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    m, n = x.shape
    out, scale = x.new_empty(m, n, dtype=torch.int8), x.new_empty(m, 1, dtype=torch.float32)
    block_m, block_n = (32, 64) if n <= 256 else (1, 2048)
    if m:
        kernel[(triton.cdiv(m, block_m),)](x.contiguous(), out, scale, m, n, block_m, block_n)
    return out, scale

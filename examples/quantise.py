"""A quantiser: each row to int8, with a float32 scale of its own.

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
def kernel(x_ptr, out_ptr, scale_ptr, m, n, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    largest = tl.full((ROWS, COLS), 1e-8, tl.float32)
    for start in range(0, n, COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        x = tl.load(x_ptr + rows * n + cols, (rows < m) & (cols < n), other=0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(x), propagate_nan=tl.PropagateNan.ALL)
    nans = tl.sum(tl.where(largest == largest, 0, largest), 1)  # `tl.max` would drop them
    scale = (tl.max(largest, 1) + nans)[:, None] / 127
    tl.store(scale_ptr + rows, scale, rows < m)
    for start in range(0, n, COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        inside = (rows < m) & (cols < n)
        x = tl.load(x_ptr + rows * n + cols, inside, other=0).to(tl.float32)
        tl.store(out_ptr + rows * n + cols, libdevice.rint(x / scale).to(tl.int8), inside)


def quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    m, n = x.shape
    out, scale = x.new_empty(m, n, dtype=torch.int8), x.new_empty(m, 1, dtype=torch.float32)
    rows, cols = (32, 64) if n <= 256 else (1, 2048)
    if m:
        kernel[(triton.cdiv(m, rows),)](x.contiguous(), out, scale, m, n, rows, cols)
    return out, scale

"""A tiled matrix product, with any strides.

harness run --spec examples/matmul.py --impl examples/matmul.py --op matmul
"""

import torch
import triton
import triton.language as tl

import harness

SPEC = harness.Op("matmul", torch.mm, example=(torch.randn(32, 64), torch.randn(64, 16)))
SUPPORTS = {"matmul": {"dtypes": ["float32", "float16", "bfloat16"]}}


@triton.jit
def kernel(
    a_ptr, b_ptr, out_ptr, m, n, k, a_row, a_col, b_row, b_col,
    BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, BLOCK)
    rows = tile // across * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tile % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH).to(tl.int64)
        a_at, b_at = inner[None, :], inner[:, None]
        a = tl.load(a_ptr + rows * a_row + a_at * a_col, (rows < m) & (a_at < k), other=0)
        b = tl.load(b_ptr + b_at * b_row + cols * b_col, (b_at < k) & (cols < n), other=0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out_ptr + rows * n + cols, total, (rows < m) & (cols < n))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.dtype == torch.float64:
        raise TypeError("no kernel for float64")
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    large = min(m, n) > 256 and a.itemsize == 2
    block, depth = 128 if large else 64, 64 if a.itemsize == 2 else 32
    if out.numel():
        grid = (triton.cdiv(m, block) * triton.cdiv(n, block),)
        strides = (*a.stride(), *b.stride())
        kernel[grid](a, b, out, m, n, k, *strides, block, depth, num_warps=8 if large else 4)
    return out

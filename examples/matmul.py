"""A tiled matrix multiplication, for inputs with any strides.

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
    BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute one BLOCK by BLOCK tile of the (m, n) output in each program.

    `a_row`, `a_col`, `b_row` and `b_col` are the strides of the (m, k) and (k, n) inputs.
    """
    pid, num_pid_n = tl.program_id(0).to(tl.int64), tl.cdiv(n, BLOCK)
    offs_m = pid // num_pid_n * BLOCK + tl.arange(0, BLOCK)[:, None]
    offs_n = pid % num_pid_n * BLOCK + tl.arange(0, BLOCK)[None, :]
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K).to(tl.int64)
        offs_ak, offs_bk = offs_k[None, :], offs_k[:, None]
        a = tl.load(a_ptr + offs_m * a_row + offs_ak * a_col, (offs_m < m) & (offs_ak < k), other=0)
        b = tl.load(b_ptr + offs_bk * b_row + offs_n * b_col, (offs_bk < k) & (offs_n < n), other=0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    tl.store(out_ptr + offs_m * n + offs_n, acc, (offs_m < m) & (offs_n < n))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.dtype == torch.float64:
        raise TypeError("no kernel for float64")
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    is_large = min(m, n) > 256 and a.itemsize == 2
    block = 128 if is_large else 64
    block_k = 64 if a.itemsize == 2 else 32
    if out.numel():
        grid = (triton.cdiv(m, block) * triton.cdiv(n, block),)
        strides = (*a.stride(), *b.stride())
        kernel[grid](a, b, out, m, n, k, *strides, block, block_k, num_warps=8 if is_large else 4)
    return out

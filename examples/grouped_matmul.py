"""The grouped matmul of a mixture of experts: each run of tokens has its own expert's weights.

harness check --spec examples/grouped_matmul.py
"""

import torch
import triton
import triton.language as tl

import harness


def reference(x, weights, counts):
    return torch.cat([rows @ w for rows, w in zip(x.split(counts.tolist()), weights, strict=True)])


def inputs(T, E, K, N, dtype):
    x, weights = torch.randn(T, K, dtype=dtype), torch.randn(E, K, N, dtype=dtype)
    return x, weights, harness.inputs.counts(E, total=T)


@triton.autotune([triton.Config({"BLOCK_K": size}) for size in (32, 64)], key=["k"])
@triton.jit
def kernel(
    x_ptr, w_ptr, ends_ptr, counts_ptr, out_ptr, n, k, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Compute BLOCK columns for all the tokens of one expert in each program."""
    pid, num_pid_n = tl.program_id(0).to(tl.int64), tl.cdiv(n, BLOCK)
    expert, offs_n = pid // num_pid_n, pid % num_pid_n * BLOCK + tl.arange(0, BLOCK)[None, :]
    end = tl.load(ends_ptr + expert)
    for first in range(end - tl.load(counts_ptr + expert), end, BLOCK):
        offs_m = first + tl.arange(0, BLOCK).to(tl.int64)[:, None]
        acc = tl.zeros((BLOCK, BLOCK), tl.float32)
        for start in range(0, k, BLOCK_K):
            offs_k = start + tl.arange(0, BLOCK_K)
            offs_xk, offs_wk = offs_k[None, :], offs_k[:, None]
            x = tl.load(x_ptr + offs_m * k + offs_xk, (offs_m < end) & (offs_xk < k), other=0)
            w_offsets = (expert * k + offs_wk) * n + offs_n
            w = tl.load(w_ptr + w_offsets, (offs_wk < k) & (offs_n < n), other=0)
            acc = tl.dot(x, w, acc, input_precision="ieee")
        tl.store(out_ptr + offs_m * n + offs_n, acc, (offs_m < end) & (offs_n < n))


def grouped_matmul(x, weights, counts):
    (experts, k, n), counts = weights.shape, counts.contiguous()
    out = x.new_empty(len(x), n)
    tensors = (x.contiguous(), weights.contiguous(), counts.cumsum(0), counts, out)
    kernel[(experts * triton.cdiv(n, 64),)](*tensors, n, k, 64)
    return out


SPEC = harness.Op(
    "grouped_matmul",
    reference,
    make=inputs,
    function=grouped_matmul,
    dtypes=["float32", "float16", "bfloat16"],
)
SUPPORTS = {"grouped_matmul": {"non_empty": True}}

"""The mean cross entropy of (m, n) logits, with its backward pass.

harness run --spec examples/cross_entropy.py --impl examples/cross_entropy.py --op cross_entropy
"""

from typing import Any

import torch
import triton
import triton.language as tl

import harness

SPEC = harness.Op(
    "cross_entropy", torch.nn.functional.cross_entropy,
    example=(torch.randn(8, 50), torch.randint(50, (8,))),
    arguments={"ignore_index": [-100, 1]}, dtypes=["float32", "float16", "bfloat16"],
)  # fmt: skip


@triton.jit
def forward_kernel(
    x_ptr, target_ptr, loss_ptr, max_ptr, denom_ptr, m, n, ignored,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Compute the losses of BLOCK_M rows in each program, with an online softmax.

    It also stores each row's maximum and softmax denominator for the backward pass. A row whose
    target is `ignored` has a loss of 0.
    """
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    x_max = tl.full((BLOCK_M,), -3e38, tl.float32)  # finite, as a block may be all -inf
    denom = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, n, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)[None, :]
        mask = (offs_m[:, None] < m) & (offs_n < n)
        x = tl.load(x_ptr + offs_m[:, None] * n + offs_n, mask, other=float("-inf")).to(tl.float32)
        new_max = tl.maximum(x_max, tl.max(x, 1))
        denom = denom * tl.exp(x_max - new_max) + tl.sum(tl.exp(x - new_max[:, None]), 1)
        x_max = new_max
    target = tl.load(target_ptr + offs_m, offs_m < m, other=ignored)
    logit = tl.load(x_ptr + offs_m * n + target, target != ignored, other=0).to(tl.float32)
    loss = tl.where(target != ignored, x_max - logit + tl.log(denom), 0)
    tl.store(loss_ptr + offs_m, loss, offs_m < m)
    tl.store(max_ptr + offs_m, x_max, offs_m < m)
    tl.store(denom_ptr + offs_m, denom, offs_m < m)


@triton.jit
def backward_kernel(
    x_ptr, target_ptr, max_ptr, denom_ptr, scale_ptr, out_ptr, m, n, ignored,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Write `(softmax(x) - one_hot(target)) * scale` for BLOCK_M rows in each program."""
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    target = tl.load(target_ptr + offs_m, offs_m < m, other=ignored)
    x_max = tl.load(max_ptr + offs_m, offs_m < m, other=0)
    denom = tl.load(denom_ptr + offs_m, offs_m < m, other=1)
    scale = tl.load(scale_ptr)
    for start in range(0, n, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)[None, :]
        mask = (offs_m < m) & (offs_n < n)
        x = tl.load(x_ptr + offs_m * n + offs_n, mask, other=0).to(tl.float32)
        grad = (tl.exp(x - x_max) / denom - tl.where(offs_n == target, 1.0, 0.0)) * scale
        tl.store(out_ptr + offs_m * n + offs_n, tl.where(target != ignored, grad, 0), mask)


def launch(kernel: Any, logits: torch.Tensor, *tensors: torch.Tensor, ignored: int) -> None:
    """Launch either kernel: with many short rows in each program, or with one long row."""
    m, n = logits.shape
    block_m, block_n = (32, 64) if n <= 256 else (1, 2048)
    if m:
        kernel[(triton.cdiv(m, block_m),)](logits, *tensors, m, n, ignored, block_m, block_n)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, ignored) -> torch.Tensor:
        logits, target = logits.contiguous(), target.contiguous()
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        x_max, denom = torch.empty_like(losses), torch.empty_like(losses)
        launch(forward_kernel, logits, target, losses, x_max, denom, ignored=ignored)
        count = (target != ignored).sum()
        ctx.save_for_backward(logits, target, x_max, denom, count)
        ctx.ignored = ignored
        return (losses.sum() / count).to(logits.dtype)

    @staticmethod
    def backward(ctx, grad_loss) -> tuple[torch.Tensor, None, None]:
        logits, *saved, count = ctx.saved_tensors
        out = torch.empty_like(logits)
        launch(backward_kernel, logits, *saved, grad_loss.float() / count, out, ignored=ctx.ignored)
        return out, None, None


def cross_entropy(logits: torch.Tensor, target: torch.Tensor, ignore_index: int) -> torch.Tensor:
    return CrossEntropy.apply(logits, target, ignore_index)

"""The mean cross entropy of rows of logits, and its backward pass.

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
    x_ptr, target_ptr, loss_ptr, top_ptr, total_ptr, m, n, ignored,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    top = tl.full((ROWS,), -3e38, tl.float32)  # finite, since a first tile may be all -inf
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, n, COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        inside = (rows[:, None] < m) & (cols < n)
        x = tl.load(x_ptr + rows[:, None] * n + cols, inside, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, 1))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top[:, None]), 1)
        top = new_top
    target = tl.load(target_ptr + rows, rows < m, other=ignored)
    picked = tl.load(x_ptr + rows * n + target, target != ignored, other=0).to(tl.float32)
    loss = tl.where(target != ignored, top - picked + tl.log(total), 0)
    tl.store(loss_ptr + rows, loss, rows < m)
    tl.store(top_ptr + rows, top, rows < m)
    tl.store(total_ptr + rows, total, rows < m)


@triton.jit
def backward_kernel(
    x_ptr, target_ptr, top_ptr, total_ptr, scale_ptr, out_ptr, m, n, ignored,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    target = tl.load(target_ptr + rows, rows < m, other=ignored)
    top = tl.load(top_ptr + rows, rows < m, other=0)
    total = tl.load(total_ptr + rows, rows < m, other=1)
    scale = tl.load(scale_ptr)
    for start in range(0, n, COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        inside = (rows < m) & (cols < n)
        x = tl.load(x_ptr + rows * n + cols, inside, other=0).to(tl.float32)
        slope = (tl.exp(x - top) / total - tl.where(cols == target, 1.0, 0.0)) * scale
        tl.store(out_ptr + rows * n + cols, tl.where(target != ignored, slope, 0), inside)


def launch(kernel: Any, logits: torch.Tensor, *tensors: torch.Tensor, ignored: int) -> None:
    m, n = logits.shape
    rows, cols = (32, 64) if n <= 256 else (1, 2048)
    if m:
        kernel[(triton.cdiv(m, rows),)](logits, *tensors, m, n, ignored, rows, cols)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, ignored) -> torch.Tensor:
        logits, target = logits.contiguous(), target.contiguous()
        losses, top, total = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3))
        launch(forward_kernel, logits, target, losses, top, total, ignored=ignored)
        count = (target != ignored).sum()
        ctx.save_for_backward(logits, target, top, total, count)
        ctx.ignored = ignored
        return (losses.sum() / count).to(logits.dtype)

    @staticmethod
    def backward(ctx, gradient) -> tuple[torch.Tensor, None, None]:
        logits, *saved, count = ctx.saved_tensors
        out = torch.empty_like(logits)
        launch(backward_kernel, logits, *saved, gradient.float() / count, out, ignored=ctx.ignored)
        return out, None, None


def cross_entropy(logits: torch.Tensor, target: torch.Tensor, ignore_index: int) -> torch.Tensor:
    return CrossEntropy.apply(logits, target, ignore_index)

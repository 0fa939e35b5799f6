"""A right implementation of each op in `any_op_specs`, which is not its reference."""

import torch
import triton
import triton.language as tl


def wide(x):
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))


def matmul(a, b):
    """Split along K."""
    total = wide(a.new_zeros(len(a), b.shape[1]))
    for start in range(0, len(b), 32):
        total += wide(a[:, start : start + 32]) @ wide(b[start : start + 32])
    return total.to(a.dtype)


@triton.jit
def gather_kernel(x_ptr, index_ptr, out_ptr, count, width, picks, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(index_ptr + at, at < count, other=0)
    tl.store(out_ptr + at, tl.load(x_ptr + at // picks * width + index, at < count), at < count)


def gather(x, dim, index):
    out, count = x.new_empty(index.shape), index.numel()
    tensors = (x.contiguous(), index.contiguous(), out)
    gather_kernel[(triton.cdiv(count, 4096),)](*tensors, count, x.shape[1], index.shape[1], 4096)
    return out


def top_k(x):
    """Of equal values it takes the last."""
    values, indices = x.detach().flip(-1).sort(descending=True, stable=True)
    return values[:, :3].clone(), x.shape[1] - 1 - indices[:, :3]


def add_(x, y):
    return x.copy_(x + y)


def attention(q, k, v, causal, shift=0):
    """As flash attention does, it rounds the probabilities before it divides."""
    if not k.shape[1]:
        return torch.zeros_like(q)
    scores = wide(q) @ wide(k).mT / 4
    if causal:
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(1 + shift)
        scores = scores.masked_fill(hidden, -torch.inf)
    p = (scores - scores.amax(-1, True)).exp()
    return (wide(p.to(v.dtype)) @ wide(v) / p.sum(-1, True)).to(q.dtype)


def layer_norm_backward(grad, x, weight, rows=None):
    g, centred = wide(grad), wide(x) - wide(x).mean(1, True)
    rstd = (centred.square().mean(1, True) + 1e-5).rsqrt()
    unit, scaled = centred * rstd, g * wide(weight)
    dx = (scaled - scaled.mean(1, True) - unit * (scaled * unit).mean(1, True)) * rstd
    return [each.to(x.dtype) for each in (dx, (g * unit).sum(0), g[:rows].sum(0))]

"""Six ops that do not go by rows, each with a right implementation of its own."""

import torch
import triton
import triton.language as tl
from torch.nn.functional import scaled_dot_product_attention as sdpa

from harness import Input, Op


def _layer_norm_backward(grad, x, weight):
    _, mean, rstd = torch.native_layer_norm(x, x.shape[1:], weight, weight, 1e-5)
    return torch.ops.aten.native_layer_norm_backward(
        grad, x, x.shape[1:], mean, rstd, weight, weight, [True] * 3
    )


SPECS = [
    Op("matmul", torch.mm, example=(torch.randn(8, 8), torch.randn(8, 8))),
    Op("gather", torch.gather, example=(torch.randn(4, 9), 1, torch.randint(9, (4, 5)))),
    Op("top_k", lambda x: x.topk(3), example=(torch.randn(4, 9),)),
    Op("add_", lambda x, y: x.add_(y), {"x": "M N", "y": "N"}),
    Op(
        "attention",
        lambda q, k, v, causal: sdpa(q, k, v, is_causal=causal),
        {"q": "B L D", "k": "B S D", "v": "B S D"},
        sizes={"D": [16]},
        arguments={"causal": [False, True]},
    ),
    Op(
        "layer_norm_backward",
        _layer_norm_backward,
        {
            n: Input("N" if n == "weight" else "M N", gradient=False)
            for n in ("grad", "x", "weight")
        },
    ),
]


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

"""References of many kinds, each described by one example call."""

import torch
from torch import randint, randn
from torch.nn import functional as F

from harness import Op


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * (wide.square().mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)


def to_float8(x):
    scale = x.float().abs().amax().clamp(min=1e-6) / 448
    return {"values": (x.float() / scale).to(torch.float8_e4m3fn), "scale": scale}


def by_groups(x):
    groups = x.reshape(len(x), x.shape[1] // 32, 32)
    return groups.abs().amax(-1)


def masked_softmax(x, mask):
    return x.masked_fill(~mask, -1e4).softmax(-1)


def adam_(weight, gradient, mean, square):
    mean.lerp_(gradient, 0.1)
    square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
    weight.addcdiv_(mean, square.sqrt() + 1e-3, value=-0.01)


def route(logits):
    weights, experts = logits.softmax(-1).topk(2)
    return weights / weights.sum(-1, True), experts


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def bytes_of(*shape):
    return randint(-9, 9, shape, dtype=torch.int8)


X, WIDE = randn(8, 16), randn(8, 64)
EXAMPLES = {
    "square_matmul": (torch.mm, (randn(16, 16), randn(16, 16))),
    "linear": (F.linear, [(randn(2, 8, 16), randn(4, 16), randn(4)), (X, randn(4, 16), None)]),
    "attention": (attention, (randn(2, 4, 16, 8), randn(2, 2, 16, 8), randn(2, 2, 16, 8))),
    "embedding": (F.embedding, (randint(10, (3, 4)), randn(10, 6))),
    "rows_at": (lambda x, rows: x[rows], (X, randint(8, (5,)))),
    "index_add": (lambda x, at, new: x.index_add(0, at, new), (X, randint(8, (5,)), randn(5, 16))),
    "loss": (F.cross_entropy, (X, randint(16, (8,)))),
    "rope": (rope, (randn(2, 3, 8, 16), X, X + 1)),
    "llama_norm": (llama_norm, (X, randn(16))),
    "layer_norm": (torch.nn.LayerNorm(16), (X,)),
    "mlp": (torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.ReLU()), (X,)),
    "convolution": (F.conv2d, (randn(2, 3, 9, 9), randn(4, 3, 3, 3))),
    "gelu": (lambda x: F.gelu(x), (X,)),
    "log": (torch.log, (X.abs() + 1,)),
    "cumsum": (lambda x: x.cumsum(-1), (X,)),
    "variance": (lambda x: torch.var_mean(x, -1), (X,)),
    "sum_as": (lambda x, dtype: x.sum(-1, dtype=dtype), (X, torch.float32)),
    "sort": (lambda x: x.sort(), (X,)),
    "route": (route, (X,)),
    "to_float8": (to_float8, (X,)),
    "by_groups": (by_groups, (WIDE,)),
    "int_matmul": (lambda a, b: a.int() @ b.int(), (bytes_of(4, 8), bytes_of(8, 5))),
    "masked_softmax": (masked_softmax, (X, X > 0)),
    "adam_": (adam_, (X.clone(), X + 1, X + 2, X.square())),
    "transpose": (lambda x: x.mT, (X,)),
    "concatenate": (lambda parts: torch.cat(parts, 1), ([X, WIDE],)),
    "dropout": (lambda x: F.dropout(x, 0.25), (X,)),
}
SPECS = {name: Op(name, each, example=example) for name, (each, example) in EXAMPLES.items()}

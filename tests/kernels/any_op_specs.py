"""Six ops that do not go by rows."""

import torch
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

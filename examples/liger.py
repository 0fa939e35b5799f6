"""Seven of Liger-Kernel's ops, unchanged, against plain PyTorch.

pip install --no-deps liger-kernel
harness check --spec examples/liger.py --impl examples/liger.py
"""

import torch
from liger_kernel.transformers import functional as liger
from torch.nn import functional

from harness import Input, Op

DTYPES = ["float32", "float16", "bfloat16"]
ROWS = {"x": "M N", "weight": "N"}


def norm(x, weight, eps):
    return functional.rms_norm(x, x.shape[-1:], None, eps) * weight


def rotate(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(q), rotated(k)


def table(shape):
    """Both halves of a head turn by the same angles."""
    return (2 * torch.rand(*shape[:-1], shape[-1] // 2) - 1).repeat(1, 1, 2)


def layer(x, weight, bias, eps):
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def add_and_norm(x, residual, weight, eps):
    return norm(x + residual, weight, eps), x + residual


TABLE, EPS = Input("B L 2*D", make=table, gradient=False), {"eps": [1e-6]}
GATED, HEADS = {"a": "M N", "b": "M N"}, {"q": "B H*G L 2*D", "k": "B H L 2*D"}
SPECS = [
    Op("rms_norm", norm, ROWS, arguments=EPS, dtypes=DTYPES),
    Op("layer_norm", layer, {**ROWS, "bias": "N"}, arguments=EPS, dtypes=DTYPES),
    Op("swiglu", lambda a, b: functional.silu(a) * b, GATED, dtypes=DTYPES),
    Op("geglu", lambda a, b: functional.gelu(a, approximate="tanh") * b, GATED, dtypes=DTYPES),
    Op(
        "rope",
        rotate,
        {**HEADS, "cos": TABLE, "sin": TABLE},
        sizes={"D": [8, 32, 40]},
        dtypes=DTYPES,
    ),
    Op(
        "cross_entropy",
        functional.cross_entropy,
        example=(torch.randn(8, 50), torch.randint(50, (8,))),
        arguments={"reduction": ["mean", "sum", "none"], "label_smoothing": [0.0, 0.1]},
        dtypes=DTYPES,
    ),
    Op(
        "fused_add_rms_norm",
        add_and_norm,
        {"x": "M N", "residual": "M N", "weight": "N"},
        arguments=EPS,
        dtypes=DTYPES,
    ),
]
SUPPORTS = {"*": {"max_length": 65536}}

rms_norm, layer_norm = liger.liger_rms_norm, liger.liger_layer_norm
swiglu, geglu, rope = liger.liger_swiglu, liger.liger_geglu, liger.liger_rope
cross_entropy, fused_add_rms_norm = liger.liger_cross_entropy, liger.liger_fused_add_rms_norm

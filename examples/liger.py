"""Checks seven of Liger-Kernel's ops, unchanged, against references in plain PyTorch.

pip install --no-deps liger-kernel
harness check --spec examples/liger.py --impl examples/liger.py
"""

import torch
from liger_kernel.transformers import functional as liger
from torch.nn import functional

from harness import Input, Op

DTYPES = ["float32", "float16", "bfloat16"]
NORM_INPUTS = {"x": "M N", "weight": "N"}


def rms_norm_reference(x, weight, eps):
    return functional.rms_norm(x, x.shape[-1:], None, eps) * weight


def rope_reference(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(q), rotated(k)


def rope_table(shape):
    """Return random values for `cos` or `sin`. Both halves of a head rotate by the same angles."""
    return (2 * torch.rand(*shape[:-1], shape[-1] // 2) - 1).repeat(1, 1, 2)


def layer_norm_reference(x, weight, bias, eps):
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def add_rms_norm_reference(x, residual, weight, eps):
    return rms_norm_reference(x + residual, weight, eps), x + residual


EPS = {"eps": [1e-6]}
GATED_INPUTS = {"a": "M N", "b": "M N"}
ROPE_HEADS = {"q": "B H*G L 2*D", "k": "B H L 2*D"}
ROPE_TABLE = Input("B L 2*D", make=rope_table, gradient=False)
SPECS = [
    Op("rms_norm", rms_norm_reference, NORM_INPUTS, arguments=EPS, dtypes=DTYPES),
    Op(
        "layer_norm",
        layer_norm_reference,
        {**NORM_INPUTS, "bias": "N"},
        arguments=EPS,
        dtypes=DTYPES,
    ),
    Op("swiglu", lambda a, b: functional.silu(a) * b, GATED_INPUTS, dtypes=DTYPES),
    Op(
        "geglu",
        lambda a, b: functional.gelu(a, approximate="tanh") * b,
        GATED_INPUTS,
        dtypes=DTYPES,
    ),
    Op(
        "rope",
        rope_reference,
        {**ROPE_HEADS, "cos": ROPE_TABLE, "sin": ROPE_TABLE},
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
        add_rms_norm_reference,
        {"x": "M N", "residual": "M N", "weight": "N"},
        arguments=EPS,
        dtypes=DTYPES,
    ),
]
SUPPORTS = {"*": {"max_length": 65536}}

# The harness finds each implementation by its op's name.
rms_norm = liger.liger_rms_norm
layer_norm = liger.liger_layer_norm
swiglu = liger.liger_swiglu
geglu = liger.liger_geglu
rope = liger.liger_rope
cross_entropy = liger.liger_cross_entropy
fused_add_rms_norm = liger.liger_fused_add_rms_norm

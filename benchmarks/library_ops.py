"""Specs for unchanged kernels of Liger-Kernel, flash-linear-attention and conch.

`library_lines.py` plants faults in these kernels. Every second op is held out: nothing in the
harness is tuned on its mutants.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from harness import Input, Op
from harness import inputs as structured

Function = Callable[..., Any]
SPECS: list[Op] = []
SIZES: dict[str, list[dict[str, int]]] = {}  # for each op, the sizes of the cases that are tried
SUPPORTS: dict[str, dict[str, Any]] = {}
EPS = 1e-2  # large enough to matter
ROWS = [{"M": 3, "N": 5}, {"M": 9, "N": 70}]
HEADS = [{"B": 2, "T": 3, "H": 2, "K": 5, "V": 6}, {"B": 1, "T": 6, "H": 1, "K": 70, "V": 70}]
CHUNKS = [{"B": 2, "T": 5, "H": 2, "K": 6, "V": 7}, {"B": 1, "T": 70, "H": 1, "K": 3, "V": 4}]


def add(
    name: str, reference: Function, function: Function, tried: list[dict[str, int]], **options: Any
) -> None:
    """Define a float32 op. `tried` has the named sizes of each case, and `options` go to `Op`."""
    SPECS.append(Op(name, reference, function=function, dtypes=["float32"], **options))
    SIZES[name] = tried
    SUPPORTS[name] = {"layouts": ["contiguous"], "masked_lanes_are_zero": True}


def call(path: str, *more: Any, **keywords: Any) -> Function:
    """Return a function that calls the one at `path`, with `more` after its own arguments."""
    return lambda *args: pkgutil.resolve_name(path)(*args, *more, **keywords)


def liger(path: str, *more: Any) -> Function:
    """Return a call of one of Liger's autograd functions, on copies since many overwrite inputs."""
    module, _, name = path.partition(".")

    def function(*args: Any) -> Any:
        autograd = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name)
        results = autograd.apply(*(x.clone() if torch.is_tensor(x) else x for x in args), *more)
        return (
            results * 1 if torch.is_tensor(results) else [x * 1 for x in results if x is not None]
        )

    return function


def constant(shape: str) -> Input:
    """Return an input whose gradient is not checked."""
    return Input(shape, gradient=False)


def decays(shape: str) -> Input:
    return Input(shape, make=lambda shape: F.logsigmoid(torch.randn(shape) + 2))


def log_probabilities(gradient: bool) -> Input:
    return Input("M N", make=lambda shape: torch.randn(shape).log_softmax(-1), gradient=gradient)


def rms(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """Attend from `q` of [..., L, H*G, D] to `k` and `v` of [..., S, H, D]."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...lhd,...shd->...hls", q, k) * q.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("...hls,...shd->...lhd", scores.softmax(-1), v)


def recurrence(q: Any, k: Any, v: Any, state: Any, g: Any = None, beta: Any = None) -> Any:
    """Return the outputs and the last state of linear attention, with decay or the delta rule."""
    outputs = []
    for t in range(q.shape[1]):
        if g is not None:
            state = state * g[:, t].exp().reshape(*state.shape[:2], -1, 1)
        value = v[:, t]
        if beta is not None:
            value = (value - (state * k[:, t, :, :, None]).sum(-2)) * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * value[:, :, None]
        outputs.append((state * q[:, t, :, :, None]).sum(-2) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1), state


def with_state(path: str) -> Function:
    """Return a call of flash-linear-attention's function, whose last argument is the state."""
    return lambda *args: call(path, initial_state=args[-1], output_final_state=True)(*args[:-1])


# Liger-Kernel

add(
    "liger_rms_norm",
    lambda x, w: rms(x) * (w + 1),
    liger("rms_norm.LigerRMSNormFunction", EPS, 1.0),
    ROWS,
    inputs={"x": "M N", "w": "N"},
)
add(
    "liger_layer_norm",
    lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
    liger("layer_norm.LigerLayerNormFunction", EPS),
    ROWS,
    inputs={"x": "M N", "w": "N", "b": "N"},
)
add(
    "liger_cross_entropy",
    lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
    lambda x, y: liger("cross_entropy.LigerCrossEntropyFunction", None, -100, 0.0, 0.1)(x, y)[0],
    ROWS,
    inputs={"x": "M N", "y": Input("M", domain="indices", below="N")},
)
add(
    "liger_geglu",
    lambda a, b: F.gelu(a, approximate="tanh") * b,
    liger("geglu.LigerGELUMulFunction"),
    ROWS,
    inputs={"a": "M N", "b": "M N"},
)
add(
    "liger_swiglu",
    lambda a, b: F.silu(a * 1.5) * b,
    liger("swiglu.LigerSiLUMulFunction", 1.5),
    ROWS,
    inputs={"a": "M N", "b": "M N"},
)
add(
    "liger_rope",
    lambda q, k, cos, sin: [rotated(x, cos[:, None], sin[:, None]) for x in (q, k)],
    lambda q, k, *angles: liger("rope.LigerRopeFunction")(
        q, k, *(x.repeat(1, 1, 2) for x in angles)
    ),
    [{"B": 2, "H": 3, "G": 2, "T": 5, "D": 3}],
    inputs={"q": "B H T 2*D", "k": "B G T 2*D", "cos": constant("B T D"), "sin": constant("B T D")},
)
add(
    "liger_group_norm",
    lambda x, w, b: F.group_norm(x, 2, w, b, EPS),
    lambda x, w, b: liger("group_norm.LigerGroupNormFunction", len(w), 2, EPS)(x, w, b),
    [{"B": 2, "C": 3, "N": 5}],
    inputs={"x": "B 2*C N", "w": "2*C", "b": "2*C"},
)
add(
    "liger_poly_norm",
    lambda x, w, b: w[0] * rms(x**3) + w[1] * rms(x**2) + w[2] * rms(x) + b,
    lambda x, w, b: liger("poly_norm.LigerPolyNormFunction", EPS)(x, w, b[0]),
    ROWS,
    inputs={"x": "M N", "w": "3", "b": "1"},
)
add(
    "liger_dyt",
    lambda x, alpha, gamma, beta: (alpha * x).tanh() * gamma + beta,
    liger("dyt.LigerDyTFunction"),
    ROWS,
    inputs={"x": "M N", "alpha": "1", "gamma": "N", "beta": "N"},
)
add(
    "liger_kl_div",
    lambda x, y: F.kl_div(x, y, reduction="batchmean", log_target=True),
    liger("kl_div.LigerKLDivLossFunction", "batchmean", True),
    ROWS,
    inputs={"x": log_probabilities(True), "y": log_probabilities(False)},
)

# flash-linear-attention

QKV = {"q": "B T H K", "k": "B T H K", "v": "B T H V"}
STATE = {"state": "B H K V"}
BETA = {"beta": Input("B T H", domain="unit")}
add(
    "fla_recurrent_gla",
    lambda q, k, v, g, state: recurrence(q, k, v, state, g),
    with_state("fla.ops.gla.fused_recurrent_gla"),
    HEADS,
    inputs={**QKV, "g": decays("B T H K"), **STATE},
)
add(
    "fla_recurrent_delta_rule",
    lambda q, k, v, beta, state: recurrence(q, k, v, state, beta=beta),
    with_state("fla.ops.delta_rule.fused_recurrent_delta_rule"),
    HEADS,
    inputs={**QKV, **BETA, **STATE},
)
add(
    "fla_attention",
    lambda q, k, v: attention(q, k, v, causal=True),
    call("fla.ops.attn.parallel_attn"),
    CHUNKS,
    inputs=QKV,
)
add(
    "fla_chunk_simple_gla",
    lambda q, k, v, g, state: recurrence(q, k, v, state, g),
    with_state("fla.ops.simple_gla.chunk_simple_gla"),
    CHUNKS,
    inputs={**QKV, "g": decays("B T H"), **STATE},
)
add(
    "fla_chunk_hgrn",
    call("fla.ops.hgrn.naive.naive_recurrent_hgrn"),
    lambda x, g: call("fla.ops.hgrn.chunk_hgrn")(x, g),
    [{"B": 2, "T": 3, "D": 5}, {"B": 1, "T": 131, "D": 2}],
    inputs={"x": "B T D", "g": decays("B T D")},
)
add(
    "fla_recurrent_hgrn",
    call("fla.ops.hgrn.naive.naive_recurrent_hgrn", True),
    with_state("fla.ops.hgrn.fused_recurrent_hgrn"),
    [{"B": 2, "T": 3, "D": 5}, {"B": 1, "T": 4, "D": 140}],
    inputs={"x": "B T D", "g": decays("B T D"), "state": "B D"},
)
add(
    "fla_causal_conv1d",
    lambda x, w, b: F.silu(F.conv1d(F.pad(x.mT, (3, 0)), w[:, None], b, groups=len(w)).mT),
    lambda *args: call("fla.modules.causal_conv1d.causal_conv1d", activation="silu")(*args)[0],
    [{"B": 2, "T": 6, "D": 5}, {"B": 1, "T": 70, "D": 3}],
    inputs={"x": "B T D", "w": "D 4", "b": "D"},
)
add(
    "fla_rotary",
    lambda x, cos, sin: rotated(x, cos[:, None], sin[:, None]),
    call("fla.modules.rotary.rotary_embedding"),
    [{"B": 2, "T": 5, "H": 3, "D": 3}],
    inputs={"x": "B T H 2*D", "cos": constant("T D"), "sin": constant("T D")},
)
add(
    "fla_layer_norm",
    lambda x, w, b, residual: F.layer_norm(x + residual, w.shape, w, b, EPS),
    call("fla.modules.norm.layernorm.layer_norm", EPS),
    ROWS,
    inputs={"x": "M N", "w": "N", "b": "N", "residual": "M N"},
)
add(
    "fla_l2norm",
    lambda x: x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt(),
    call("fla.modules.norm.l2norm.l2norm", EPS),
    ROWS,
    inputs={"x": "M N"},
)

# conch


def paged_inputs(B: int, L: int, H: int, G: int, D: int) -> Any:
    """Return queries, caches and a block table for B sequences with L tokens in all."""
    pages = L // 16 + 1
    caches = torch.randn(2, B * pages, 16, H, D)
    offsets = structured.offsets(B, L, empty=False)
    return torch.randn(L, H * G, D), *caches, structured.block_table(B, pages), offsets


def varlen_reference(q: Any, keys: Any, values: Any, table: Any, offsets: Any) -> torch.Tensor:
    outputs = []
    for pages, queries in zip(table.long(), q.split(offsets.diff().tolist()), strict=True):
        k, v = (cache[pages].flatten(0, 1)[: len(queries)] for cache in (keys, values))
        outputs.append(attention(queries, k, v, causal=True))
    return torch.cat(outputs).detach()


def varlen(q: Any, keys: Any, values: Any, table: Any, offsets: Any) -> Any:
    lengths, longest = offsets.diff(), int(offsets.diff().max())
    function = call("conch.ops.attention.varlen_attention.varlen_attention", causal=True)
    return function(q, keys, values, offsets, longest, lengths, longest, table)


def paged(q: Any, keys: Any, values: Any, table: Any, offsets: Any) -> Any:
    function = call("conch.ops.attention.paged_attention.paged_attention")
    return function(q[offsets[1:].long() - 1], keys, values, table, offsets.diff())


def rotary_reference(positions: Any, q: Any, k: Any, angles: Any) -> Any:
    cos, sin = angles[positions, None].chunk(2, -1)
    return [rotated(x, cos, sin).flatten(1) for x in (q, k)]


def rotary(positions: Any, q: Any, k: Any, angles: Any) -> Any:
    function = call("conch.ops.embedding.rotary_embedding.rotary_embedding", q.shape[-1], angles)
    return function(positions, q.flatten(1).clone(), k.flatten(1).clone())


PAGES = [{"B": 2, "L": 7, "H": 2, "G": 2, "D": 32}, {"B": 2, "L": 75, "H": 1, "G": 1, "D": 24}]
add(
    "conch_paged_attention",
    lambda *args: varlen_reference(*args)[args[-1][1:].long() - 1],
    paged,
    PAGES,
    make=paged_inputs,
    sizes={"D": [24, 32]},
)
add(
    "conch_varlen_attention",
    varlen_reference,
    varlen,
    PAGES,
    make=paged_inputs,
    sizes={"D": [24, 32]},
)
add(
    "conch_rms_norm",
    lambda x, w: rms(x) * w,
    call("conch.ops.normalization.rms_norm.rms_norm", EPS),
    ROWS,
    inputs={"x": constant("M N"), "w": constant("N")},
)
add(
    "conch_gemma_rms_norm",
    lambda x, w: rms(x) * (w + 1),
    lambda x, w: call("conch.ops.normalization.gemma_rms_norm.gemma_rms_norm", EPS)(x.clone(), w),
    ROWS,
    inputs={"x": constant("M N"), "w": constant("N")},
)
add(
    "conch_rotary",
    rotary_reference,
    rotary,
    [{"T": 5, "H": 4, "G": 2, "D": 4, "P": 9}],
    inputs={
        "positions": Input("T", domain="indices", below="P"),
        "q": constant("T H 2*D"),
        "k": constant("T G 2*D"),
        "angles": constant("P 2*D"),
    },
    sizes={"D": [2, 4, 8]},
)
add(
    "conch_gelu_and_mul",
    lambda x: F.gelu(x.chunk(2, -1)[0], approximate="tanh") * x.chunk(2, -1)[1],
    call("conch.ops.activation.gelu_tanh_and_mul.gelu_tanh_and_mul"),
    ROWS,
    inputs={"x": constant("M 2*N")},
)

HALVES = {"tuning": list(SIZES)[::2], "held-out": list(SIZES)[1::2]}

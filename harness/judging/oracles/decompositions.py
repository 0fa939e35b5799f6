"""Decomposes fused aten ops into simple ones while a reference is traced.

A kernel for a fused op rounds several times, and those errors may cancel or add up. Only a trace of
the single steps shows by how much. The trace is the list of aten calls that shadows replay.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

aten = torch.ops.aten

_WITH_BACKWARD = (
    *("gelu", "silu", "mish", "elu", "softplus", "hardswish", "hardsigmoid", "glu", "logit"),
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "_fused_rms_norm"),
    *("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"),
    *("native_dropout", "log_sigmoid", "nll_loss", "nll_loss2d"),
)
# These ops are decomposed by torch's own table.
_DECOMPOSED = {
    *_WITH_BACKWARD,
    *(f"{name}_backward" for name in (*_WITH_BACKWARD, "sigmoid", "tanh")),
    *("_log_softmax", "_log_softmax_backward_data", "logsumexp", "celu", "xlogy"),
    *("nll_loss_forward", "nll_loss2d_forward", "log_sigmoid_forward", "lerp", "linalg_cross"),
    *("binary_cross_entropy_with_logits", "linalg_vector_norm", "norm", "addcmul", "addcdiv"),
    *("addmm", "addmv", "addr", "baddbmm", "_native_batch_norm_legit", "_weight_norm_interface"),
    *("_native_batch_norm_legit_no_training", "mvlgamma", "_euclidean_dist"),
}


def _variance_and_mean(
    x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(dim, keepdim=True)
    squares = ((wide - mean) * (wide - mean)).sum(dim, keepdim=keepdim)
    count = x.numel() / max(mean.numel(), 1) - (1 if correction is None else correction)
    return (squares / max(count, 0)).to(x.dtype), mean.reshape(squares.shape).to(x.dtype)


def _std_and_mean(x: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = _variance_and_mean(wide, *args, **kwargs)
    return variance.sqrt().to(x.dtype), mean.to(x.dtype)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Compute `native_dropout` with its random mask as a step of its own."""
    if train is False or not 0 < p < 1:
        factor = 1.0 if train is False or p == 0 else 0.0
        return x * factor, torch.full_like(x, bool(factor), dtype=torch.bool)
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * kept * (1 / (1 - p)), kept.bool()


def _nan_to_num(x: torch.Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    """Call `nan_to_num` with the limits of `x`'s dtype, or a replay would use float64's."""
    if not x.is_floating_point() or None not in (posinf, neginf):
        return NotImplemented
    info = torch.finfo(x.dtype)
    posinf = info.max if posinf is None else posinf
    neginf = info.min if neginf is None else neginf
    return x.nan_to_num(nan, posinf, neginf)


def _round(x: torch.Tensor, *, decimals: int) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return ((wide * 10.0**decimals).round() / 10.0**decimals).to(x.dtype)


# For these ops, torch has no decomposition, or one that leads to fused ops again.
_CUSTOM: dict[Any, Callable[..., Any]] = {
    aten.var_mean.correction: _variance_and_mean,
    aten.std_mean.correction: _std_and_mean,
    aten.var.correction: lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0],
    aten.std.correction: lambda *args, **kwargs: _std_and_mean(*args, **kwargs)[0],
    aten.mv.default: lambda a, b: a.mm(b[:, None])[:, 0],
    aten.dot.default: lambda a, b: a[None].mm(b[:, None])[0, 0],
    aten.native_dropout.default: _dropout,
    aten.nan_to_num.default: _nan_to_num,
    aten.round.decimals: _round,
}


@functools.cache
def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """Return a function that computes `op` from simpler ops, or None to keep `op` as one step.

    The function may return NotImplemented for arguments that need no decomposition.
    """
    if op in _CUSTOM:
        return _CUSTOM[op]
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    if op.overloadpacket.__name__ in _DECOMPOSED and op in decomposition_table:
        return decomposition_table[op]
    # A decomposition may call a composite op such as `to`, which would be mistaken for a view.
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if op.name().startswith("aten::_foreach_"):  # this kernel calls an op for each tensor
        composite = torch._C.DispatchKey.CompositeExplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
        return functools.partial(op._op_dk, composite)  # the C++ kernel, not a Python override
    return None

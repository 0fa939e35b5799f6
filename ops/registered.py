"""The kernels as torch ops, for autograd, `torch.compile`, tracers and dispatch modes.

A registered op costs the host more than the launch itself, so a plain eager call bypasses it.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import rowwise
from .kernels import formulas

# The formulas as plain integers, which `torch.compile` can trace.
LOG_SOFTMAX: int = formulas.LOG_SOFTMAX.value
LOG_SOFTMAX_BACKWARD: int = formulas.LOG_SOFTMAX_BACKWARD.value
SAFE_SOFTMAX: int = formulas.SAFE_SOFTMAX.value
LOGSUMEXP: int = formulas.LOGSUMEXP.value
PROD: int = formulas.PROD.value
_BACKWARDS: dict[int, int] = {
    LOG_SOFTMAX: LOG_SOFTMAX_BACKWARD,
    SAFE_SOFTMAX: formulas.SAFE_SOFTMAX_BACKWARD.value,
    LOGSUMEXP: formulas.LOGSUMEXP_BACKWARD.value,
    PROD: formulas.PROD_BACKWARD.value,
}
# The softmaxes, whose backward pass needs their output and not their input.
_NORMALISING = (LOG_SOFTMAX, SAFE_SOFTMAX)

# Two copies of this package may be loaded side by side, to be compared.
_NAMESPACE = "triton_" + re.sub(r"\W+", "_", str(__package__), flags=re.ASCII)
LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")


def register(schema: str, function: Any, fake: Any, tags: Sequence[Any] = ()) -> Any:
    """Define a torch op with its implementation and its fake (shape) function, and return it."""
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=LIBRARY)
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_has_function_mode = torch._C._is_torch_function_mode_enabled
_has_transform = torch._C._are_functorch_transforms_active


def needs_dispatcher(x: torch.Tensor, y: torch.Tensor | None = None) -> bool:
    """Return whether something must see the call as an op, or an input may have no memory.

    A tracer that saw only the allocation of the result would replay a graph that returns garbage.
    """
    return (
        is_dynamo_compiling()
        or type(x) is not Tensor
        or _count_dispatch_modes() > 0
        or _has_function_mode()  # `make_fx(pre_dispatch=True)` shows no other sign
        or _is_jit_tracing()
        or _has_transform()
        or not x.data_ptr()  # a meta tensor, a tensor of zeros with no storage, or an empty one
        or x.is_meta  # a meta tensor with a storage offset; any `y` is on the same device
        or (y is not None and (type(y) is not Tensor or not y.data_ptr()))
    )


def _is_dual(x: torch.Tensor) -> bool:
    """Return whether `x` carries a forward-mode tangent."""
    return forward_ad._is_fwd_grad_enabled() and forward_ad.unpack_dual(x).tangent is not None


def apply(
    formula: int,
    x: torch.Tensor,
    y: torch.Tensor | None,
    dims: tuple[int, ...],
    out_dtype: torch.dtype,
    cast: torch.dtype | None = None,
    keepdim: bool = True,
) -> torch.Tensor:
    """Call `rowwise.apply`, through the registered op or autograd if either must see the call.

    `formula` numbers the op, `y` is its second input if it has one, and `cast` is the dtype to
    which `x` is rounded first.
    """
    if forward_ad._current_level >= 0 and (_is_dual(x) or (y is not None and _is_dual(y))):
        raise NotImplementedError("these ops have no forward-mode derivative; use ops.enabled()")
    if needs_dispatcher(x, y):
        return _ROWWISE(formula, x, y, dims, out_dtype, cast, keepdim)
    if (x.requires_grad or (y is not None and y.requires_grad)) and torch.is_grad_enabled():
        if formula in _NORMALISING:
            return _normalise_eagerly(x, (formula, dims, out_dtype, cast))
        return _apply_eagerly(formula, x, y, dims, out_dtype, cast, keepdim)
    return rowwise.apply(formula, x, y, dims, out_dtype, cast, keepdim)


def require_memory(*tensors: torch.Tensor | None) -> None:
    """Refuse a tensor whose storage was freed, as FSDP frees that of a sharded parameter."""
    for tensor in tensors:
        if tensor is not None and tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} has no memory")


def _run(formula: int, x: torch.Tensor, y: Any, dims: Sequence[int], *rest: Any) -> torch.Tensor:
    require_memory(x, y)
    return rowwise.apply(formula, x, y, tuple(dims), *rest)


def _fake(
    formula: int, x: torch.Tensor, y: Any, dims: Any, dtype: Any, cast: Any, keepdim: bool
) -> torch.Tensor:
    return x.new_empty(rowwise.result_shape(formula, x.shape, dims, keepdim), dtype=dtype)


def _setup_context(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    """Save what `_backward` needs: the output of a softmax, or else the inputs."""
    formula, x, y, dims, _, cast, _ = inputs
    ctx.call = formula, tuple(dims), x.dtype, cast
    ctx.save_for_backward(output if formula in _NORMALISING else x, y)


def _materialise(grad: torch.Tensor) -> torch.Tensor:
    """Return `grad`, with real memory if autograd gave a zero tensor that has none."""
    if grad._is_zerotensor():
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Return the gradient for each argument of the op `rowwise`.

    `saved` is the output of a softmax, or else the input `x`. For LOG_SOFTMAX_BACKWARD, that `x` is
    the gradient of log_softmax's output, and `y` is the output itself.
    """
    (saved, y), (formula, dims, dtype, cast) = ctx.saved_tensors, ctx.call
    grad, y_grad = _materialise(grad), None
    if formula in _NORMALISING:
        x_grad = apply(_BACKWARDS[formula], grad, saved, dims, dtype)
    elif formula in (LOGSUMEXP, PROD):
        x_grad = _reduction_backward(_BACKWARDS[formula], saved, grad, dims, cast)
    elif formula == LOG_SOFTMAX_BACKWARD:
        # This is a second derivative, and the only result that torch's own ops compute.
        acc_dtype = torch.promote_types(saved.dtype, torch.float32)
        weighted = grad * y.to(acc_dtype).exp()
        x_grad = grad - weighted.sum(dims, keepdim=True)
        y_grad = -weighted * saved.sum(dims, keepdim=True, dtype=acc_dtype)
    else:
        raise NotImplementedError("of these ops, only log_softmax has a second derivative")
    return None, x_grad, y_grad, None, None, None, None


class _EagerRowwise(torch.autograd.Function):
    """Autograd for an eager call, without the dispatcher's two trips through Python."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        _setup_context(ctx, inputs, output := rowwise.apply(*inputs))
        return output

    backward = staticmethod(_backward)


class _EagerSoftmax(torch.autograd.Function):
    """Autograd for an eager softmax, in as little Python as possible.

    aten's backward is a single launch here, so any overhead shows. The backward also runs on
    autograd's own thread, where Python is several times slower because its data was last in another
    core's cache.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, call: Any) -> torch.Tensor:
        formula, dims, out_dtype, cast = call
        ctx.save_for_backward(output := rowwise.apply(formula, x, None, dims, out_dtype, cast))
        ctx.call = _BACKWARDS[formula], dims, x.dtype
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        formula, dims, dtype = ctx.call
        if torch.is_grad_enabled() or forward_ad._current_level >= 0 or needs_dispatcher(grad):
            return apply(formula, _materialise(grad), ctx.saved_tensors[0], dims, dtype), None
        return rowwise.apply(formula, grad, ctx.saved_tensors[0], dims, dtype), None


# `Function.apply` adds only what `torch.func` needs, and costs the host as much as a launch.
_apply_eagerly = super(torch.autograd.Function, _EagerRowwise).apply  # type: ignore[misc]
_normalise_eagerly = super(torch.autograd.Function, _EagerSoftmax).apply  # type: ignore[misc]


def _reduction_backward(
    formula: int, x: torch.Tensor, grad: torch.Tensor, dims: tuple[int, ...], cast: Any
) -> torch.Tensor:
    """Return the gradient of `logsumexp` or of a product with respect to `x`."""
    if len(dims) < 2 or dims[0] + len(dims) == x.dim():
        return apply(formula, x, grad, dims, x.dtype, cast)
    last = tuple(range(x.dim() - len(dims), x.dim()))  # The kernel can read these as one dim.
    moved = apply(formula, x.movedim(dims, last), grad, last, x.dtype, cast)
    return moved.movedim(last, dims)


_ROWWISE = register(
    "rowwise(int formula, Tensor x, Tensor? y, int[] dims, ScalarType dtype, ScalarType? cast, "
    "bool keepdim) -> Tensor",
    _run,
    _fake,
)
torch.library.register_autograd(_ROWWISE, _backward, setup_context=_setup_context, lib=LIBRARY)


@torch.library.register_vmap(_ROWWISE, lib=LIBRARY)
def _vmap_rule(
    info: Any, in_dims: Any, formula: int, x: torch.Tensor, y: Any, dims: Any, *rest: Any
) -> tuple[torch.Tensor, int]:
    """Treat the batch as one more dim of rows."""

    def batch_first(tensor: Any, batch_dim: int | None) -> Any:
        if tensor is None:
            return None
        if batch_dim is None:
            return tensor.expand(info.batch_size, *tensor.shape)
        return tensor.movedim(batch_dim, 0)

    x, y = batch_first(x, in_dims[1]), batch_first(y, in_dims[2])
    return _ROWWISE(formula, x, y, [dim + 1 for dim in dims], *rest), 0

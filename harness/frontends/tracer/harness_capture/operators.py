"""What a capture needs to know about each of aten's overloads."""

import functools
import re
from typing import Any, NamedTuple

import torch

# These allocate, describe or synchronise, and compute nothing that could be compared.
_COMPUTES_NOTHING = re.compile(
    r"(new_)?empty|resize|set$|_unsafe_view|unsafe_(split|chunk)|_reshape_alias|lift|detach|alias"
    r"|_local_scalar_dense|is_|sym_|_has_|record_stream|_?pin_memory|_assert|_efficientzero"
    r"|_fused_sdp_choice|_use_|from_file|save$|_print|_functional_"
)
# These take only the shape of their first argument, or overwrite it, so it may hold garbage.
_IGNORES_SELF = re.compile(
    r".*_like$|new_|(_foreach_)?(copy|zero)_$|(fill|normal|uniform|random|bernoulli|exponential)_$"
)
# A batch norm writes these, although its schema does not say so.
_WRITTEN_UNDECLARED = ("running_mean", "running_var")
_POINTWISE_UNTAGGED = ("copy", "_to_copy", "clone", "fill", "zero", "masked_fill", "where")
_DRAWS_IN_PLACE = ("normal_", "uniform_", "random_", "bernoulli_", "exponential_")
# The ops on lists that are not pointwise.
_LIST_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum")


class Operator(NamedTuple):
    """Facts about an overload.

    Attributes:
        base_name: Its name without the overload and the underscore of an in-place form.
        defaults: The default value of each argument that has one. The dispatcher leaves trailing
            defaults out of a call, so `sort(x, dim=-1)` arrives as `sort(x)`.
        written, unread: The names of the arguments that it writes, and whose values it ignores.
        is_random: Whether it draws numbers, whatever its arguments are.
        takes_lists: Whether it does the same to each item of its lists, as an optimizer's ops do.
        computes: Whether it computes values that can be judged, unlike a view or `empty`.
        allocates: Whether it returns memory that is not initialised.
        is_composite: Whether PyTorch defines it in terms of other aten ops.
    """

    base_name: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    computes: bool
    allocates: bool
    written: frozenset[str]
    unread: frozenset[str]
    is_pointwise: bool
    is_random: bool
    takes_lists: bool
    is_composite: bool


def _may_stop_draws(argument: Any) -> bool:
    """Return whether an argument can switch an op's randomness off, as `train=False` does."""
    return argument.name.startswith(("train", "dropout"))


@functools.cache
def operator_of(op: Any) -> Operator:
    """Return what the tracer needs to know of an aten op, such as the arguments it writes."""
    packet, arguments = op.overloadpacket.__name__, op._schema.arguments
    base_name = packet if packet.endswith("__") else packet.removesuffix("_")
    written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
    unread = {a.name for a in arguments if a.is_out}
    if _IGNORES_SELF.match(packet):
        unread.add("self")
    if "batch_norm" in base_name and "backward" not in base_name:
        written.update(_WRITTEN_UNDECLARED)
    takes_lists = base_name.startswith(("_foreach_", "_fused_adam"))
    gives_tensors = written or any("Tensor" in str(each.type) for each in op._schema.returns)
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    is_pointwise = torch.Tag.pointwise in op.tags or base_name in _POINTWISE_UNTAGGED
    is_pointwise |= packet in _DRAWS_IN_PLACE or base_name.endswith("_like")
    is_pointwise |= takes_lists and base_name not in _LIST_REDUCTIONS
    may_draw = torch.Tag.nondeterministic_seeded in op.tags
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return Operator(
        base_name=base_name,
        parameters=tuple(a.name for a in arguments),
        defaults={a.name: a.default_value for a in arguments if a.has_default_value()},
        computes=bool(gives_tensors) and not (is_view or _COMPUTES_NOTHING.match(base_name)),
        allocates=base_name.startswith(("empty", "new_empty")),
        written=frozenset(written),
        unread=frozenset(unread),
        is_pointwise=is_pointwise,
        is_random=may_draw and not any(map(_may_stop_draws, arguments)),
        takes_lists=takes_lists,
        is_composite=has_kernel(op.name(), "CompositeImplicitAutograd"),
    )


def precision_allowed(base_name: str, is_on_gpu: bool) -> list[str]:
    """Return the lower precisions that the user's program lets PyTorch use for such a call."""
    if not is_on_gpu or not re.search(r"conv(?!ert)|mm$|mv$|dot$|attention", base_name):
        return []
    backend = torch.backends.cudnn if "conv" in base_name else torch.backends.cuda.matmul
    try:
        return ["tf32"] if backend.allow_tf32 else []
    except RuntimeError:  # the program has set the newer `fp32_precision`, which then replaces it
        return ["tf32"] if getattr(backend, "conv", backend).fp32_precision == "tf32" else []

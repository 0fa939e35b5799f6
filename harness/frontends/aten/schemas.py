"""Reading torch's schemas: an overload's arguments, and its siblings, such as `add` and `add_`."""

import functools
import re
from typing import Any

import torch

from ...model.case import ATEN

# Integer arguments that may repeat a tensor's size.
SIZE_NAMES = {
    *("size", "shape", "normalized_shape", "output_size", "input_size", "N", "C", "HxW"),
    *("n", "m", "num_classes", "steps", "row", "col", "window_length", "minlength", "end"),
}


def name_of(op: Any) -> str:
    return op.name().removesuffix(".default")


@functools.cache
def overload(name: str) -> Any:
    """Return the overload of this name, with or without `aten::`, or None if there is none."""
    # A packet is torch's word for all the overloads of one name: `add` in `add.Tensor`.
    packet, _, overload_name = name.removeprefix(ATEN).partition(".")
    try:
        op = getattr(getattr(torch.ops.aten, packet), overload_name or "default")
    except (AttributeError, RuntimeError):
        return None
    # TorchScript has overloads of its own, such as the `add` of two numbers.
    known = isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(op.name())
    return op if known else None


@functools.cache
def all_names() -> list[str]:
    return sorted(n for n in torch._C._dispatch_get_all_op_names() if n.startswith(ATEN))


@functools.cache
def parameters(op: Any) -> dict[str, Any]:
    """Return the overload's arguments by name, without its `out` arguments."""
    return {argument.name: argument for argument in op._schema.arguments if not argument.is_out}


def out_names(op: Any) -> list[str]:
    """Return the names of the overload's `out` arguments."""
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def written_names(op: Any) -> list[str]:
    """Return the names of the arguments that the overload writes."""
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def type_name(argument: Any) -> str:
    """Return an argument's type without `Optional`, such as `Tensor`, `List[int]` or `number`."""
    return re.sub(
        r"Optional\[(.*)\]",
        r"\1",
        str(argument.real_type).replace("[Optional[Tensor]]", "[Tensor]"),
    )


def is_optional(argument: Any) -> bool:
    return argument.has_default_value() or str(argument.real_type).startswith("Optional")


def base_name(name: str) -> str:
    """Return the name that siblings share: `add` for `aten::add.Tensor` and `aten::add_.Scalar`."""
    packet = name.removeprefix(ATEN).partition(".")[0]
    if operator := re.fullmatch(r"__i?(\w+)__", packet):
        return f"__{operator[1]}__"
    return packet.removesuffix("_").removeprefix("special_")


def is_in_place(op: Any) -> bool:
    """Return whether the overload works in place on its first argument."""
    first = op._schema.arguments[:1]
    return any(a.alias_info and a.alias_info.is_write and not a.is_out for a in first)


@functools.cache
def _by_base_name() -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in filter(overload, all_names()):
        groups.setdefault(base_name(name), []).append(name)
    return groups


def siblings(name: str) -> list[str]:
    """Return the names of all overloads with the same `base_name`, including this one."""
    return _by_base_name().get(base_name(name), [])


@functools.cache
def functional(op: Any) -> Any:
    """Return the overload that computes the same without mutation, or `op` if there is none."""
    if not (out_names(op) or is_in_place(op)):
        return op

    def schema_types(sibling: Any) -> list[str]:
        # An `out` tensor takes the place of the arguments that say how a result is made.
        factory_arguments = ("dtype", "layout", "device", "pin_memory") if out_names(op) else ()
        return [
            type_name(a)
            for n, a in parameters(sibling).items()
            if n in parameters(op) or n not in factory_arguments
        ]

    # For `erf_`, `erf` is preferred to a sibling under another name, such as `special_erf`.
    packet = op.overloadpacket.__name__.removesuffix("_")
    others = sorted(
        map(overload, siblings(name_of(op))), key=lambda x: x.overloadpacket.__name__ != packet
    )
    non_mutating = [
        sibling for sibling in others if not out_names(sibling) and not is_in_place(sibling)
    ]
    return next(
        (sibling for sibling in non_mutating if schema_types(sibling) == schema_types(op)), op
    )


def by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a call's arguments as one dict, under their names in the schema."""
    return dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | dict(kwargs)


def as_dispatched(op: Any, named_args: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return `(args, kwargs)` as the dispatcher passes them, which drops trailing defaults."""

    def is_default(argument: Any) -> bool:
        value, default = named_args.get(argument.name), argument.default_value
        same = value is None or (type(value) is type(default) and value == default)
        return argument.has_default_value() and same

    positional = [argument for argument in op._schema.arguments if not argument.kwarg_only]
    while positional and is_default(positional[-1]):
        positional.pop()
    keywords = [a.name for a in op._schema.arguments if a.kwarg_only and not is_default(a)]
    args = tuple(named_args.get(argument.name, _default(argument)) for argument in positional)
    return args, {name: named_args.get(name) for name in keywords}


def _default(argument: Any) -> Any:
    """Return an argument's default. The schema gives a memory format as an integer."""
    formats = (torch.contiguous_format, torch.preserve_format, torch.channels_last)
    is_format = type_name(argument) == "MemoryFormat" and argument.default_value is not None
    return formats[argument.default_value] if is_format else argument.default_value

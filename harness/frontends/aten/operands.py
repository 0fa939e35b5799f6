"""An aten call as a case: each argument under its schema's name, and each tensor as a short text.

`T[4,37]` has the case's dtype. `int64[5]<37` holds indices below 37, and `int64[2]=0,3` just those.
So a case says all of its call, and means the same under any version of torch.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...model.case import FLOATS, FOLLOWS, INTEGERS, Case, strides_in
from . import schemas

BACKWARD_OF = "backward_of"  # a backward op's case holds the arguments of this forward op
DIFFERENTIATE = "differentiate"  # those of them that take a gradient, if not all
_TEXT = re.compile(r"(\w+)\[([\d,]*)\](?:<(\d+)|=([-\d,]*))?")
_INDEX_NAMES = re.compile(r"ind|target|offset|repeats|sorter|length|mask|condition")
_MOST_LISTED = 24


class Operand(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    below: int | None = None
    listed: tuple[int, ...] | None = None

    def __str__(self) -> str:
        text = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        if self.listed is not None:
            return f"{text}={','.join(map(str, self.listed))}"
        return text if self.below is None else f"{text}<{self.below}"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_data(self) -> bool:
        return self.below is None and self.listed is None and self.dtype != "bool"


@functools.lru_cache(maxsize=2**14)
def operand(text: Any) -> Operand | None:
    if not isinstance(text, str) or not (found := _TEXT.fullmatch(text)):
        return None
    dtype, shape, below, listed = found.groups()

    def numbers(joined: str) -> tuple[int, ...]:
        return tuple(map(int, filter(None, joined.split(","))))

    return Operand(
        dtype,
        numbers(shape),
        int(below) if below else None,
        listed if listed is None else numbers(listed),
    )


def stated_op(case: Case) -> Any:
    """The overload whose arguments the case holds."""
    return schemas.overload(case.arg(BACKWARD_OF) or case.op)


def leaves_of(case: Case) -> Iterator[tuple[str, str, Any]]:
    """In the schema's order: each argument's name, the name of the leaf, and its value."""
    args = dict(case.args)
    for name in (name for name in schemas.parameters(stated_op(case)) if name in args):
        if isinstance(args[name], tuple):
            yield from ((name, f"{name}[{at}]", item) for at, item in enumerate(args[name]))
        else:
            yield name, name, args[name]


def operands(case: Case) -> dict[str, Operand]:
    return {leaf: found for _, leaf, value in leaves_of(case) if (found := operand(value))}


def edited(case: Case, change: Callable[[str, str, Any], Any]) -> Case:
    """`change` takes what `leaves_of` gives, with operands parsed, and gives the leaf's value."""
    args = dict(case.args)
    lists: dict[str, list[Any]] = {}
    for name, leaf, value in leaves_of(case):
        new = change(name, leaf, operand(value) or value)
        new = str(new) if isinstance(new, Operand) else new
        if leaf == name:
            args[name] = new
        else:
            args[name] = lists.setdefault(name, [])
            lists[name].append(new)
    made = with_shape(case.replace(args=args))
    if any(map(strides_in, case.layouts)) and _shapes(made) != _shapes(case):
        return made.replace(layouts=["transposed" if strides_in(n) else n for n in made.layouts])
    return made


def _shapes(case: Case) -> list[tuple[int, ...]]:
    return [each.shape for each in operands(case).values()]


def with_operands(case: Case, changes: Mapping[str, Any]) -> Case:
    return edited(case, lambda _, leaf, value: changes.get(leaf, value))


def with_shape(case: Case) -> Case:
    """A case's shape is that of its first tensor, or the size that it makes."""
    sizes = (
        v for n, _, v in leaves_of(case) if n in schemas.SIZE_NAMES and type(v) is int and v >= 0
    )
    shape = next((each.shape for each in operands(case).values()), tuple(sizes))
    return case if shape == case.shape else case.replace(shape=shape)


def substituted(case: Case, old: int, new: int) -> Case:
    """With `new` wherever a size is `old`."""

    def change(name: str, _: str, value: Any) -> Any:
        if not isinstance(value, Operand):
            return (
                new if name in schemas.SIZE_NAMES and type(value) is int and value == old else value
            )
        if value.listed is not None:
            return value
        shape = tuple(new if size == old else size for size in value.shape)
        return value._replace(shape=shape, below=new if value.below == old else value.below)

    return edited(case, change)


def described(tensor: torch.Tensor) -> dict[str, Any]:
    """As the tracer describes a tensor."""
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    facts: dict[str, Any] = {
        "shape": list(tensor.shape) if plain else [],
        "dtype": str(tensor.dtype) if plain else "",
    }
    if plain and tensor.dtype in (torch.int64, torch.int32):
        facts["most"] = int(tensor.max()) if tensor.numel() else 0
        if tensor.numel() <= _MOST_LISTED:
            facts["values"] = tensor.reshape(-1).tolist()
    return facts


def case_of(op: Any, named: Mapping[str, Any]) -> Case | None:
    """Tensors are as `described`. None if no case can hold the call."""
    given = {n: named[n] for n in schemas.parameters(op) if named.get(n) is not None}
    tensors = [
        (name, item["dtype"].removeprefix("torch."))
        for name, value in given.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if isinstance(item, dict)
    ]
    if any(dtype not in FLOATS + INTEGERS for _, dtype in tensors):
        return None
    data = [dtype for name, dtype in tensors if not _INDEX_NAMES.search(name)]
    stated = str(given.get("dtype", "float32")).removeprefix("torch.")
    main = next((dtype for dtype in data if dtype in FLOATS), data[0] if data else stated)
    main = tensors[0][1] if tensors and not data else main

    def label(name: str, kind: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple("None" if item is None else label(name, kind, item) for item in value)
        if isinstance(value, dict):
            return str(_operand_of(value, main, bool(_INDEX_NAMES.search(name))))
        if kind in ("ScalarType", "MemoryFormat"):
            text = str(value).removeprefix("torch.")
            if kind == "ScalarType" and text not in FLOATS + INTEGERS:
                raise TypeError
            return FOLLOWS if text == main else text
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        if not isinstance(value, int | float | str):
            raise TypeError
        return value

    args = {"dtype": FOLLOWS} if not tensors and "dtype" in schemas.parameters(op) else {}
    try:
        for name, value in given.items():
            kind, default = schemas.kind_of(own := schemas.parameters(op)[name]), own.default_value
            is_default = type(value) is type(default) and value == default
            if kind == "Layout" and str(value) != "torch.strided":
                return None
            if not (
                is_default or kind in ("Layout", "Device", "Generator") or name == "pin_memory"
            ):
                args[name] = label(name, kind, value)
    except TypeError:
        return None
    return with_shape(Case(schemas.name_of(op), (), main).with_args(**args))


def _operand_of(facts: Mapping[str, Any], main: str, indexes: bool) -> Operand:
    dtype, shape = facts["dtype"].removeprefix("torch."), tuple(facts["shape"])
    if dtype == main and not (indexes and dtype not in FLOATS):
        return Operand(FOLLOWS, shape)
    if "values" in facts:
        return Operand(dtype, shape, listed=tuple(facts["values"]))
    return Operand(dtype, shape, max(facts["most"], 0) + 1 if "most" in facts else None)


def decoded(kind: str, value: Any, dtype: str) -> Any:
    """An argument that is no tensor, as the op takes it."""
    if kind in ("ScalarType", "MemoryFormat"):
        return getattr(torch, dtype if value == FOLLOWS else value)
    if isinstance(value, str) and kind != "str":
        return None if value == "None" else float(value)
    return value

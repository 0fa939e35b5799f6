"""How a case holds an aten call: each argument under its schema's name, and tensors as text.

The text of a tensor is an operand. `T[4,37]` has the case's dtype, `int64[5]<37` holds indices
below 37, and `int64[2]=0,3` holds those stored values. A case therefore describes its whole call,
and means the same under any version of torch.

A "leaf" is an argument, such as `dim`, or one item of a list argument, such as `size[1]`.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ...model.case import Case
from . import schemas

BACKWARD_OF = "backward_of"  # a backward op's case holds the arguments of this forward op
DIFFERENTIATE = "differentiate"  # the names of those arguments that require grad, if not all do
_TEXT = re.compile(r"(\w+)\[([\d,]*)\](?:<(\d+)|=([-\d,]*))?")

# A leaf of the arguments, and one of its dims. With None as the dim, it is the leaf itself if that
# is an integer, or the end of its range if it is a tensor of indices.
SizeLocation = tuple[str, int | None]


class Operand(NamedTuple):
    """A tensor argument, with the end of its range (`below`) or its values (`listed`), if any."""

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
        """Return whether it holds plain numbers, and not indices, a mask or stored values."""
        return self.below is None and self.listed is None and self.dtype != "bool"


@functools.lru_cache(maxsize=2**14)
def parse_operand(text: Any) -> Operand | None:
    """Return the operand that an argument's value describes, or None if it is not a tensor."""
    if not isinstance(text, str) or not (match := _TEXT.fullmatch(text)):
        return None
    dtype, shape, below, listed = match.groups()

    def numbers(joined: str) -> tuple[int, ...]:
        return tuple(map(int, filter(None, joined.split(","))))

    return Operand(
        dtype,
        numbers(shape),
        int(below) if below else None,
        listed if listed is None else numbers(listed),
    )


def forward_op(case: Case) -> Any:
    """Return the op whose arguments the case holds: its own or, for a backward op, the forward."""
    return schemas.overload(case.arg(BACKWARD_OF) or case.op)


def leaves_of(case: Case) -> Iterator[tuple[str, str, Any]]:
    """Yield the argument's name, the leaf's name and the value of each leaf, in schema order."""
    args = dict(case.args)
    for name in (name for name in schemas.parameters(forward_op(case)) if name in args):
        if isinstance(args[name], tuple):
            yield from ((name, f"{name}[{index}]", item) for index, item in enumerate(args[name]))
        else:
            yield name, name, args[name]


def operands(case: Case) -> dict[str, Operand]:
    """Return the case's tensors by the names of their leaves, in schema order."""
    return {leaf: tensor for _, leaf, value in leaves_of(case) if (tensor := parse_operand(value))}


def with_leaves_mapped(case: Case, replace_leaf: Callable[[str, str, Any], Any]) -> Case:
    """Return the case with each leaf replaced by `replace_leaf(argument name, leaf name, value)`.

    A tensor's value is passed as an `Operand`, and not as text.
    """
    args = dict(case.args)
    lists: dict[str, list[Any]] = {}
    for name, leaf, value in leaves_of(case):
        new = replace_leaf(name, leaf, parse_operand(value) or value)
        new = str(new) if isinstance(new, Operand) else new
        if leaf == name:
            args[name] = new
        else:
            args[name] = lists.setdefault(name, [])
            lists[name].append(new)
    return with_shape(case.replace(args=args))


def with_operands(case: Case, changes: Mapping[str, Any]) -> Case:
    """Return the case with other values for the leaves that `changes` names."""
    return with_leaves_mapped(case, lambda _, leaf, value: changes.get(leaf, value))


def with_shape(case: Case) -> Case:
    """Return the case with `shape` set to that of its first tensor.

    A call with no tensor, such as `zeros`, gets the shape that its size arguments give.
    """
    tensors = operands(case)
    shape = (
        next(iter(tensors.values())).shape if tensors else tuple(sizes_by_location(case).values())
    )
    return case if shape == case.shape else case.replace(shape=shape)


def sizes_by_location(case: Case) -> dict[SizeLocation, int]:
    """Return each size in the call that could change. A tensor with stored values has none."""
    sizes: dict[SizeLocation, int] = {}
    for leaf, operand in operands(case).items():
        if operand.listed is None:
            sizes |= {(leaf, dim): size for dim, size in enumerate(operand.shape)}
    for name, leaf, value in leaves_of(case):
        if name in schemas.SIZE_NAMES and type(value) is int and value >= 0:
            sizes[leaf, None] = value
        elif (tensor := parse_operand(value)) and tensor.below is not None:
            sizes[leaf, None] = tensor.below
    return sizes


def with_sizes_at(case: Case, sizes: Mapping[SizeLocation, int]) -> Case:
    """Return the case with other sizes at these locations."""

    def replace_leaf(name: str, leaf: str, value: Any) -> Any:
        if not isinstance(value, Operand):
            return sizes.get((leaf, None), value)
        shape = tuple(sizes.get((leaf, dim), size) for dim, size in enumerate(value.shape))
        return value._replace(shape=shape, below=sizes.get((leaf, None), value.below))

    return with_leaves_mapped(case, replace_leaf)

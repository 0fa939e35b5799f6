"""A case: the short form of a call, from which its op makes that call again, anywhere."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

ATEN = "aten::"  # begins the name of an op of the catalogue
FOLLOWS = "T"  # for a dtype: that of the case

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "bool")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
LAYOUTS = ("contiguous", "transposed", "permuted", "stepped", "padded", "offset", "expanded")

WINDOWS = "windows"  # for fixed cases alone, since no op can write such a tensor
STRIDES = "strides="  # a layout given in full, as in strides=4096:1
ORDER = "order="  # a dense layout by its dims, the outermost first, as in order=0:2:1:3

# Scenarios other than a plain call.
STREAMS = "streams"  # on side streams, two at once
OTHER_DEVICE = "other_device"  # on a card that is not the current one
GRADIENT = "gradient"  # forward and backward
EXTREMES = "extremes"  # with the random bits forced to their end values

HUGE = 2**28  # from this many elements on, a case needs a card to itself


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]  # or, with `names`, the value of each named size
    dtype: str = "float32"
    args: tuple[tuple[str, Any], ...] = ()  # sorted; dtypes by name, sequences as tuples
    layouts: tuple[str, ...] = ()  # one a tensor; contiguous where none is given
    values: str = "normal"
    seed: int = 0
    scenario: str = ""
    names: tuple[str, ...] = ()
    example: int = 0  # which of its op's examples it follows

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def dtypes(self) -> set[str]:
        """That of the tensors, and those that the arguments name."""
        return {self.dtype, *(value for name, value in self.args if name.endswith("dtype"))} - {
            FOLLOWS
        }

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.names, self.shape, strict=False))

    @property
    def shape_text(self) -> str:
        return shape_text(self.shape, self.names)

    @property
    def id(self) -> str:
        args = [f"{name}={str(value).replace(' ', '')}" for name, value in self.args]
        layouts = "+".join(self.layouts)
        seed = f"seed{self.seed}" if self.seed else ""
        example = f"example{self.example + 1}" if self.example else ""
        parts = [self.op, self.dtype, self.shape_text, example, *args, layouts, self.values]
        return "/".join(part for part in (*parts, seed, self.scenario) if part)

    def arg(self, name: str, default: Any = None) -> Any:
        return dict(self.args).get(name, default)

    def layout(self, tensor: int) -> str:
        return self.layouts[tensor] if tensor < len(self.layouts) else "contiguous"

    def replace(self, /, **changes: Any) -> "Case":
        """A copy with other fields or, for names that are no field, other arguments."""
        fields = {name: changes.pop(name) for name in _FIELDS if name in changes}
        args = {**dict(fields.pop("args", self.args)), **changes}
        layouts = list(fields.pop("layouts", self.layouts))
        shape = tuple(fields.pop("shape", self.shape))
        fields["names"] = tuple(fields.pop("names", self.names))
        if not (fields["names"] or self.op.startswith(ATEN)):
            layouts = [name if _suits(name, shape) else "transposed" for name in layouts]
        elif shape != self.shape and self.names:
            layouts = ["transposed" if strides_in(name) else name for name in layouts]
        while layouts and layouts[-1] == "contiguous":
            layouts.pop()
        frozen = ((name, _frozen(value)) for name, value in args.items() if value is not None)
        return dataclasses.replace(
            self, shape=shape, args=tuple(sorted(frozen)), layouts=tuple(layouts), **fields
        )

    def with_args(self, /, **args: Any) -> "Case":
        """A copy with other arguments, whatever their names. None removes one."""
        return self.replace(args={**dict(self.args), **args})

    def to_json(self) -> dict[str, Any]:
        fields = {**vars(self), "args": dict(self.args)}
        return {name: value for name, value in fields.items() if value or name == "shape"}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Case":
        return cls(data["op"], ()).replace(**{name: data[name] for name in _FIELDS if name in data})


_FIELDS = tuple(field.name for field in dataclasses.fields(Case))


def shape_text(shape: Sequence[int], names: Sequence[str] = ()) -> str:
    named = ",".join(f"{name}={size}" for name, size in zip(names, shape, strict=False))
    return named or "x".join(map(str, shape)) or "scalar"


def arguments_text(args: Iterable[tuple[str, Any]]) -> str:
    return " ".join(f"{n}={tuple(v) if type(v) is list else v}" for n, v in args)


def shares_memory(layout: str) -> bool:
    return layout in ("expanded", WINDOWS) or 0 in strides_in(layout)


def strides_in(layout: str) -> tuple[int, ...]:
    given = layout.startswith(STRIDES)
    return tuple(map(int, layout.removeprefix(STRIDES).split(":"))) if given else ()


def overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether elements may share memory otherwise than by a stride of 0."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and 0 < stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


def _suits(layout: str, shape: tuple[int, ...]) -> bool:
    """Strides given in full outlive only those changes of shape that leave no overlap."""
    strides = strides_in(layout)
    return not strides or (len(strides) == len(shape) and not overlaps(shape, strides))


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value

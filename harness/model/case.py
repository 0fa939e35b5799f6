"""A case: a short description of one call, from which its op can make that call again anywhere.

An op's signature describes the calls that it takes: its parameters and how their sizes relate.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

ATEN = "aten::"  # begins the name of each of PyTorch's own operators
CASE_DTYPE = "T"  # stands for the dtype of the case
STORED = "example"  # as a case's `values`: its tensors have stored values, and not generated ones
CAPTURED = "captured"  # as a case's `values`: its tensors have the values of a real call

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "bool")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_DTYPES = (*FLOATS, *INTEGERS, *FLOAT8S, "complex64", "complex128")
LAYOUTS = ("contiguous", "transposed", "permuted", "stepped", "padded", "offset", "expanded")

WINDOWS = "windows"  # a layout whose rows overlap; not in `LAYOUTS`, since no op can write to it
STRIDES = "strides="  # a layout given in full, as in strides=4096:1
ORDER = "order="  # a dense layout by its dims, the outermost first, as in order=0:2:1:3

# The values of `Case.scenario`: special ways to make the call.
STREAMS = "streams"  # on side streams, two at once
OTHER_DEVICE = "other_device"  # on a GPU that is not the current one
GRADIENT = "gradient"  # forward and backward
EXTREMES = "extremes"  # with the random bits forced to their end values

# The invariants that a case may test in place of its values. docs/reference/invariants.md has each.
DETERMINISTIC = "deterministic"  # the same bits on repeated calls, and with another config
NEW_PROCESS = "new_process"  # the same bits in another process
BATCH_INVARIANT = "batch_invariant"  # a row has the same bits in any batch
ISOLATION = "isolation"  # NaN stays in its row
CUDA_GRAPH = "cuda_graph"  # the call can be captured in a CUDA graph and replayed
TRAINING = "training"  # gradients stay right when they accumulate, or a backward pass is repeated
LARGE_SIZES = "large_sizes"  # offsets and grids stay within their limits
# Breaking one of these invariants is a fault only if the user's settings promise that it holds.
# Each maps to the name by which the user promises it.
PROMISES = {
    DETERMINISTIC: DETERMINISTIC,
    NEW_PROCESS: DETERMINISTIC,
    BATCH_INVARIANT: BATCH_INVARIANT,
}

HUGE = 2**28  # from this many elements on, a case needs a GPU to itself


@dataclass(frozen=True)
class Case:
    """One input for an op: its sizes, dtype, layouts, arguments, input distribution and seed.

    For example, `Case("matmul", (67, 131, 5), "float16", names=("M", "K", "N"))` has the id
    `matmul/float16/M=67,K=131,N=5/normal`.

    Attributes:
        shape: The value of each size in `names` or, with no names, the shape of the first tensor.
        args: The other arguments, sorted by name. A dtype is its name, and a list is a tuple.
        layouts: The layout of each tensor in turn. Those left out are contiguous.
        values: The input distribution, or `name:distribution` for one tensor alone.
        scenario: How the call is made, such as `GRADIENT`. It is empty for a plain forward call.
        example: The index of the example call that it follows, if the op's spec gives several.
        config: The number, from 1, of the config that each autotuner is made to use. 0 leaves the
            choice to the autotuner.
        invariant: The property that it tests, such as `DETERMINISTIC`. If empty, it tests values.
    """

    op: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    args: tuple[tuple[str, Any], ...] = ()
    layouts: tuple[str, ...] = ()
    values: str = "normal"
    seed: int = 0
    scenario: str = ""
    names: tuple[str, ...] = ()
    example: int = 0
    config: int = 0
    invariant: str = ""

    @property
    def tests_overflow(self) -> bool:
        """Whether the case looks for offsets or grids that overflow, on tensors with no memory."""
        return self.invariant == LARGE_SIZES

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def dtypes(self) -> set[str]:
        """Return the dtype of the tensors, and those that the arguments name.

        A value that is no dtype of torch, as in `kv_cache_dtype="auto"`, is left out.
        """
        named = (value for name, value in self.args if name.endswith("dtype"))
        return {self.dtype, *(value for value in named if value in _DTYPES)} - {CASE_DTYPE}

    @property
    def sizes(self) -> dict[str, int]:
        """Return the named sizes, such as `{"M": 67, "K": 131}`. A plain shape has none."""
        return dict(zip(self.names, self.shape, strict=False))

    @property
    def shape_text(self) -> str:
        return shape_text(self.shape, self.names)

    @property
    def id(self) -> str:
        """Return the text that names the case, as in `log_softmax/float32/8x1024/dim=-1/normal`."""
        args = [f"{name}={str(value).replace(' ', '')}" for name, value in self.args]
        layouts = "+".join(self.layouts)
        seed = f"seed{self.seed}" if self.seed else ""
        example = f"example{self.example + 1}" if self.example else ""
        parts = [self.op, self.dtype, self.shape_text, example, *args, layouts, self.values]
        config = f"config{self.config}" if self.config else ""
        return "/".join(filter(None, (*parts, seed, self.scenario, config, self.invariant)))

    def arg(self, name: str, default: Any = None) -> Any:
        return dict(self.args).get(name, default)

    def layout(self, tensor_index: int) -> str:
        """Return the layout of the tensor at this index."""
        return self.layouts[tensor_index] if tensor_index < len(self.layouts) else "contiguous"

    def replace(self, /, **changes: Any) -> "Case":
        """Return a copy with other fields. A name that is not a field changes an argument.

        Equal calls get equal cases: arguments that are None and trailing "contiguous" layouts are
        dropped, and lists become tuples.
        """
        fields = {name: changes.pop(name) for name in _FIELDS if name in changes}
        args = {**dict(fields.pop("args", self.args)), **changes}
        layouts = list(fields.pop("layouts", self.layouts))
        shape = tuple(fields.pop("shape", self.shape))
        fields["names"] = tuple(fields.pop("names", self.names))
        while layouts and layouts[-1] == "contiguous":
            layouts.pop()
        frozen = ((name, _frozen(value)) for name, value in args.items() if value is not None)
        return dataclasses.replace(
            self, shape=shape, args=tuple(sorted(frozen)), layouts=tuple(layouts), **fields
        )

    def with_args(self, /, **args: Any) -> "Case":
        """Return a copy with other arguments, whatever their names. None removes one."""
        return self.replace(args={**dict(self.args), **args})

    def with_layout(self, tensor_index: int, layout: str) -> "Case":
        """Return a copy in which the tensor at this index has another layout."""
        before = map(self.layout, range(tensor_index))
        return self.replace(layouts=[*before, layout, *self.layouts[tensor_index + 1 :]])

    def to_json(self) -> dict[str, Any]:
        fields = {**vars(self), "args": dict(self.args)}
        return {name: value for name, value in fields.items() if value or name == "shape"}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Case":
        return cls(data["op"], ()).replace(**{name: data[name] for name in _FIELDS if name in data})


_FIELDS = tuple(field.name for field in dataclasses.fields(Case))


def shape_text(shape: Sequence[int], names: Sequence[str] = ()) -> str:
    """Return a shape as in a case's id: "M=67,K=131", "8x1024" or "scalar"."""
    named = ",".join(f"{name}={size}" for name, size in zip(names, shape, strict=False))
    return named or "x".join(map(str, shape)) or "scalar"


def arguments_text(args: Iterable[tuple[str, Any]]) -> str:
    """Return pairs of a name and a value as text, such as `dim=(0, 1) keepdim=True`."""
    return " ".join(f"{n}={tuple(v) if type(v) is list else v}" for n, v in args)


def shares_memory(layout: str) -> bool:
    """Return whether several elements of a tensor in this layout have the same address.

    Of strides that are given in full, only a 0 counts. `overlaps` finds the other ways to share.
    """
    return layout in ("expanded", WINDOWS) or 0 in strides_in(layout)


def strides_in(layout: str) -> tuple[int, ...]:
    """Return the strides of a layout such as `strides=4096:1`, or nothing for a named layout."""
    given = layout.startswith(STRIDES)
    return tuple(map(int, layout.removeprefix(STRIDES).split(":"))) if given else ()


def overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether elements may share memory in any other way than by a stride of 0."""
    last_offset = 0  # the furthest element that the dims with smaller strides reach
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and 0 < stride <= last_offset:
            return True
        last_offset += stride * max(size - 1, 0)
    return False


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value

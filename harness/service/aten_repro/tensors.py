"""The inputs of a call as source code that needs only torch.

A small tensor is written out. A large one is replaced by random values of the same range, so the
script's values may not be the case's, and whatever is expected of them must be worked out anew.
"""

import keyword
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...inputs.call import TensorArg
from ...inputs.layouts import Placement, place

SHORT_LITERAL = 32  # elements that are written out in any case
LONG_LITERAL = 256  # elements that are written out if random values do not show the fault
_MAX_OUTLIERS = 8  # elements of a large tensor that are set one by one
_MIN_PADDING = 64  # elements after a padded tensor
_WIDTH = 92  # columns of a generated line
# Names that the script itself uses.
_RESERVED = ("function", "device", "result", "torch", "nan", "inf", "rng")


class Filler(NamedTuple):
    """The values for memory that a call must not read: gaps, padding, and an `out` tensor."""

    of_floats: float
    of_integers: int

    def for_dtype(self, dtype: torch.dtype) -> float:
        if dtype.is_floating_point:
            return self.of_floats
        if dtype == torch.bool:
            return self.of_integers > 0
        return max(self.of_integers, torch.iinfo(dtype).min)


# No single value shows every stray read: a maximum may drop NaN, and hides a small number.
FILLERS = (Filler(math.nan, 77), Filler(1e4, 0), Filler(-1e4, -77))


class TensorStyle(NamedTuple):
    """How the tensors of a script are made.

    Attributes:
        max_literal_elements: A tensor with more elements than this gets random values.
        padded: Whether each tensor lies at the start of a larger one, which is its `_base`.
    """

    max_literal_elements: int
    filler: Filler
    padded: bool


def variable_of(arg: TensorArg) -> str:
    """Return the script's name for an argument: `tensors_0` for `tensors[0]`."""
    name = re.sub(r"\W+", "_", arg.name).rstrip("_")
    return f"{name}_" if name in _RESERVED or keyword.iskeyword(name) else name


def is_dense(arg: TensorArg) -> bool:
    """Return whether the tensor fills its storage, in the order of a contiguous one."""
    return place(arg.shape, arg.layout) == place(arg.shape, "contiguous")


def statements(arg: TensorArg, values: torch.Tensor, style: TensorStyle) -> list[str]:
    """Return the lines that make one argument on `device`. Random values come from `rng`."""
    name, placement = variable_of(arg), place(arg.shape, arg.layout)
    filler = style.filler.for_dtype(values.dtype)
    is_view = style.padded or not is_dense(arg)
    # A view is taken of a flat tensor, whose length is the `span` of storage that it needs.
    shape = (placement.span,) if is_view else arg.shape
    options = f"dtype={values.dtype}, device=device"
    if not arg.numel:
        lines = [f"{name} = torch.zeros({shape}, {options})"]
    elif not arg.values:  # the op overwrites it without reading it
        lines = [f"{name} = torch.full({shape}, {filler}, {options})"]
    elif (
        arg.numel <= style.max_literal_elements and placement.span <= 3 * style.max_literal_elements
    ):
        stored = _storage(values, placement, filler) if is_view else values
        lines = _wrapped(f"{name} = torch.tensor(", _literal(stored), options)
    else:
        outliers = _outliers(values)
        lines = [
            f"{name} = {_random_values_source(values[~outliers], shape)}.to(device, {values.dtype})"
        ]
        lines += _assignments(name, values, outliers, placement if is_view else None)
    if style.padded:
        padding = max(arg.numel, _MIN_PADDING)
        lines.append(f"{name} = torch.nn.functional.pad({name}, (0, {padding}), value={filler})")
    if is_view:
        offset = f", {placement.offset}" if placement.offset else ""
        lines.append(f"{name} = {name}.as_strided({placement.shape}, {placement.strides}{offset})")
    return lines


def _storage(values: torch.Tensor, placement: Placement, filler: float) -> torch.Tensor:
    """Return the flat storage of a strided tensor, with `filler` in the gaps between elements."""
    storage = torch.full((placement.span,), filler, dtype=values.dtype)
    view = storage.as_strided(placement.shape, placement.strides, placement.offset)
    # `unique` leaves out the elements that a stride of 0 repeats, which torch refuses to write.
    placement.unique(view).copy_(placement.unique(values))
    return storage


def _wrapped(opening: str, literal: str, options: str) -> list[str]:
    """Return the lines of a call whose first argument is `literal`, wrapped if it is long."""
    if len(line := f"{opening}{literal}, {options})") <= _WIDTH:
        return [line]
    body = textwrap.wrap(f"{literal},", _WIDTH - 4, break_on_hyphens=False)
    return [opening, *(f"    {part}" for part in body), f"    {options},", ")"]


def _literal(values: torch.Tensor) -> str:
    """Return the values as source, each with the fewest digits that give it back exactly."""
    if values.dim():
        return f"[{', '.join(map(_literal, values))}]"
    number = values.item()
    if not isinstance(number, float) or not math.isfinite(number):
        return str(number)
    roundings = (float(f"{number:.{digits}g}") for digits in range(1, 18))
    return repr(next(x for x in roundings if torch.tensor(x, dtype=values.dtype) == values))


def _outliers(values: torch.Tensor) -> torch.Tensor:
    """Return a mask of the elements that the script must set one by one.

    If all but a few elements are equal, it marks those few. Otherwise it marks NaN and infinities.
    """
    unusual = values != values.flatten()[:99].double().nanmedian().to(values.dtype)
    return unusual if unusual.sum() <= _MAX_OUTLIERS else ~values.isfinite()


def _random_values_source(values: torch.Tensor, shape: Sequence[int]) -> str:
    """Return an expression for a CPU tensor whose values have about the range of `values`."""
    if not values.numel():
        return f"torch.zeros({shape})"
    low, high = values.min(), values.max()
    if low == high:
        return f"torch.full({shape}, {_literal(low)})"
    if not values.is_floating_point():
        end = min(int(high) + 1, torch.iinfo(torch.int64).max)
        return f"torch.randint({int(low)}, {end}, {shape}, generator=rng)"
    wide = values.double()
    if low < 0 < high:
        normal, deviation = f"torch.randn({shape}, generator=rng)", float(wide.std())
        return normal if 0.5 < deviation < 2 else f"({normal} * {deviation:.2g})"
    return f"torch.empty({shape}).uniform_({float(low):.3g}, {float(high):.3g}, generator=rng)"


def _assignments(
    name: str, values: torch.Tensor, outliers: torch.Tensor, placement: Placement | None
) -> Iterator[str]:
    """Yield a line that sets each of the first few elements in the mask `outliers`.

    If `placement` is given, the variable `name` is the tensor's flat storage and is indexed as
    such.
    """
    for index in outliers.nonzero()[:_MAX_OUTLIERS].tolist():
        target = ", ".join(map(str, index))
        if placement:
            steps = zip(index, placement.strides, strict=True)
            target = str(placement.offset + sum(position * stride for position, stride in steps))
        yield f"{name}[{target}] = {_literal(values[tuple(index)])}"


def evaluate(lines: Sequence[str], **names: Any) -> dict[str, Any]:
    """Run some of a script's lines on the CPU, and return the variables that they set."""
    variables = {"torch": torch, "nan": math.nan, "inf": math.inf, "device": "cpu", **names}
    exec("\n".join(lines), variables)
    return variables

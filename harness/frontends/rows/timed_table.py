"""The cases at which an op over rows is timed. Nightly runs keep their history by case id."""

import math
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...inputs.generator.timed import STANDARD_DTYPES
from ...model.case import Case

if TYPE_CHECKING:
    from .inputs import RowInputs

_STANDARD_SHAPES = (
    *((262144, 64), (32768, 1024), (8192, 4097), (2048, 50257), (4096, 32768), (1024, 131072)),
    *((512, 262144), (8, 151936), (64, 1024, 1024), (32, 19, 65536)),
)
_STANDARD_FLAT_SIZES = (2**20, 2**27)
_MAX_INTERPRETED_ELEMENTS = 2**15


def standard_row_cases(op: "RowInputs") -> Iterator[Case]:
    """Yield the cases that every benchmark times for an op that takes a dim.

    The op works along dim 1 of each standard shape, and along dim 0 of one more.
    """
    for dtype in STANDARD_DTYPES:
        yield from (op.case(shape, 1, dtype) for shape in _STANDARD_SHAPES)
        yield op.case((65536, 512), 0, dtype)


def standard_flat_cases(op: "RowInputs") -> Iterator[Case]:
    """Yield the 1-d cases that are timed for an op that takes no dim."""
    for dtype in STANDARD_DTYPES:
        yield from (op.case((size,), 0, dtype) for size in _STANDARD_FLAT_SIZES)


def seeded_cases(op: "RowInputs", seed: int) -> Iterator[Case]:
    """Yield six shapes outside the standard list, half of them masked if the op takes -inf.

    They come from `random.random`, whose stream Python never changes. That of Hypothesis changes
    with its version, and a history of times would then lose its cases.
    """
    draw = random.Random(seed).random
    for number in range(6):
        length, elements = int(2 ** (2 + 2.6 * (number + draw()))), 2 ** (22 + 4 * draw())
        shape = [max(1, int(elements / length)), length]
        dim = 0 if draw() < 0.25 else 1
        dtype = ("float16", "float32", "bfloat16")[number % 3]
        case = op.case(shape if dim else shape[::-1], dim, dtype)
        yield case.replace(values="masked") if number % 2 and "masked" in op.distributions else case


def for_the_interpreter(case: Case) -> Case:
    """Return the case with its sizes halved until it is small enough. Odd sizes stay odd."""
    shape = list(case.shape)
    target = min(_MAX_INTERPRETED_ELEMENTS, max(case.numel >> 12, 256))
    while math.prod(shape) > target:
        dim = 0 if shape[0] > 8 else shape.index(max(shape))
        shape[dim] = shape[dim] // 2 | shape[dim] % 2
    return case.replace(shape=shape)

"""Recipes for a tensor's values.

They use integer arithmetic and correctly rounded float operations alone, so a case has the same
bits on every device. A recipe sees the tensor as rows of the reduced length.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

_CHUNK = 2**25
_INF, _NAN = math.inf, math.nan


@dataclass(frozen=True)
class Cells:
    """A run of elements of a tensor that is seen as rows of `length`."""

    index: torch.Tensor
    length: int
    seed: int
    dtype: torch.dtype

    @functools.cached_property
    def row(self) -> torch.Tensor:
        return self.index // self.length

    @functools.cached_property
    def col(self) -> torch.Tensor:
        return self.index - self.row * self.length

    @property
    def wide(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @property
    def every_other_row(self) -> torch.Tensor:
        """Row 0 among them. The rows between show a special value that leaks out of its row."""
        return self.row % 2 == 0

    def bits(self, stream: int = 0) -> torch.Tensor:
        """31 hashed bits an element. No product passes 2^63."""
        key = ((self.seed * 16 + stream + 1) * 0x9E3779B1) & 0x7FFFFFFF
        word = (self.index + key + (self.index >> 31) * 0x632BE5AB) & 0x7FFFFFFF
        for factor in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B5):
            word.bitwise_xor_(word >> 15).mul_(factor).bitwise_and_(0x7FFFFFFF)
        return word.bitwise_xor_(word >> 16)

    def normal(self) -> torch.Tensor:
        """A bell of deviation 1 within +-3, which fills the mantissa."""
        word = self.bits()
        bell = (word & 1023) + (word >> 10 & 1023) + (word >> 20 & 1023) - 1535
        fine = self.bits(1).to(self.wide) * 2.0**-31
        return (bell.to(self.wide) + fine) * 2.0**-9 * (1 - 2.0**-20 / 3)

    def planted(self) -> torch.Tensor:
        """One cell a row: the last, the first, or one beside a power of two, where tiles end."""
        powers = [2**k for k in range(self.length.bit_length() - 1, 0, -1)]
        edges = [edge for power in powers for edge in (power, power - 1) if edge < self.length - 1]
        places = torch.tensor([self.length - 1, 0, *edges], device=self.index.device)
        return self.col == places[(self.row + self.seed) % len(places)]

    def signs(self) -> torch.Tensor:
        return ((self.bits(2) & 1) * 2 - 1).to(self.wide)

    def about(self, count: int) -> torch.Tensor:
        """About `count` cells a row."""
        return self.bits(3) < min(2**31, 2**31 * count // self.length)


def _special(cells: Cells, value: float, base: torch.Tensor) -> torch.Tensor:
    return base.masked_fill(cells.planted() & (cells.row % 3 != 2), value)


def _masked(cells: Cells, mask: float = -_INF) -> torch.Tensor:
    return cells.normal().masked_fill((cells.bits(2) & 1 == 0) & ~cells.planted(), mask)


def _powers_of_two(cells: Cells) -> torch.Tensor:
    """Signs and a few powers of two: the product is exact, and in range, in any order."""
    half = 0.5 if cells.dtype.is_floating_point else 1.0
    size = torch.where(cells.about(12), torch.where(cells.bits(4) & 1 == 0, 2.0, half), 1.0)
    signs = cells.signs() if cells.dtype.is_signed else 1
    return (size * signs).masked_fill(cells.planted(), 4.0)


def _near_one(cells: Cells) -> torch.Tensor:
    """Up to some 256 factors that round; their logarithms nearly cancel."""
    return torch.where(cells.about(256), 1 + cells.normal() * 0.0625, 1.0) * cells.signs()


def _swing(cells: Cells) -> torch.Tensor:
    """Two large factors first and two small ones last: too wide for any narrower partial result."""
    large = {torch.float16: 300.0, torch.float64: 1e100}.get(cells.dtype, 1e15)
    ends = min(2, cells.length // 2)
    values = cells.signs().masked_fill(cells.col < ends, large)
    return values.masked_fill(cells.col >= cells.length - ends, 0.3 / large)


def _two_factors(cells: Cells, factor: float) -> torch.Tensor:
    ends = (cells.col == 0) | (cells.col == cells.length - 1)
    return cells.signs().masked_fill(ends, factor)


def _log_shares(cells: Cells) -> torch.Tensor:
    """Their logsumexp is near 0, where an ulp is small and a rounded partial result shows."""
    return cells.normal() * 0.5 - (round(math.log(cells.length) * 64) / 64 + 0.125)


def _odd(cells: Cells) -> torch.Tensor:
    """Odd integers over the dtype's range, so that a wrapping product never reaches 0."""
    if cells.dtype == torch.bool:
        return ~(cells.planted() & ~cells.every_other_row)
    return (cells.bits() << 31 ^ cells.bits(1) | 1) * cells.signs().long()


def _halves(cells: Cells) -> torch.Tensor:
    """The planted cell makes the scale of an int8 quantiser 1."""
    return (cells.bits() % 41 - 20).masked_fill(cells.planted(), 254) * 0.5


def _first_tiles(cells: Cells) -> int:
    """The largest power of two that leaves something of the row."""
    return 2 ** (cells.length - 1).bit_length() // 2


def _far(cells: Cells) -> float:
    return 3e4 if cells.dtype == torch.float16 else 1e17 if cells.dtype == torch.float64 else 1e8


DISTRIBUTIONS: dict[str, Callable[[Cells], torch.Tensor]] = {
    "normal": lambda c: c.normal() * 2,
    "positive": lambda c: c.normal() * 0.25 + 1,
    "zeros": lambda c: torch.zeros_like(c.index),
    "wide": lambda c: c.normal() * 128,
    "offset": lambda c: c.normal() * 2 + 1e4,
    "negative": lambda c: c.normal() * 2 - 1e3,
    "far": lambda c: torch.full_like(c.index, _far(c), dtype=c.wide),
    "ramp": lambda c: c.col.to(c.wide) * 2.0 ** (6 - c.length.bit_length()),
    "peak": lambda c: c.normal().masked_fill(c.planted(), 24.0),
    "spike": lambda c: c.normal().masked_fill(c.planted(), min(8.0 * math.isqrt(c.length), 3e4)),
    "balanced": lambda c: (c.col % 2 * 2 - 1) * (c.col < c.length // 2 * 2),  # rows sum to 0
    "dust": lambda c: torch.where(c.planted(), 0.0, -16.7),
    "full_range": lambda c: c.normal() * (torch.finfo(c.dtype).max * 0.125),
    "log_shares": _log_shares,
    "masked": _masked,
    "masked_equal": lambda c: torch.where(_masked(c).isinf(), -_INF, 1e4),
    "masked_lowest": lambda c: _masked(c, torch.finfo(c.dtype).min).masked_fill(
        c.row % 3 == 1, torch.finfo(c.dtype).min
    ),
    "masked_but_one": lambda c: (c.normal() - 200).masked_fill(~c.planted(), -_INF),
    "masked_rows": lambda c: _masked(c).masked_fill(c.every_other_row, -_INF),
    "inf": lambda c: _special(c, _INF, c.normal()),
    "nan": lambda c: _special(c, _NAN, c.normal()),
    "nan_masked": lambda c: _special(c, _NAN, torch.full_like(c.normal(), -_INF)),
    "nan_inf": lambda c: _special(c, _NAN, c.normal().masked_fill(c.about(2), _INF)),
    "powers_of_two": _powers_of_two,
    "near_one": _near_one,
    "drifting": lambda c: 1 + c.normal() * 1e-5,  # products of these round down more than up
    "swing": _swing,
    "overflow": lambda c: _two_factors(c, math.sqrt(torch.finfo(c.dtype).max) * 1.25),
    "underflow": lambda c: _two_factors(c, math.sqrt(torch.finfo(c.dtype).tiny) * 0.625),
    "zero_factor": lambda c: _special(c, 0.0, _near_one(c)),
    "zero_factors": lambda c: _special(c, 0.0, _near_one(c).masked_fill(c.about(1), 0.0)),
    "inf_factor": lambda c: _special(c, _INF, c.signs().masked_fill(c.about(1), 0.0)),
    "nan_factor": lambda c: _special(c, _NAN, c.signs().masked_fill(c.about(1), 0.0)),
    "odd": _odd,
    "small": lambda c: c.bits() % 4 * 2 + (1.5 if c.dtype.is_floating_point else 1),
    "signed": lambda c: (c.bits() % 4 * 2 + 1.5) * c.signs(),
    "truthy": lambda c: torch.where(c.bits() % 2 == 0, 0.5, 256.0),
    "past_half": lambda c: c.bits() % 8 + 2048,  # integers that half precision rounds
    "integers": lambda c: c.bits() % (2 if c.dtype == torch.bool else 100),
    "ties": lambda c: (c.bits() % 5 - 2) * 0.75,
    "zero_rows": lambda c: c.normal().masked_fill(c.every_other_row, 0.0),
    "tiny": lambda c: c.normal() * torch.where(c.every_other_row, 2.0**-20, 2.0**-10),
    "halves": _halves,
    "thousands": lambda c: c.normal() * 2048,
    "whole": lambda c: (c.bits() % 3 - 1).masked_fill(c.planted(), 2),  # sums are exact
    "constant": lambda c: torch.full_like(c.index, 0.7, dtype=c.wide),
    "masked_start": lambda c: c.normal().masked_fill(c.col < _first_tiles(c), -_INF),
    "unit": lambda c: c.normal() * 0.16 + 0.5,
}


def make_values(
    recipe: str,
    shape: Sequence[int],
    dims: Sequence[int],
    dtype: torch.dtype,
    seed: int,
    device: torch.device,
) -> torch.Tensor:
    """A dense tensor of `shape`, whose rows run over `dims`."""
    order = [d for d in range(len(shape)) if d not in dims] + list(dims)
    length = math.prod(shape[d] for d in dims)
    flat = torch.empty(math.prod(shape), dtype=dtype, device=device)
    for first in range(0, flat.numel(), _CHUNK):
        index = torch.arange(first, min(first + _CHUNK, flat.numel()), device=device)
        flat[first : first + _CHUNK] = DISTRIBUTIONS[recipe](Cells(index, length, seed, dtype))
    return flat.view([shape[d] for d in order]).permute([order.index(d) for d in range(len(shape))])

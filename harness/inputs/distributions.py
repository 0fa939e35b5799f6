"""The input distributions, each of which fills a tensor from a seed.

They use only integer arithmetic and correctly rounded float operations, so a case has the same bits
on every device. A distribution sees the tensor as rows: the runs of elements that the op reduces.
Stored cases name these distributions, so the bits of an existing one must never change.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

_CHUNK = 2**25  # the elements that are generated at a time, which limits the temporary memory
_INF, _NAN = math.inf, math.nan


@dataclass(frozen=True)
class Elements:
    """A run of consecutive elements of a tensor, with helpers that compute values for them.

    `index` holds their flat indices. Each helper returns one value for each element, and those that
    "select" return a bool mask.
    """

    index: torch.Tensor
    row_length: int
    seed: int
    dtype: torch.dtype

    @functools.cached_property
    def row(self) -> torch.Tensor:
        return self.index // self.row_length

    @functools.cached_property
    def col(self) -> torch.Tensor:
        return self.index - self.row * self.row_length

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @property
    def every_other_row(self) -> torch.Tensor:
        """Select the even rows.

        Special values go only there, so that one which leaks out of its row shows in an odd row.
        """
        return self.row % 2 == 0

    @functools.cached_property
    def _folded_index(self) -> torch.Tensor:
        """Return 31 bits of each index as int32, which wraps round and is faster to hash."""
        return ((self.index + (self.index >> 31) * 0x632BE5AB) & 0x7FFFFFFF).int()

    def bits(self, stream: int = 0) -> torch.Tensor:
        """Return 31 hashed bits for each element. Each `stream` gives independent bits."""
        key = ((self.seed * 16 + stream + 1) * 0x9E3779B1) & 0x7FFFFFFF
        word = (self._folded_index + key).bitwise_and_(0x7FFFFFFF)
        for factor in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B5):
            word.bitwise_xor_(word >> 15).mul_(factor).bitwise_and_(0x7FFFFFFF)
        return word.bitwise_xor_(word >> 16).long()

    def normal(self) -> torch.Tensor:
        """Return roughly normal values within +-3 that use every bit of the mantissa."""
        word = self.bits()
        # The sum of three uniform 10-bit numbers is bell-shaped, and `fine` adds a fraction to it.
        bell = (word & 1023) + (word >> 10 & 1023) + (word >> 20 & 1023) - 1535
        fine = self.bits(1).to(self.compute_dtype) * 2.0**-31
        return (bell.to(self.compute_dtype) + fine) * 2.0**-9 * (1 - 2.0**-20 / 3)

    def one_per_row(self) -> torch.Tensor:
        """Select one element of each row: its last, its first, or one at the edge of a tile."""
        powers = [2**k for k in range(self.row_length.bit_length() - 1, 0, -1)]
        edges = [
            edge for power in powers for edge in (power, power - 1) if edge < self.row_length - 1
        ]
        columns = torch.tensor([self.row_length - 1, 0, *edges], device=self.index.device)
        return self.col == columns[(self.row + self.seed) % len(columns)]

    def signs(self) -> torch.Tensor:
        """Return 1 or -1 at random for each element."""
        return ((self.bits(2) & 1) * 2 - 1).to(self.compute_dtype)

    def random_per_row(self, count: int) -> torch.Tensor:
        """Select about `count` random elements of each row."""
        return self.bits(3) < min(2**31, 2**31 * count // self.row_length)


def _with_special(elements: Elements, value: float, values: torch.Tensor) -> torch.Tensor:
    """Return `values` with `value` in one element of each row, except in every third row."""
    return values.masked_fill(elements.one_per_row() & (elements.row % 3 != 2), value)


def _masked(elements: Elements, mask: float = -_INF) -> torch.Tensor:
    """Return normal values of which about half, but never a whole row, are `mask`."""
    return elements.normal().masked_fill(
        (elements.bits(2) & 1 == 0) & ~elements.one_per_row(), mask
    )


def _powers_of_two(elements: Elements) -> torch.Tensor:
    """Return signs and a few powers of two, whose product is exact in any order."""
    half = 0.5 if elements.dtype.is_floating_point else 1.0
    two_or_half = torch.where(elements.bits(4) & 1 == 0, 2.0, half)
    magnitudes = torch.where(elements.random_per_row(12), two_or_half, 1.0)
    signs = elements.signs() if elements.dtype.is_signed else 1
    return (magnitudes * signs).masked_fill(elements.one_per_row(), 4.0)


def _near_one(elements: Elements) -> torch.Tensor:
    """Return signs, and about 256 factors near 1 in each row whose products must be rounded."""
    magnitudes = torch.where(elements.random_per_row(256), 1 + elements.normal() * 0.0625, 1.0)
    return magnitudes * elements.signs()


def _large_then_small(elements: Elements) -> torch.Tensor:
    """Return rows that start large and end small, which overflows a narrow partial product."""
    large = {torch.float16: 300.0, torch.float64: 1e100}.get(elements.dtype, 1e15)
    ends = min(2, elements.row_length // 2)
    values = elements.signs().masked_fill(elements.col < ends, large)
    return values.masked_fill(elements.col >= elements.row_length - ends, 0.3 / large)


def _factor_at_both_ends(elements: Elements, factor: float) -> torch.Tensor:
    """Return signs, with `factor` at both ends of each row."""
    ends = (elements.col == 0) | (elements.col == elements.row_length - 1)
    return elements.signs().masked_fill(ends, factor)


def _log_probabilities(elements: Elements) -> torch.Tensor:
    """Return rows whose logsumexp is near 0, so that rounding a partial result costs many ulps."""
    return elements.normal() * 0.5 - (round(math.log(elements.row_length) * 64) / 64 + 0.125)


def _odd_integers(elements: Elements) -> torch.Tensor:
    """Return odd integers from all of the dtype's range, whose product never wraps to 0.

    Bools are all True, but for one element of each odd row.
    """
    if elements.dtype == torch.bool:
        return ~(elements.one_per_row() & ~elements.every_other_row)
    return (elements.bits() << 31 ^ elements.bits(1) | 1) * elements.signs().long()


def _halves(elements: Elements) -> torch.Tensor:
    """Return multiples of 0.5, with a row maximum of 127 so that an int8 quantiser's scale is 1."""
    return (elements.bits() % 41 - 20).masked_fill(elements.one_per_row(), 254) * 0.5


def _dtype_ends(elements: Elements) -> torch.Tensor:
    """Return the dtype's largest and smallest values, those 1 further in, and -1, 0 and 1."""
    is_float = elements.dtype.is_floating_point
    info = torch.finfo(elements.dtype) if is_float else torch.iinfo(elements.dtype)
    values = [info.max, info.min, info.max - 1, info.min + 1, -1, 0, 1]
    ends = torch.tensor(values, dtype=elements.compute_dtype if is_float else torch.int64)
    return ends.to(elements.index.device)[elements.bits() % len(ends)]


def whole_tiles_length(elements: Elements) -> int:
    """Return the length of a row's first whole tiles: the largest power of two below its length."""
    return 2 ** (elements.row_length - 1).bit_length() // 2


def _huge_number(elements: Elements) -> float:
    """Return a number so large that adding 1 to it changes nothing in this dtype."""
    return {torch.float16: 3e4, torch.float64: 1e17}.get(elements.dtype, 1e8)


# The names are parts of case ids, and so cannot be changed.
DISTRIBUTIONS: dict[str, Callable[[Elements], torch.Tensor]] = {
    "normal": lambda e: e.normal() * 2,
    "positive": lambda e: e.normal() * 0.25 + 1,
    "zeros": lambda e: torch.zeros_like(e.index),
    "wide": lambda e: e.normal() * 128,
    "offset": lambda e: e.normal() * 2 + 1e4,
    "negative": lambda e: e.normal() * 2 - 1e3,
    "far": lambda e: torch.full_like(e.index, _huge_number(e), dtype=e.compute_dtype),
    "ramp": lambda e: e.col.to(e.compute_dtype) * 2.0 ** (6 - e.row_length.bit_length()),
    "peak": lambda e: e.normal().masked_fill(e.one_per_row(), 24.0),
    "spike": lambda e: e.normal().masked_fill(
        e.one_per_row(), min(8.0 * math.isqrt(e.row_length), 3e4)
    ),
    "balanced": lambda e: (e.col % 2 * 2 - 1) * (e.col < e.row_length // 2 * 2),  # rows sum to 0
    # exp(-16.7) is lost when it is added to 1 in float32, but many such terms together are not.
    "dust": lambda e: torch.where(e.one_per_row(), 0.0, -16.7),
    "full_range": lambda e: e.normal() * (torch.finfo(e.dtype).max * 0.125),
    "log_shares": _log_probabilities,
    "masked": _masked,
    "masked_equal": lambda e: torch.where(_masked(e).isinf(), -_INF, 1e4),
    "masked_lowest": lambda e: _masked(e, torch.finfo(e.dtype).min).masked_fill(
        e.row % 3 == 1, torch.finfo(e.dtype).min
    ),
    "masked_but_one": lambda e: (e.normal() - 200).masked_fill(~e.one_per_row(), -_INF),
    "masked_rows": lambda e: _masked(e).masked_fill(e.every_other_row, -_INF),
    "inf": lambda e: _with_special(e, _INF, e.normal()),
    "nan": lambda e: _with_special(e, _NAN, e.normal()),
    "nan_masked": lambda e: _with_special(e, _NAN, torch.full_like(e.normal(), -_INF)),
    "nan_inf": lambda e: _with_special(e, _NAN, e.normal().masked_fill(e.random_per_row(2), _INF)),
    "powers_of_two": _powers_of_two,
    "near_one": _near_one,
    "drifting": lambda e: 1 + e.normal() * 1e-5,  # products of these round down more than up
    "swing": _large_then_small,
    "overflow": lambda e: _factor_at_both_ends(e, math.sqrt(torch.finfo(e.dtype).max) * 1.25),
    "underflow": lambda e: _factor_at_both_ends(e, math.sqrt(torch.finfo(e.dtype).tiny) * 0.625),
    "zero_factor": lambda e: _with_special(e, 0.0, _near_one(e)),
    "zero_factors": lambda e: _with_special(
        e, 0.0, _near_one(e).masked_fill(e.random_per_row(1), 0.0)
    ),
    "inf_factor": lambda e: _with_special(e, _INF, e.signs().masked_fill(e.random_per_row(1), 0.0)),
    "nan_factor": lambda e: _with_special(e, _NAN, e.signs().masked_fill(e.random_per_row(1), 0.0)),
    "odd": _odd_integers,
    "small": lambda e: e.bits() % 4 * 2 + (1.5 if e.dtype.is_floating_point else 1),
    "signed": lambda e: (e.bits() % 4 * 2 + 1.5) * e.signs(),
    "truthy": lambda e: torch.where(e.bits() % 2 == 0, 0.5, 256.0),  # 0 as int8, but True
    "past_half": lambda e: e.bits() % 8 + 2048,  # integers that half precision rounds
    "integers": lambda e: e.bits() % (2 if e.dtype == torch.bool else 100),
    "ties": lambda e: (e.bits() % 5 - 2) * 0.75,
    "zero_rows": lambda e: e.normal().masked_fill(e.every_other_row, 0.0),
    "tiny": lambda e: e.normal() * torch.where(e.every_other_row, 2.0**-20, 2.0**-10),
    "halves": _halves,
    "thousands": lambda e: e.normal() * 2048,
    "whole": lambda e: (e.bits() % 3 - 1).masked_fill(e.one_per_row(), 2),  # sums are exact
    "constant": lambda e: torch.full_like(e.index, 0.7, dtype=e.compute_dtype),
    "masked_start": lambda e: e.normal().masked_fill(e.col < whole_tiles_length(e), -_INF),
    "unit": lambda e: e.normal() * 0.16 + 0.5,
    "above_one": lambda e: e.normal() * 0.5 + 4,
    # These places do not depend on the seed, so two tensors have -inf at the same ones.
    "masked_together": lambda e: e.normal().masked_fill((e.row + e.col) % 3 == 1, -_INF),
    "weakest_gate": lambda e: 1 - (e.bits() % 4) * 2.0**-10,
    "strongest_gate": lambda e: (e.bits() % 4 + 1) * 2.0**-12,
    "log_decay": lambda e: -(e.normal() * 0.25 + 0.8),
    "weakest_decay": lambda e: (e.bits() % 4) * -(2.0**-12),
    "strongest_decay": lambda e: e.normal() - 12,
    "dtype_range": lambda e: e.bits() << 33 ^ e.bits(1) << 2 ^ e.bits(2) >> 8,
    "dtype_ends": _dtype_ends,
    "small_signed": lambda e: e.bits() % 19 - 9,
    "all_negative": lambda e: -1 - e.bits() % 100,
}
INTEGER_DISTRIBUTIONS = (
    *("integers", "odd", "small", "powers_of_two", "past_half"),
    *("dtype_range", "dtype_ends", "small_signed", "all_negative"),
)
# The extreme values of a recurrence's gates, and of their logarithms.
GATE_EDGES = ("weakest_gate", "strongest_gate")
LOG_DECAY_EDGES = ("weakest_decay", "strongest_decay")


def make_values(
    distribution: str,
    shape: Sequence[int],
    dims: Sequence[int],
    dtype: torch.dtype,
    seed: int,
    device: torch.device,
) -> torch.Tensor:
    """Return a dense tensor of `shape` from the named distribution. Its rows run over `dims`."""
    order = [d for d in range(len(shape)) if d not in dims] + list(dims)
    length = math.prod(shape[d] for d in dims)
    flat = torch.empty(math.prod(shape), dtype=dtype, device=device)
    for first in range(0, flat.numel(), _CHUNK):
        index = torch.arange(first, min(first + _CHUNK, flat.numel()), device=device)
        flat[first : first + _CHUNK] = DISTRIBUTIONS[distribution](
            Elements(index, length, seed, dtype)
        )
    return flat.view([shape[d] for d in order]).permute([order.index(d) for d in range(len(shape))])

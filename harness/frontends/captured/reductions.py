"""Judging a reduction to one number from the float64 sums that the tracer's `reductions.py` gives.

The bound allows what it does for any other sum: float32 roundings that add up like a random walk,
and one more rounding of each term to the input's dtype.

A `Sum` describes a result that is `(total / divisor) ** power`, where `total` adds up `length`
terms. It also has the sum of the terms' absolute values (`magnitudes`), the sum of their `squares`,
and the error of adding them one by one in float32 (`serial_error`). A result that involves no
rounding, such as a maximum, has a `length` of 0.
"""

import math
from collections.abc import Iterable

import torch

from ...judging.oracles.bound import Expected, ulp
from ...judging.oracles.error_statistics import RMS_MULTIPLE
from ...judging.oracles.oracle import Piece
from ...judging.oracles.values import ValueOracle
from ...judging.prepared_case import PreparedCase
from ..tracer.harness_capture.reductions import EXACT_INTEGERS, Sum

_SERIAL_MARGIN = 2  # another order of the terms may give this many times the measured error


def _error_of_total(terms: Sum, input_dtype: torch.dtype) -> float:
    """Return the largest error that a correct kernel may make in adding up the terms."""
    accumulator = torch.finfo(torch.promote_types(input_dtype, torch.float32))
    # If a partial sum may overflow, any result is right, unless the exact one is itself not finite.
    if not terms.magnitudes < accumulator.max:
        return math.inf if math.isfinite(terms.total) else 0.0
    rms = accumulator.eps / 2 * (terms.magnitudes + math.sqrt(terms.length) * abs(terms.total))
    if input_dtype.is_floating_point:
        rms += torch.finfo(input_dtype).eps / 2 * math.sqrt(terms.squares)
    serial = terms.serial_error * accumulator.eps / torch.finfo(torch.float32).eps
    return RMS_MULTIPLE * rms + _SERIAL_MARGIN * serial + terms.length * accumulator.tiny


def _expected(terms: Sum, input_dtype: torch.dtype, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Return the exact value of a result of this `dtype`, and the error that is allowed in it.

    An integer result must be exact, unless the sum is too large to be known exactly or may
    overflow. Any value is then accepted.
    """
    total = torch.tensor(terms.total, dtype=torch.float64)
    if not dtype.is_floating_point:
        may_overflow = dtype != torch.bool and terms.magnitudes > torch.iinfo(dtype).max
        is_exact = terms.magnitudes < EXACT_INTEGERS and not may_overflow
        return total.long(), torch.tensor(0.0 if is_exact else math.inf, dtype=torch.float64)
    if not terms.length:
        return total / terms.divisor, torch.zeros_like(total)
    error = _error_of_total(terms, input_dtype)
    totals = total + torch.tensor([0, -error, error], dtype=torch.float64)
    if terms.power != 1:  # a root is taken only of terms that are not negative
        totals = totals.clamp(min=0)
    value, *ends = (totals / terms.divisor) ** terms.power
    allowed = (torch.stack(ends) - value).abs().max().nan_to_num(0.0, math.inf)
    return value, allowed + RMS_MULTIPLE * ulp(value, dtype) / 2


def oracle_from_sums(prepared: PreparedCase, sums: Iterable[Sum], scale: float) -> ValueOracle:
    """Return the oracle of a call, given a `Sum` for each result. `scale` multiplies the bound."""
    input_dtype, expected = getattr(torch, prepared.call.tensors[0].dtype), {}
    for (name, result_type), terms in zip(prepared.result_types.items(), sums, strict=False):
        assert result_type.dtype
        value, allowed = _expected(terms, input_dtype, result_type.dtype)
        expected[name] = Expected(
            value.reshape(result_type.shape),
            (allowed * scale).reshape(result_type.shape),
            graded=bool(terms.length),  # whether an error within the bound is reported too
        )
    # There is no run of the reference to compare with, and all results form one kept piece.
    return ValueOracle(lambda: None, True, [Piece(expected)])

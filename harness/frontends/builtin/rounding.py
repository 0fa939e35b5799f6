"""The terms from which the built-in ops' bounds (the error allowed in each element) are made."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...judging.oracles.noise import finite, serial_error

FIXED_ROUNDINGS = 8.0  # the roundings allowed to the steps that do not grow with the row
# A serial sum runs on the CPU. Past this many elements, only a sample of the rows is summed.
_SERIAL_LIMIT = 2**21
_SERIAL_SAMPLE = 2**16


def accumulator(dtype: torch.dtype) -> torch.finfo:
    """Return the limits of the dtype in which a kernel should accumulate this one."""
    return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32)


def in_extended_precision(formula: Callable[..., Any], *inputs: torch.Tensor) -> torch.Tensor:
    """Return `formula` as computed in NumPy's extended precision, rounded once to float64."""
    with np.errstate(all="ignore"):
        result = formula(*(x.cpu().numpy().astype(np.longdouble) for x in inputs))
        return torch.from_numpy(np.array(result, dtype=np.float64)).to(inputs[0].device)


def row_sums(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    return x.sum(tuple(dims), keepdim=True) if dims else x


def sum_error(terms: torch.Tensor, dims: Sequence[int], acc: torch.finfo) -> torch.Tensor:
    """Return how far a correct sum of each row of `terms` may be off, whatever its order.

    That is the error of roundings that add up like a random walk, plus twice the measured error of
    a serial sum, which adds one term at a time. `acc` describes the accumulator's dtype.
    """
    terms = finite(terms)
    length = math.prod(terms.shape[dim] for dim in dims)
    abs_sum = row_sums(terms.abs(), dims)
    error = abs_sum * (acc.eps * math.sqrt(length) / 2)
    if length <= 2 or not terms.numel():
        return error
    rows = terms.movedim(tuple(dims), tuple(range(-len(dims), 0))).reshape(-1, length)
    sampled_rows = (
        rows if rows.numel() <= _SERIAL_LIMIT else rows[: max(1, _SERIAL_SAMPLE // length)]
    )
    serial = torch.from_numpy(serial_error(sampled_rows.cpu().numpy().astype(acc.dtype))).to(
        abs_sum.device
    )
    if len(sampled_rows) == len(rows):
        return error + 2 * serial.view(error.shape)
    # Only some rows were summed, so the worst relative error among them stands for every row.
    return error + 2 * finite(serial / sampled_rows.abs().sum(1)).max() * abs_sum


def gradient_error(
    x: torch.Tensor, dims: Sequence[int], roundings: float | torch.Tensor
) -> torch.Tensor:
    """Return the relative error of a gradient over rows of `x` that is rounded so many times."""
    length, magnitudes = math.prod(x.shape[dim] for dim in dims), finite(x.double()).abs()
    accumulation_error = (FIXED_ROUNDINGS + math.sqrt(length)) * accumulator(x.dtype).eps
    error = accumulation_error + roundings * torch.finfo(x.dtype).eps
    # `exp` turns the rounding of a row's largest exponent into a relative error. A half-precision
    # input gets no such term, since it is computed in float32.
    row_max = (
        magnitudes.amax(tuple(dims), keepdim=True) if dims and x.itemsize > 2 else 0 * magnitudes
    )
    return error * (1 + row_max)

"""The parts from which the ops' references and bounds are made. docs/accuracy.md explains them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...judging.oracles.noise import finite, serial_error

C = 8.0  # the roundings allowed to the steps that do not grow with the row
# A serial sum runs on the host. Past the limit, a sample of the rows speaks for the others.
_SERIAL_LIMIT, _SERIAL_SAMPLE = 2**21, 2**16


def accumulator(dtype: torch.dtype) -> torch.finfo:
    return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32)


def extended(formula: Callable[..., Any], *inputs: torch.Tensor) -> torch.Tensor:
    """`formula` in NumPy's extended precision, rounded once to float64."""
    with np.errstate(all="ignore"):
        result = formula(*(x.cpu().numpy().astype(np.longdouble) for x in inputs))
        return torch.from_numpy(np.array(result, dtype=np.float64)).to(inputs[0].device)


def total(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    return x.sum(tuple(dims), keepdim=True) if dims else x


def sum_error(terms: torch.Tensor, dims: Sequence[int], acc: torch.finfo) -> torch.Tensor:
    """How far a right sum of each row of `terms` may be off, whatever its order."""
    terms = finite(terms)
    length = math.prod(terms.shape[dim] for dim in dims)
    mass = total(terms.abs(), dims)
    error = mass * (acc.eps * math.sqrt(length) / 2)
    if length <= 2 or not terms.numel():
        return error
    rows = terms.movedim(tuple(dims), tuple(range(-len(dims), 0))).reshape(-1, length)
    tried = rows if rows.numel() <= _SERIAL_LIMIT else rows[: max(1, _SERIAL_SAMPLE // length)]
    serial = torch.from_numpy(serial_error(tried.cpu().numpy().astype(acc.dtype))).to(mass.device)
    if len(tried) == len(rows):
        return error + 2 * serial.view(error.shape)
    return error + 2 * finite(serial / tried.abs().sum(1)).max() * mass


def gradient_error(
    x: torch.Tensor, dims: Sequence[int], roundings: float | torch.Tensor
) -> torch.Tensor:
    """The relative error of a gradient over rows of `x`, with so many roundings to its dtype."""
    length, size = math.prod(x.shape[dim] for dim in dims), finite(x.double()).abs()
    error = (C + math.sqrt(length)) * accumulator(x.dtype).eps + roundings * torch.finfo(
        x.dtype
    ).eps
    # `exp` turns the rounding of a row's largest exponent into a relative error.
    spread = size.amax(tuple(dims), keepdim=True) if dims and x.itemsize > 2 else 0 * size
    return error * (1 + spread)

"""The errors of aten ops whose usual formula rounds several times, so that errors may add up.

A `Step` is one aten call of the reference, and `dtype` is the one in which a kernel is taken to
compute. A unit roundoff is half of a dtype's `eps`. `finite` replaces NaN and infinities by 0.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .noise import finite
from .sums import relative_serial_error, sample_rows
from .trace import Step


def formula_error(
    step: Step, args: Sequence[Any], result: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor | None:
    """Return the RMS error of a step for which a formula is known here, and None for any other.

    Those are `arange` and its like, `logaddexp`, `igamma`, and the polynomials of `torch.special`.
    The error is infinite where a polynomial's recurrence may overflow. An empty result gives None.
    """
    if not result.numel():
        return None
    info = torch.finfo(dtype)
    if step.name in ("linspace", "arange", "range"):  # a start plus a multiple of the step
        return finite(result).abs().max() * info.eps / 2
    if step.name == "logspace":  # a power of such a number
        return finite(result * finite(result.abs().log()).abs().max()).abs() * info.eps / 2
    if step.name in ("logaddexp", "logaddexp2"):  # the larger, plus the log of a sum from 1 to 2
        return (finite(args[0].maximum(args[1])).abs() + 1) * info.eps / 2
    if "_polynomial_" not in step.name and step.name not in ("igamma", "igammac"):
        return None
    a, b = (torch.as_tensor(x, dtype=torch.float64, device=result.device) for x in args[:2])
    if "igamma" in step.name:  # exp(a log b - b - lgamma a) times a series, or 1 minus that
        exponent = finite(a * b.log()).abs() + finite(b).abs() + finite(a.lgamma()).abs()
        return finite(result * exponent + result.clamp(max=1e-2) * 1e2) * info.eps / 2
    # The polynomial of degree `b` at the point `a` comes from a recurrence, which rounds terms made
    # of the two degrees before it.
    previous, second_previous = (step.op.overloadpacket(a, b - back).abs() for back in (1, 2))
    size = result.abs() + previous * (1 + a.abs()) + second_previous
    degree = finite(b).abs() + 1
    overflows = ~(size * degree < info.max) & a.isfinite() & b.isfinite()
    return finite(size * degree * info.eps / 2).masked_fill(overflows, torch.inf)


def softmax_error(
    logits: torch.Tensor, result: torch.Tensor, dim: int, dtype: torch.dtype
) -> torch.Tensor:
    """Return the relative RMS error in each row of a softmax that is computed in `dtype`."""
    # A backward pass recomputes the result from the logsumexp, which is rounded at its own size.
    roundings = 4 + math.sqrt(result.shape[dim]) + 2 * finite(logits.amax(dim, True)).abs()
    # The denominator may be added up one term at a time.
    serial = relative_serial_error(sample_rows(result, [dim % result.dim()]), dtype) / 3
    return roundings * (torch.finfo(dtype).eps / 2) + serial


def coordinate_error(args: Any, results: Sequence[Any], dtype: torch.dtype) -> float:
    """Return the error that an interpolation gets from rounding the coordinates of its weights."""
    tensors = [x for x in tree_leaves((args, results)) if torch.is_tensor(x) and x.numel()]
    largest_value = max((float(finite(x).abs().max()) for x in tensors), default=0)
    largest_coordinate = max((size for x in tensors for size in x.shape[2:]), default=1)
    return largest_value * largest_coordinate * (torch.finfo(dtype).eps / 2)


def generic_error(result: torch.Tensor, input_elements: int, roundoff: float) -> torch.Tensor:
    """Return the RMS error of an op that has no formula of its own here.

    Each element of the result is treated as a sum of an equal share of the `input_elements`.
    """
    size = finite(result.abs())
    terms = input_elements / max(result.numel(), 1)
    return (size + size.mean()) * roundoff * (8 + math.sqrt(terms))

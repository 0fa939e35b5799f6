"""How far a correct sum may be off, in a reduction, a matrix product, a pooling or a scatter.

A `Step` is one aten call of the reference, and `args` are its arguments in float64. The
`accumulator` is the dtype in which a kernel adds, and `precision` lists the lower precisions that
the user has allowed, such as tf32.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ...model.faults import HALF_ACCUMULATOR, TF32
from .noise import finite, serial_error
from .steps import ATOMIC_SUMS, PRODUCTS, ROW_SUMS, TraceAnalysis
from .trace import Step

_SHORT_SUM = 32  # up to this many terms, the error of adding one by one needs no extra allowance
_TENSOR_CORE_TERMS = 32  # a tensor core truncates, and loses about an ulp in this many terms
_MAX_SERIAL_ELEMENTS = 2**18  # in the rows that are added up serially to measure the error


def _run_on(
    change: Callable[[torch.Tensor], torch.Tensor], step: Step, args: Any, kwargs: Any
) -> list[Any]:
    """Return the step's results after `change` is applied to its floating-point operands."""
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: change(x) if x.is_floating_point() else x, (args, kwargs)
    )
    return tree_leaves(step.op(*args, **kwargs))


def absolute_sums(step: Step, args: Any, kwargs: Any) -> list[Any]:
    """Return, for each result of the step, the sums of its terms' magnitudes."""
    return _run_on(lambda x: finite(x).abs_(), step, args, kwargs)


def sum_errors(
    step: Step,
    args: Any,
    kwargs: Any,
    results: Sequence[Any],
    magnitudes: Sequence[Any],
    analysis: TraceAnalysis,
    precision: Sequence[str],
    accumulator: torch.dtype,
) -> list[torch.Tensor | None]:
    """Return the RMS error of each floating-point result, and None for any other.

    The error has a part in proportion to the `magnitudes`, which are the `absolute_sums`, and a
    part in proportion to the result itself. Both grow for a long sum that may be added up serially,
    for a product on tensor cores or in tf32, and for a half-precision accumulator.
    """
    errors: list[torch.Tensor | None] = []
    roundoff = torch.finfo(accumulator).eps / 2
    term_counts = _term_counts(step, args, kwargs)
    for result, magnitude, terms in zip(results, magnitudes, term_counts, strict=False):
        if not (isinstance(result, torch.Tensor) and result.is_floating_point() and result.numel()):
            errors.append(None)
            continue
        root = math.sqrt(terms)
        of_magnitude, of_result = roundoff, roundoff * root
        if terms > _SHORT_SUM and (rows := _sample_terms(step, args)) is not None:
            of_magnitude += relative_serial_error(rows, accumulator) / 3
        elif terms > _SHORT_SUM and "embedding_bag" in step.name:
            of_magnitude += roundoff * terms / 16  # a bag may add one row again and again, serially
        # `half_dtype` is set if an input is in half precision, and `is_double` if all are float64.
        if step.name in PRODUCTS and (analysis.half_dtype or TF32 in precision):
            of_magnitude += roundoff * root / _TENSOR_CORE_TERMS
            of_result += roundoff * terms / _TENSOR_CORE_TERMS
        if step.name in PRODUCTS and TF32 in precision and not analysis.is_double:
            of_magnitude += 2.0**-11 / root  # each operand is truncated to 10 bits,
            of_result += 2.0**-11  # which also biases the result
        if (
            HALF_ACCUMULATOR in precision or adds_in_half(step, analysis)
        ) and not analysis.is_double:
            half = torch.finfo(analysis.half_dtype or torch.float16).eps / 2
            of_magnitude += half / 3
            of_result += half * root / 3 + min(half * terms / 24, 1 / 6)
        error = finite(magnitude).abs_().mul_(of_magnitude)
        errors.append(error.add_(finite(result).abs_(), alpha=of_result))
    return errors


def adds_in_half(step: Step, analysis: TraceAnalysis) -> bool:
    """Return whether aten itself adds this step's terms in half precision, and in any order."""
    dtype = analysis.trace.first_output(step).dtype
    return step.name in ATOMIC_SUMS and dtype.is_floating_point and dtype.itemsize == 2


def _term_counts(step: Step, args: Any, kwargs: Any) -> list[float]:
    """Return, for each result, the largest number of terms that one of its elements adds up."""
    if step.name in ("mm", "bmm"):
        return [max(args[0].shape[-1], 1)]
    if step.name in ROW_SUMS:
        return [max(math.prod(args[0].shape[dim] for dim in _reduced_dims(step, args[0])), 1)]
    counts: list[float] = []
    for ones in _run_on(torch.ones_like, step, args, kwargs):
        if isinstance(ones, torch.Tensor) and ones.numel() and not ones.is_complex():
            # A mean of ones is 1 however many there are, so the ratio of the sizes counts too.
            shrinkage = args[0].numel() / ones.numel()
            counts.append(max(float(finite(ones.double()).max()), shrinkage, 1))
        else:
            counts.append(1)
    return counts


def _reduced_dims(step: Step, x: torch.Tensor) -> list[int]:
    dim = step.argument("dim")
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return [d % x.dim() for d in dims] if x.dim() else []


def _spaced_rows(rows: torch.Tensor, limit: int) -> torch.Tensor:
    """Return at most `limit` evenly spaced rows of a matrix, and fewer if they are long."""
    count = max(1, min(len(rows), limit, _MAX_SERIAL_ELEMENTS // max(rows.shape[1], 1)))
    return rows[torch.linspace(0, len(rows) - 1, count, dtype=torch.float64).long()]


def sample_rows(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    """Return a sample of the rows of `x` that run along `dims`, as a matrix."""
    length = math.prod(x.shape[dim] for dim in dims)
    return _spaced_rows(x.movedim(tuple(dims), tuple(range(-len(dims), 0))).reshape(-1, length), 64)


def _sample_terms(step: Step, args: Any) -> torch.Tensor | None:
    """Return a row of terms for each of a few result elements, or None if they are not known."""
    if step.name in ROW_SUMS:
        return sample_rows(args[0], _reduced_dims(step, args[0]))
    if step.name not in ("mm", "bmm"):
        return None
    a, b = (x[0] if x.dim() == 3 else x for x in args[:2])
    return (_spaced_rows(a, 3)[:, None] * _spaced_rows(b.T, 3)).flatten(0, 1)


def relative_serial_error(rows: torch.Tensor, dtype: torch.dtype) -> float:
    """Return the worst error of a row's serial sum in `dtype`, relative to its terms' magnitudes.

    Similar terms round alike, and small ones vanish beside a large one, so this error may grow with
    the row's length and not with its square root.
    """
    rows = finite(rows.double()).cpu()
    with np.errstate(all="ignore"):
        errors = torch.from_numpy(serial_error(rows.to(dtype).numpy()))
    return float(finite(errors / rows.abs().sum(1)).max())

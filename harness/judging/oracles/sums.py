"""How far a right sum may be off: a reduction, a matrix product, a pooling or a scatter."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...inputs.call import map_leaves
from .noise import finite, sampled_rows, serial_share
from .oracle import HALF_ACCUMULATOR, TF32
from .steps import PRODUCTS, ROW_SUMS, Analysis
from .trace import Step, outputs_of

_SHORT = 32  # terms; a sum of no more cannot drift past its other allowances
_TENSOR_CORE_STEP = 32  # a tensor core truncates: about an ulp is lost in so many terms


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], args: Any) -> Any:
    return map_leaves(
        lambda x: change(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else x, args
    )


def masses(step: Step, args: Any, kwargs: Any) -> list[Any]:
    """For each result, the sum of its terms' magnitudes."""
    return outputs_of(step.op(*_mapped(lambda x: finite(x).abs_(), args), **kwargs))


def sum_errors(
    step: Step,
    args: Any,
    kwargs: Any,
    results: Sequence[Any],
    sizes: Sequence[Any],
    analysis: Analysis,
    precision: Sequence[str],
    dtype: torch.dtype,
) -> list[torch.Tensor | None]:
    """The spread of each result, when `dtype` accumulates. `sizes` are the `masses`."""
    errors: list[torch.Tensor | None] = []
    for result, mass, terms in zip(results, sizes, _terms(step, args, kwargs), strict=False):
        if not (isinstance(result, torch.Tensor) and result.is_floating_point() and result.numel()):
            errors.append(None)
            continue
        size, mass, root = finite(result).abs_(), finite(mass).abs_(), math.sqrt(terms)
        unit = torch.finfo(dtype).eps / 2
        of_mass, of_result = unit, unit * root
        if terms > _SHORT and (rows := _sample(step, args)) is not None:
            of_mass += serial_share(rows, dtype) / 3
        elif terms > _SHORT and "embedding_bag" in step.name:
            of_mass += unit * terms / 16  # a bag may add one row again and again, serially
        if step.name in PRODUCTS and (analysis.half or TF32 in precision):
            of_mass += unit * root / _TENSOR_CORE_STEP
            of_result += unit * terms / _TENSOR_CORE_STEP
        if step.name in PRODUCTS and TF32 in precision and not analysis.double:
            of_mass += 2.0**-11 / root  # each operand is cut to 10 bits, and so also leans
            of_result += 2.0**-11
        if HALF_ACCUMULATOR in precision and not analysis.double:
            half = torch.finfo(analysis.half or torch.float16).eps / 2
            of_mass += half / 3
            of_result += half * root / 3 + min(half * terms / 24, 1 / 6)
        errors.append(mass.mul_(of_mass).add_(size, alpha=of_result))
    return errors


def with_coordinate_errors(
    errors: Sequence[torch.Tensor | None], args: Any, results: Sequence[Any], unit: float
) -> list[torch.Tensor | None]:
    """An interpolation's weights come from coordinates, which are rounded at their own size."""
    tensors = [x for x in (*outputs_of(args), *results) if torch.is_tensor(x) and x.numel()]
    largest = max((float(finite(x).abs().max()) for x in tensors), default=0)
    farthest = max((size for x in tensors for size in x.shape[2:]), default=1)
    return [each if each is None else each + largest * farthest * unit for each in errors]


def _terms(step: Step, args: Any, kwargs: Any) -> list[float]:
    """For each result, the most terms that one of its elements adds up."""
    if step.name in ("mm", "bmm"):
        return [max(args[0].shape[-1], 1)]
    if step.name in ROW_SUMS:
        return [max(math.prod(args[0].shape[dim] for dim in reduced_dims(step, args[0])), 1)]
    counts = outputs_of(step.op(*_mapped(torch.ones_like, args), **kwargs))
    return [
        # A mean of ones is 1, however many there are.
        max(float(finite(count.double()).max()), args[0].numel() / count.numel(), 1)
        if isinstance(count, torch.Tensor) and count.numel() and not count.is_complex()
        else 1
        for count in counts
    ]


def reduced_dims(step: Step, x: torch.Tensor) -> list[int]:
    dim = step.argument("dim")
    return [
        d % x.dim() for d in ([dim] if isinstance(dim, int) else dim or range(x.dim())) if x.dim()
    ]


def rows_of(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    """A sample of the rows that run over `dims`."""
    length = math.prod(x.shape[dim] for dim in dims)
    rows = x.movedim(tuple(dims), tuple(range(-len(dims), 0))).reshape(-1, length)
    return rows[sampled_rows(len(rows), length)]


def _sample(step: Step, args: Any) -> torch.Tensor | None:
    """The terms of a few of the result's elements."""
    if step.name in ROW_SUMS:
        return rows_of(args[0], reduced_dims(step, args[0]))
    if step.name not in ("mm", "bmm"):
        return None
    a, b = (x[0] if x.dim() == 3 else x for x in args[:2])
    rows, columns = a[sampled_rows(len(a), len(b), 3)], b.T[sampled_rows(b.shape[1], len(b), 3)]
    return (rows[:, None] * columns).flatten(0, 1)

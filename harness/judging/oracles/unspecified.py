"""Results that PyTorch leaves unspecified, and that therefore are never faults.

The shadows put extreme values into such elements, so the bound there allows any value. To "vary" an
element is to give it such a value. A `Step` is one aten call of the reference.
"""

import math
from typing import Any

import torch

from ...model.faults import Obstacle, not_checked
from . import steps
from .noise import Noise
from .trace import Step


def refuse_ambiguous(step: Step, args: Any, analysis: steps.TraceAnalysis) -> None:
    """End the case as not checked if later steps depend on how this step breaks a tie."""
    # A selection is an op that returns indices, as `topk` does.
    picks_any = step in analysis.selections.values() and not steps.picks_first_of_ties(step)
    if picks_any and analysis.feeds_other_steps(step) and _has_tie(step, args[0]):
        raise tie_error(step)


def tie_error(step: Step) -> Exception:
    """Return the exception that ends a case as not checked because of a tie in this step."""
    return not_checked(
        f"{step.name} may pick any of several equal values, and later steps depend on which",
        Obstacle.NO_SINGLE_ANSWER,
    )


def _has_tie(step: Step, candidates: torch.Tensor) -> bool:
    """Return whether equal values among the `candidates` could change what the step selects."""
    dim = step.argument("dim", -1)
    return bool((candidates.sort(dim).values.diff(dim=dim) == 0).any())


def vary_overwritten(step: Step, args: Any, result: torch.Tensor, noise: Noise) -> None:
    """Vary the elements that a scatter writes more than once, since any of the writes may win."""
    values = args[2 if "put" in step.name else 3]
    if not torch.is_tensor(values) or values.numel() < 2:
        return
    zeros, ones = torch.zeros_like(args[0], dtype=torch.int64), torch.ones_like(values).long()
    if step.name == "put":
        writes = torch.put(zeros, args[1], ones, True)
    elif "put" in step.name:
        writes = torch.ops.aten.index_put.default(zeros, args[1], ones, True)
    elif step.name == "scatter":
        writes = torch.scatter_add(zeros, args[1], args[2], ones)
    else:
        writes = torch.index_add(zeros, args[1], args[2], ones)
    _vary(result, writes > 1, noise)


def vary_tied_modes(step: Step, source: torch.Tensor, result: torch.Tensor, noise: Noise) -> None:
    """Vary the mode of each row in which several values are equally common."""
    if source.dim():
        numbers = source if source.is_floating_point() else source.long()
        rows = numbers.movedim(step.argument("dim", -1), -1).sort().values.contiguous()
        counts = torch.searchsorted(rows, rows, right=True) - torch.searchsorted(rows, rows)
        highest = counts.amax(-1, keepdim=True)
        tied = (counts == highest).sum(-1, keepdim=True) > highest
        _vary(result, tied.view(result.shape), noise)


def vary_interpolated_infinities(source: torch.Tensor, result: torch.Tensor, noise: Noise) -> None:
    """Vary what is interpolated from an infinity, which is NaN only if its weight rounds to 0."""
    if source.isinf().any():
        _vary(result, ~result.isfinite(), noise)


def vary_undefined_casts(source: torch.Tensor, result: torch.Tensor, noise: Noise) -> None:
    """Vary the integers that are cast from NaN or from a float that is out of their range."""
    if result.is_floating_point() or result.is_complex() or result.dtype == torch.bool:
        return
    info = torch.iinfo(result.dtype)
    _vary(result, ~((source > info.min - 1.0) & (source < info.max + 1.0)), noise)


def fill_unwritten(memory: torch.Tensor, exact: bool) -> None:
    """Fill new memory with an extreme value, or with zeros in the `exact` (noiseless) replay."""
    if exact:
        memory.zero_()
    elif memory.is_floating_point() or memory.is_complex():
        memory.fill_(math.nan)
    elif memory.dtype == torch.bool:
        memory.view(torch.uint8).fill_(255)
    else:
        memory.fill_(torch.iinfo(memory.dtype).min or torch.iinfo(memory.dtype).max)


def _vary(result: torch.Tensor, where: torch.Tensor, noise: Noise) -> None:
    """Set the elements `where` to the lowest or the highest value of the dtype, at random."""
    if not where.any():
        return
    if result.is_floating_point() or result.is_complex():
        ends: list[float] = [-math.inf, math.inf]
    elif result.dtype == torch.bool:
        ends = [False, True]
    else:
        ends = [torch.iinfo(result.dtype).min, torch.iinfo(result.dtype).max]
    extremes = torch.tensor(ends, dtype=result.dtype, device=result.device)
    result.copy_(extremes[noise.coins(result)].where(where, result))

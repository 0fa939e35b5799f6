"""Results that PyTorch leaves open, and that so are never faults."""

import math
from typing import Any

import torch

from ...model.faults import Obstacle, not_checked
from . import steps
from .noise import Noise
from .trace import Step


def refuse(step: Step, args: Any, analysis: steps.Analysis) -> None:
    """End the case if this step has several right answers, and what follows depends on which."""
    picks_any = step in analysis.selections.values() and not steps.picks_first(step)
    if picks_any and analysis.feeds_other_steps(step) and _has_tie(step, args[0]):
        raise not_checked(
            f"{step.name} may pick any of equal values, and more depends on it",
            Obstacle.NO_SINGLE_ANSWER,
        )


def _write_counts(step: Step, args: Any) -> torch.Tensor | None:
    """For each element of the result, if different values may be written to it."""
    place = 2 if "put" in step.name else 3
    if not torch.is_tensor(values := args[place]) or values.numel() < 2:
        return None
    blank, ones = (torch.zeros_like(args[0], dtype=torch.int64), torch.ones_like(values).long())
    if "put" in step.name:
        adding = torch.put if step.name == "put" else torch.ops.aten.index_put.default
        return adding(blank, args[1], ones, True)
    return (torch.scatter_add if step.name == "scatter" else torch.index_add)(
        blank, *args[1:3], ones
    )


def vary_overwritten(step: Step, args: Any, result: torch.Tensor, noise: Noise) -> None:
    """Of two writes to one place, either may win: each run puts something else there."""
    if (counts := _write_counts(step, args)) is not None:
        _vary(result, counts > 1, noise)


def vary_tied_modes(step: Step, source: torch.Tensor, result: torch.Tensor, noise: Noise) -> None:
    """Of values that are equally common, any is the mode."""
    if source.dim():
        numbers = source if source.is_floating_point() else source.long()
        rows = numbers.movedim(step.argument("dim", -1), -1).sort().values.contiguous()
        counts = torch.searchsorted(rows, rows, right=True) - torch.searchsorted(rows, rows)
        most = counts.amax(-1, keepdim=True)
        _vary(result, ((counts == most).sum(-1, keepdim=True) > most).view(result.shape), noise)


def vary_interpolated_infinities(source: torch.Tensor, result: torch.Tensor, noise: Noise) -> None:
    """A weight that rounds to 0 makes NaN of an infinity, and one that does not keeps it."""
    if source.isinf().any():
        _vary(result, ~result.isfinite(), noise)


def fill_unwritten(memory: torch.Tensor, exact: bool) -> None:
    """New memory may hold anything: what the reference leaves of it differs between the runs."""
    if exact:
        memory.zero_()
    elif memory.is_floating_point() or memory.is_complex():
        memory.fill_(math.nan)
    elif memory.dtype == torch.bool:
        memory.view(torch.uint8).fill_(255)
    else:
        memory.fill_(torch.iinfo(memory.dtype).min or torch.iinfo(memory.dtype).max)


def _vary(result: torch.Tensor, where: torch.Tensor, noise: Noise) -> None:
    if not where.any():
        return
    if result.is_floating_point() or result.is_complex():
        ends: Any = [-math.inf, math.inf]
    elif result.dtype == torch.bool:
        ends = [False, True]
    else:
        ends = [torch.iinfo(result.dtype).min, torch.iinfo(result.dtype).max]
    ends = torch.tensor(ends, dtype=result.dtype, device=result.device)
    result.copy_(ends[noise.coins(result)].where(where, result))


def _has_tie(step: Step, table: torch.Tensor) -> bool:
    dim = step.argument("dim", -1)
    ordered = table.sort(dim, descending=step.argument("largest", False)).values
    if step.name == "topk":
        ordered = ordered.narrow(dim, 0, min(step.argument("k") + 1, table.shape[dim]))
    return bool((ordered.diff(dim=dim) == 0).any())


def vary_undefined_casts(source: torch.Tensor, result: torch.Tensor, noise: Noise) -> None:
    """NaN, or a float out of range, becomes any integer: each run gives them others."""
    if result.is_floating_point() or result.is_complex() or result.dtype == torch.bool:
        return
    info = torch.iinfo(result.dtype)
    _vary(result, ~((source > info.min - 1.0) & (source < info.max + 1.0)), noise)

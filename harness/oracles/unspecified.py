"""Results that PyTorch leaves open, and that so are never faults."""

from typing import Any

import torch

from ..model.faults import not_checked
from . import steps
from .trace import Step


def refuse(step: Step, args: Any, analysis: steps.Analysis) -> None:
    """End the case if this step has several right answers, and what follows depends on which."""
    overwrites = step.name in steps.OVERWRITES and analysis.families[step] == steps.MOVE
    if overwrites and _overwrites_twice(step, args):
        raise not_checked(f"{step.name} writes one place twice, and either write may win")
    picks_any = step in analysis.selections.values() and not steps.picks_first(step)
    if picks_any and analysis.feeds_other_steps(step) and _has_tie(step, args[0]):
        raise not_checked(f"{step.name} may pick any of equal values, and more depends on it")


def _overwrites_twice(step: Step, args: Any) -> bool:
    """Writing the values' ranks shows it: some of them are then missing from the result."""
    place = 2 if "index_put" in step.name else 3
    if not torch.is_tensor(values := args[place]) or values.numel() < 2:
        return False
    ranks = torch.arange(1, values.numel() + 1, device=values.device).view(values.shape)
    blank = torch.zeros_like(args[0], dtype=torch.int64)
    written = step.op(blank, *args[1:place], ranks, *args[place + 1 :], **step.kwargs)
    wanted = args[2].numel() if step.name == "scatter" else values.numel()
    return len(written[written > 0].unique()) < wanted


def _has_tie(step: Step, table: torch.Tensor) -> bool:
    dim = step.argument("dim", -1)
    ordered = table.sort(dim, descending=step.argument("largest", False)).values
    if step.name == "topk":
        ordered = ordered.narrow(dim, 0, min(step.argument("k") + 1, table.shape[dim]))
    return bool((ordered.diff(dim=dim) == 0).any())


def vary_undefined_casts(source: torch.Tensor, result: torch.Tensor) -> None:
    """NaN, or a float out of range, becomes any integer: each run gives them others."""
    if result.is_floating_point() or result.is_complex() or result.dtype == torch.bool:
        return
    info = torch.iinfo(result.dtype)
    undefined = ~((source > info.min - 1.0) & (source < info.max + 1.0))
    if undefined.any():
        ends = torch.tensor([info.min, info.max], dtype=result.dtype, device=result.device)
        either = ends[torch.randint(2, result.shape, device=result.device)]
        result.copy_(either.where(undefined, result))

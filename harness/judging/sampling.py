"""Judging an in-place random op: `draws`' statistics, with the memory and contract round them."""

from collections.abc import Iterator
from typing import Any

import torch

from ..cases.layouts import place
from ..model.case import EXTREMES, HUGE, Case
from ..model.faults import Fault, Outcome, outcome_of
from ..oracles.draws import judge_range, judge_sampler
from .calls import Subject, call
from .guards import NAN, Guarded, holds


def rate_of(case: Case) -> float:
    return float(case.arg("lambd", 1.0))


def judge_sampling(subject: Subject, case: Case) -> Outcome:
    adapter = subject.adapter
    own = torch.Generator(adapter.device) if case.arg("generator") else None
    where, dtype = place(case.shape, case.layout(0)), getattr(torch, case.dtype)
    faults: list[Fault] = []
    dispatches: set[str] = set()

    def draw() -> torch.Tensor:
        x = Guarded(where, dtype, adapter.device, NAN.around)
        version = x.tensor._version
        called = call(subject, case, [x], NAN, **({"generator": own} if own else {}))
        dispatches.update(called.dispatches)
        faults.extend(called.faults)
        faults.extend(_in_place_faults(called.result, x.tensor, version))
        missed = holds(x.view(), NAN.around).reshape(-1) | holds(x.view(), NAN.fresh).reshape(-1)
        if missed.any():
            parts = missed.split(2**28)
            count = sum(int(part.sum()) for part in parts)
            first = next(i * 2**28 + int(p.byte().argmax()) for i, p in enumerate(parts) if p.any())
            came = f"{count} of {case.numel} elements were never written"
            faults.append(Fault("unwritten", came, "a draw in each", f"from element {first} on"))
        return x.view()

    if case.scenario == EXTREMES:
        complaints = list(judge_range(draw(), rate_of(case)))
    else:
        default, replays = adapter.default_generator(), case.numel < HUGE
        complaints = judge_sampler(draw, rate_of(case), default, own, case.seed + 1234, replays)
    if not any(fault.kind == "unwritten" for fault in faults):
        faults += [Fault(*complaint) for complaint in complaints]
    return outcome_of(faults, dispatches=tuple(sorted(dispatches)))


def _in_place_faults(result: Any, x: torch.Tensor, version: int) -> Iterator[Fault]:
    if result is not x:
        yield Fault("in_place", "another object than the argument", "the argument itself")
    elif x.numel() and x._version == version:
        came = "the tensor's version counter did not move, so autograd cannot see the write"
        yield Fault("in_place", came, "torch.autograd.graph.increment_version(x)")

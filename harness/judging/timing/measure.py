"""Timing one case: every implementation beside aten and a copy, judged before and after."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...devices.vendors.adapters import Gpu
from ...model.case import Case, shares_memory
from ...model.faults import (
    CaseEndedError,
    Fault,
    Flag,
    Kind,
    Obstacle,
    Outcome,
    Status,
    outcome_of,
    skipped,
)
from ...model.record import DISCREDITING
from ..checks.calls import Subject, attempt
from ..checks.judge import judge, too_large
from ..checks.side_streams import UNJOINED_STREAM
from ..checks.values import check
from ..oracles.oracle import Distribution
from ..problem import Problem, problem_of
from .bandwidth import bandwidth_of
from .clocks import INTERPRETER, clock_for
from .intervals import median_interval
from .roofline import arithmetic_figures
from .rounds import Meet, Series, sample_together

_CACHE_MULTIPLE = 4
_MOST_SETS = 256
_KEPT_BYTES = 160  # an element: two references with their bounds, and room to spare
_SHARERS = 8  # processes, one for each implementation, that are to find room on the card


@dataclass(frozen=True)
class Timing:
    outcome: Outcome
    figures: dict[str, Any] = field(default_factory=dict)  # fields of a latency record


def input_sets(problem: Problem) -> tuple[list[list[torch.Tensor]], bool]:
    """Copies of the inputs to rotate over, and whether they are enough to keep the cache cold."""
    adapter, first = problem.adapter, problem.tensors(problem.adapter.device)
    wanted = _CACHE_MULTIPLE * adapter.cache_bytes() if isinstance(adapter, Gpu) else 0
    needed = math.ceil(
        wanted / max([tensor.nbytes for tensor in first] or [problem.bytes_moved or 1])
    )
    count = max(2, min(needed, _MOST_SETS)) if adapter.on_gpu else 1
    sets = [first, *(problem.tensors(adapter.device) for _ in range(count - 1))]
    return sets, needed <= count and not _shares_memory(problem)


def _shares_memory(problem: Problem) -> bool:
    return any(shares_memory(arg.layout) for arg in problem.call.tensors)


def series_of(problem: Problem, function: Any, sets: Sequence[Any]) -> Series:
    calls = [problem.bind(function, tensors) for tensors in sets]
    return Series(lambda index: calls[index](), len(sets))


def warm(subject: Subject, case: Case) -> None:
    """Call once, so that the compile cache holds the kernels when their turn comes."""
    if not too_large(subject, case) and not (problem := subject.problem(case)).contract.raises:
        call = problem.bind(subject.function, problem.tensors(subject.adapter.device))
        del problem
        with contextlib.suppress(CaseEndedError), attempt(subject):  # reported when it is timed
            call()
        del call
    subject.adapter.release_memory()


def time_case(subjects: Mapping[str, Subject], case: Case, meet: Meet = bool) -> dict[str, Timing]:
    first = next(iter(subjects.values()))
    spec, adapter = first.spec, first.adapter
    kept_bytes = spec.inputs.elements(case) * _KEPT_BYTES
    keep = kept_bytes < adapter.free_bytes()
    # The problem gets no name here, so that its tensors can be released below.
    timings = _judge_and_time(subjects, problem_of(spec, case, adapter, keep), meet)
    crashed = any(timing.outcome.fault(Kind.CRASH) for timing in timings.values())
    if not crashed and kept_bytes * _SHARERS > adapter.free_bytes():
        adapter.release_memory()
    return timings


def _judge_and_time(
    subjects: Mapping[str, Subject], problem: Problem, meet: Meet
) -> dict[str, Timing]:
    subjects = {name: dataclasses.replace(s, shared=problem) for name, s in subjects.items()}
    timings = {name: Timing(judge(subject, problem.case)) for name, subject in subjects.items()}
    right = {
        name: subject
        for name, subject in subjects.items()
        if timings[name].outcome.status == Status.PASS
        and Flag.BOTH_RAISE not in timings[name].outcome.flags
    }
    if not right or not all(arg.numel for arg in problem.call.tensors):
        return timings
    try:
        return {**timings, **_time_together(right, problem, timings, meet)}
    except CaseEndedError as ended:
        if len(right) > 1:
            raise  # the worker's caller times them one by one, to find whose it is
        return {**timings, **dict.fromkeys(right, Timing(ended.outcome))}


def _time_together(
    subjects: Mapping[str, Subject], problem: Problem, before: Mapping[str, Timing], meet: Meet
) -> dict[str, Timing]:
    adapter, clock = problem.adapter, clock_for(problem.adapter)
    sets, cold = input_sets(problem)
    series = {name: series_of(problem, s.function, sets) for name, s in subjects.items()}
    # An op that only makes a tensor stands beside a copy of as many bytes.
    blank = functools.partial(
        torch.zeros, problem.bytes_moved, dtype=torch.uint8, device=adapter.device
    )
    copied = [max(own, key=lambda x: x.nbytes) if own else blank() for own in sets]
    aten = series_of(
        problem, problem.spec.for_compiler() if adapter.on_gpu else problem.spec.reference, sets
    )
    copy = Series(lambda index: copied[index].clone(), len(sets))
    rivals = {"<aten>": aten} if _runs(aten) else {}
    with attempt(next(iter(subjects.values()))):
        sample_together(
            {**series, **rivals, **({"<copy>": copy} if adapter.on_gpu else {})},
            clock,
            adapter,
            meet,
        )

    shared = {
        "method": clock.method,
        "bytes_moved": problem.bytes_moved,
        **figures_of("aten", aten),
    }
    if copy.samples:
        copy_us = statistics.median(copy.per_call_us("device_s"))
        shared["copy_gbps"] = 2 * copied[0].nbytes / copy_us / 1e3
    if arithmetic := problem.spec.arithmetic(problem):
        shared["flops"] = arithmetic.flops
    for rival in (aten, copy):
        rival.results.clear()
    timings = {}
    for name, subject in subjects.items():
        if not series[name].samples:
            timings[name] = Timing(skipped(Obstacle.HARNESS, "every sample was throttled"))
            continue
        figures = {**shared, **figures_of("", series[name]), "dropped": series[name].dropped}
        wrong, cached = _judge_after(subject, problem, sets, series[name])
        flags = _flags(subject, series[name], aten, figures, cached, cold)
        outcome = before[name].outcome
        if wrong:
            outcome = outcome_of(f.replace(hint="right at first, wrong when timed") for f in wrong)
        elif Flag.HIDDEN_WORK in flags:
            outcome = outcome_of([UNJOINED_STREAM])
        elif clock.method != INTERPRETER and set(flags).isdisjoint(DISCREDITING):
            gbps = figures["bytes_moved"] / figures["time_us"] / 1e3
            figures["gbps"] = gbps
            figures["share_of_copy"] = gbps / shared["copy_gbps"] if copy.samples else None
            figures["speedup"] = (
                shared["aten_time_us"] / figures["time_us"] if aten.samples else None
            )
            if arithmetic and isinstance(adapter, Gpu):
                figures |= arithmetic_figures(adapter, arithmetic, subject.tolerance, figures)
        timings[name] = Timing(outcome, {**figures, "flags": tuple(flags)})
    return timings


def _runs(reference: Series) -> bool:
    """A reference that has no room, or no kernel, here is not timed, and is nobody's fault."""
    with contextlib.suppress(RuntimeError):
        reference.call(0)
        return True
    return False


def figures_of(prefix: str, series: Series) -> dict[str, Any]:
    if not series.samples:
        return {}
    samples = series.per_call_us("device_s")
    names = ("time_us", "time_low_us", "time_high_us", "host_us", "host_low_us", "host_high_us")
    values = (*median_interval(samples), *median_interval(series.per_call_us("host_s")))
    figures = {**dict(zip(names, values, strict=True)), "samples_us": tuple(samples)}
    if prefix:
        return {f"{prefix}_{name}": figures[name] for name in (*names[:4], "samples_us")}
    return figures


def _judge_after(
    subject: Subject, problem: Problem, sets: Sequence[Any], series: Series
) -> tuple[list[Fault], bool]:
    """Faults of the last timed result, and whether other values at the same address are noticed."""
    last, tensors = series.results[-1], sets[0]
    series.results.clear()

    def called_on(each: Problem) -> list[Fault]:
        for tensor, values, arg in zip(tensors, each.values, each.call.tensors, strict=True):
            if not shares_memory(arg.layout):
                tensor.data.copy_(values)  # `data`, so that no version counter tells of it
        with attempt(subject):
            returned = series.call(0)
        return check(subject, each, [each.results(returned, tensors)])

    # What is changed in place has since been changed again, and by the others too.
    changes = problem.contract.effects.changes
    wrong = (
        called_on(problem) if changes else check(subject, problem, [problem.results(last, tensors)])
    )
    random = isinstance(problem.oracle(subject.tolerance), Distribution)
    if (
        wrong
        or random
        or not tensors
        or _shares_memory(problem)
        or problem.spec.may_change_form(problem)
    ):
        return wrong, False
    wrong = called_on(problem.reseeded)
    for tensor, values in zip(tensors, problem.values, strict=True):
        tensor.data.copy_(values)
    return wrong, bool(wrong)


def _flags(
    subject: Subject,
    series: Series,
    aten: Series,
    figures: dict[str, Any],
    cached: bool,
    cold: bool,
) -> list[str]:
    # Waiting for an idle device takes time too, which the reference's samples show.
    idle_s = statistics.median([sample.hidden_s for sample in aten.samples] or [0.0])
    hidden_s = statistics.median(sample.hidden_s for sample in series.samples) - idle_s
    batch_s = figures["time_us"] * series.calls / 1e6
    raised = {
        Flag.CACHED: cached,
        "synchronises": series.synchronises,
        "warm_cache": not cold,
        Flag.HIDDEN_WORK: hidden_s > 1e-4 + 0.1 * batch_s,
    }
    if isinstance(subject.adapter, Gpu) and cold:
        ceiling = bandwidth_of(subject.adapter).ceiling_gbps
        raised[Flag.BEATS_MEMORY] = figures["bytes_moved"] / figures["time_us"] / 1e3 > ceiling > 0
    return [flag for flag, is_raised in raised.items() if is_raised]

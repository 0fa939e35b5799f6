"""Timing one case: every implementation beside aten and a copy, judged before and after."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..cases.layouts import lay_out
from ..judging.calls import Subject, attempt
from ..judging.contract import contract_of
from ..judging.judge import judge, too_large
from ..judging.sampling import rate_of
from ..judging.values import compare
from ..model.case import Case
from ..model.faults import NOT_CHECKED, PASS, CaseEndedError, Fault, Outcome, outcome_of
from ..model.record import BEATS_MEMORY, CACHED, DISCREDITING, HIDDEN_WORK
from ..oracles.draws import judge_draws
from ..specs.rows.row_spec import Spec
from ..vendors.adapters import Adapter, Card
from .bandwidth import bandwidth_of
from .clocks import INTERPRETER, clock_for
from .intervals import median_interval
from .rounds import Series, sample_together

_CACHE_MULTIPLE = 4
_MOST_SETS = 256
_MEMO_BYTES = 160  # an element: two references with their bounds, and room to spare


@dataclass(frozen=True)
class Timing:
    outcome: Outcome
    figures: dict[str, Any] = field(default_factory=dict)  # fields of a latency record


def input_sets(
    adapter: Adapter, case: Case, values: Sequence[torch.Tensor]
) -> tuple[list[Any], bool]:
    """Copies of the inputs to rotate over, and whether they are enough to keep the cache cold."""
    wanted = _CACHE_MULTIPLE * adapter.cache_bytes() if isinstance(adapter, Card) else 0
    needed = math.ceil(wanted / values[0].nbytes)
    count = max(2, min(needed, _MOST_SETS)) if adapter.on_card else 1
    sets = [
        [lay_out(v.to(adapter.device), case.layout(i)) for i, v in enumerate(values)]
        for _ in range(count)
    ]
    return sets, needed <= count and not case.shares_memory


def series_of(spec: Spec, function: Any, case: Case, sets: list[Any]) -> Series:
    calls = [spec.call_args(case, tensors) for tensors in sets]
    return Series(lambda index: function(*calls[index][0], **calls[index][1]), len(sets))


def warm(subject: Subject, case: Case) -> None:
    """Call once, so that the compile cache holds the kernels when their turn comes."""
    if too_large(subject, case):
        return
    dtype, device = getattr(torch, case.dtype), subject.adapter.device
    tensors = [
        lay_out(torch.ones((), dtype=dtype, device=device).expand(shape), case.layout(index))
        for index, shape in enumerate(subject.spec.input_shapes(case))
    ]
    with contextlib.suppress(CaseEndedError), attempt(subject):  # reported when it is timed
        series_of(subject.spec, subject.function, case, [tensors]).call(0)
    del tensors
    subject.adapter.release_memory()


def time_case(subjects: Mapping[str, Subject], case: Case) -> dict[str, Timing]:
    adapter = next(iter(subjects.values())).adapter
    if case.numel * _MEMO_BYTES < adapter.free_bytes():
        memo: dict[Any, Any] = {}
        subjects = {name: dataclasses.replace(s, memo=memo) for name, s in subjects.items()}
    timings = {name: Timing(judge(subject, case)) for name, subject in subjects.items()}
    right = {name: s for name, s in subjects.items() if timings[name].outcome.status == PASS}
    if not right or not case.numel or contract_of(next(iter(right.values())).spec, case).raises:
        return timings
    try:
        return {**timings, **_time_together(right, case, timings)}
    except CaseEndedError as ended:
        if len(right) > 1:
            raise  # the worker's caller times them one by one, to find whose it is
        return {**timings, **dict.fromkeys(right, Timing(ended.outcome))}


def _time_together(
    subjects: Mapping[str, Subject], case: Case, before: Mapping[str, Timing]
) -> dict[str, Timing]:
    first = next(iter(subjects.values()))
    spec, adapter = first.spec, first.adapter
    values = first.inputs(case)
    sets, cold = input_sets(adapter, case, values)
    series = {name: series_of(spec, s.function, case, sets) for name, s in subjects.items()}
    aten = series_of(spec, spec.aten, case, sets)
    copy = Series(lambda index: sets[index][0].clone(), len(sets))
    clock = clock_for(adapter)
    rivals = {"<aten>": aten, "<copy>": copy} if adapter.on_card else {"<aten>": aten}
    with attempt(first):
        sample_together({**series, **rivals}, clock, adapter)

    shared: dict[str, Any] = {
        "method": clock.method,
        "bytes_moved": spec.bytes_moved(values, aten.results[-1]),
        **figures_of("aten", aten),
    }
    if copy.samples:
        copy_us = statistics.median(copy.per_call_us("device_s"))
        shared["copy_gbps"] = 2 * values[0].nbytes / copy_us / 1e3
    for rival in rivals.values():
        rival.results.clear()
    timings = {}
    for name, subject in subjects.items():
        if not series[name].samples:
            timings[name] = Timing(Outcome(NOT_CHECKED, reason="every sample was throttled"))
            continue
        figures = {**shared, **figures_of("", series[name]), "dropped": series[name].dropped}
        wrong, cached = _judge_after(subject, case, values, sets, series[name])
        flags = _flags(subject, series[name], figures, cached, cold)
        outcome = before[name].outcome
        if wrong:
            outcome = outcome_of(
                dataclasses.replace(f, hint="right at first, wrong when timed") for f in wrong
            )
        elif clock.method != INTERPRETER and set(flags).isdisjoint(DISCREDITING):
            gbps = figures["bytes_moved"] / figures["time_us"] / 1e3
            figures["gbps"] = gbps
            figures["share_of_copy"] = gbps / shared["copy_gbps"] if copy.samples else None
            figures["speedup"] = (
                shared["aten_time_us"] / figures["time_us"] if aten.samples else None
            )
        timings[name] = Timing(outcome, {**figures, "flags": tuple(flags)})
    return timings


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
    subject: Subject, case: Case, values: Any, sets: list[Any], series: Series
) -> tuple[list[Fault], bool]:
    """Faults of the last timed result, and whether other values at the same address are noticed."""
    last = series.results[-1]
    series.results.clear()
    if subject.spec.random:  # the others have since drawn into the same tensors
        with attempt(subject):
            last = series.call(0)
        return [Fault(*found) for found in judge_draws(last, rate_of(case))], False
    dtype = contract_of(subject.spec, case).dtype
    assert dtype
    (tally,) = compare(subject, case, values, [last], dtype)
    if tally.faults or case.shares_memory:
        return list(tally.faults.values()), False
    other = case.replace(seed=case.seed + 1)
    changed = subject.inputs(other)
    for tensor, new in zip(sets[0], changed, strict=True):
        tensor.data.copy_(new)  # `data`, so that no version counter tells of it
    with attempt(subject):
        result = series.call(0)
    (tally,) = compare(subject, other, changed, [result], dtype)
    for tensor, old in zip(sets[0], values, strict=True):
        tensor.data.copy_(old)
    return list(tally.faults.values()), bool(tally.faults)


def _flags(
    subject: Subject, series: Series, figures: dict[str, Any], cached: bool, cold: bool
) -> list[str]:
    hidden_s = statistics.median(sample.hidden_s for sample in series.samples)
    batch_s = figures["time_us"] * series.calls / 1e6
    raised = {
        CACHED: cached,
        "synchronises": series.synchronises,
        "warm_cache": not cold,
        HIDDEN_WORK: hidden_s > 1e-4 + 0.1 * batch_s,
    }
    if isinstance(subject.adapter, Card) and cold:
        ceiling = bandwidth_of(subject.adapter).ceiling_gbps
        raised[BEATS_MEMORY] = figures["bytes_moved"] / figures["time_us"] / 1e3 > ceiling > 0
    return [flag for flag, is_raised in raised.items() if is_raised]

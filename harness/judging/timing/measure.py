"""Timing one case: each implementation beside the reference and a copy, judged before and after.

`figures` are the fields of the case's latency record (its stored timing), such as `time_us`.
"""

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
from ..checks.calls import FunctionUnderTest, attempt
from ..checks.judge import judge, too_large
from ..checks.side_streams import UNJOINED_STREAM
from ..checks.values import unguarded_faults
from ..oracles.oracle import RandomOracle
from ..prepared_case import PreparedCase, prepare_case
from .bandwidth import bandwidth_of
from .clocks import INTERPRETER, clock_for
from .graphs import is_small, release_graph_memory
from .intervals import median_interval
from .profiling import TimedCalls
from .roofline import arithmetic_figures
from .rounds import RoundVote, TimedFunction, sample_together

_CACHE_MULTIPLE = 4  # the sets of inputs together are this many times the size of the L2 cache
_MOST_SETS = 256  # the most copies of the inputs to rotate over
# The GPU memory, for each input element, that it takes to keep two reference results with their
# error bounds, and some to spare.
_KEPT_BYTES_PER_ELEMENT = 160
_SHARING_PROCESSES = 8  # this many, one for each implementation, must fit in the GPU's memory


@dataclass(frozen=True)
class Timing:
    """The verdict on one implementation in one case and, if it was timed, its figures."""

    outcome: Outcome
    figures: dict[str, Any] = field(default_factory=dict)  # fields of a latency record


def input_sets(prepared: PreparedCase) -> tuple[list[list[torch.Tensor]], bool]:
    """Return copies of the inputs to rotate over, and whether they keep the cache cold."""
    adapter, first = prepared.adapter, prepared.tensors(prepared.adapter.device)
    wanted = _CACHE_MULTIPLE * adapter.cache_bytes() if isinstance(adapter, Gpu) else 0
    needed = math.ceil(
        wanted / max([tensor.nbytes for tensor in first] or [prepared.bytes_moved or 1])
    )
    count = max(2, min(needed, _MOST_SETS)) if adapter.on_gpu else 1
    sets = [first, *(prepared.tensors(adapter.device) for _ in range(count - 1))]
    return sets, needed <= count and not _shares_memory(prepared)


def _shares_memory(prepared: PreparedCase) -> bool:
    """Return whether several elements of some input have one address, as after `expand`."""
    return any(shares_memory(arg.layout) for arg in prepared.call.tensors)


def timed_function_of(prepared: PreparedCase, function: Any, sets: Sequence[Any]) -> TimedFunction:
    """Return `function`, ready to be timed on the `sets` of inputs from `input_sets`."""
    calls = [prepared.bind(function, tensors) for tensors in sets]
    return TimedFunction(lambda index: calls[index](), len(sets))


def warm(under_test: FunctionUnderTest, case: Case) -> None:
    """Call the function once, so that its kernels are in the compile cache when it is timed."""
    if (
        not too_large(under_test, case)
        and not (prepared := under_test.prepared(case)).contract.raises
    ):
        call = prepared.bind(under_test.function, prepared.tensors(under_test.adapter.device))
        del prepared
        with contextlib.suppress(CaseEndedError), attempt(under_test):  # reported when it is timed
            call()
        del call
    under_test.adapter.release_memory()


def time_case(
    functions_under_test: Mapping[str, FunctionUnderTest],
    case: Case,
    vote: RoundVote | None = None,
    kept: dict[str, TimedCalls] | None = None,
) -> dict[str, Timing]:
    """Judge each function on a case, time the correct ones together, and judge them again.

    Parameters:
        functions_under_test: The functions to time, by name. They share one op and one device.
        case: The inputs.
        vote: Agrees on each round with other processes that time the same case.
        kept: If given, it gets the calls behind each trusted time on a GPU, for `profile`.

    Example:
        time_case({"mine": under_test}, case)["mine"].figures["time_us"]
    """
    first = next(iter(functions_under_test.values()))
    # The prepared case gets no name here, so that its tensors can be released below.
    timings = _judge_and_time(functions_under_test, prepare_shared_case(first, case), vote, kept)
    if not any(timing.outcome.fault(Kind.CRASH) for timing in timings.values()):
        release_if_crowded(first, case)
    return timings


def prepare_shared_case(under_test: FunctionUnderTest, case: Case) -> PreparedCase:
    """Prepare a case for several functions, which share its reference results if those fit."""
    spec, adapter = under_test.spec, under_test.adapter
    keep = spec.inputs.elements(case) * _KEPT_BYTES_PER_ELEMENT < adapter.free_bytes()
    return prepare_case(spec, case, adapter, keep)


def release_if_crowded(under_test: FunctionUnderTest, case: Case) -> None:
    """Free cached GPU memory after a case so large that other processes may run out of it."""
    kept_bytes = under_test.spec.inputs.elements(case) * _KEPT_BYTES_PER_ELEMENT
    if kept_bytes * _SHARING_PROCESSES > under_test.adapter.free_bytes():
        release_graph_memory()
        under_test.adapter.release_memory()


def _judge_and_time(
    functions_under_test: Mapping[str, FunctionUnderTest],
    prepared: PreparedCase,
    vote: RoundVote | None,
    kept: dict[str, TimedCalls] | None,
) -> dict[str, Timing]:
    """Return a verdict for every function, with figures for those that pass.

    A case is not timed if an input is empty, or if the reference raises an exception on it.
    """
    functions_under_test = {
        name: dataclasses.replace(f, shared=prepared) for name, f in functions_under_test.items()
    }
    timings = {
        name: Timing(judge(under_test, prepared.case))
        for name, under_test in functions_under_test.items()
    }
    correct = {
        name: under_test
        for name, under_test in functions_under_test.items()
        if timings[name].outcome.status == Status.PASS
        and Flag.BOTH_RAISE not in timings[name].outcome.flags
    }
    if not correct or not all(arg.numel for arg in prepared.call.tensors):
        return timings
    try:
        return {**timings, **_time_together(correct, prepared, timings, vote, kept)}
    except CaseEndedError as ended:
        if len(correct) > 1:
            raise  # the worker's caller times them one by one, to find whose fault it is
        return {**timings, **dict.fromkeys(correct, Timing(ended.outcome))}


def _time_together(
    functions_under_test: Mapping[str, FunctionUnderTest],
    prepared: PreparedCase,
    before: Mapping[str, Timing],
    vote: RoundVote | None,
    kept: dict[str, TimedCalls] | None,
) -> dict[str, Timing]:
    """Time the functions that have passed, beside the reference and a plain copy.

    `before` holds their verdicts, which stand unless the timed calls show a fault. A time with a
    `DISCREDITING` flag, or from the interpreter, gets no bandwidth or speedup. `vote` and `kept`
    are as in `time_case`.
    """
    adapter, clock = prepared.adapter, clock_for(prepared.adapter)
    sets, cold = input_sets(prepared)
    timed = {
        name: timed_function_of(prepared, under_test.function, sets)
        for name, under_test in functions_under_test.items()
    }
    # The copy is of the largest input or, for an op with no input, of as many bytes as it writes.
    blank = functools.partial(
        torch.zeros, prepared.bytes_moved, dtype=torch.uint8, device=adapter.device
    )
    copied = [max(tensors, key=lambda x: x.nbytes) if tensors else blank() for tensors in sets]
    # `for_compiler` gives the reference without the harness's wrappers. Nothing is compiled.
    reference = timed_function_of(
        prepared, prepared.spec.for_compiler() if adapter.on_gpu else prepared.spec.reference, sets
    )
    copy = TimedFunction(lambda index: copied[index].clone(), len(sets))
    functions = list(timed.values())
    if _can_run(reference):
        functions.append(reference)
    if adapter.on_gpu:
        functions.append(copy)
    with attempt(next(iter(functions_under_test.values()))):
        sample_together(functions, clock, adapter, vote)

    common_figures = {
        "method": clock.method,
        "bytes_moved": prepared.bytes_moved,
        **figures_of("aten", reference),
    }
    if copy.samples:
        copy_us = statistics.median(copy.per_call_us("device_s"))
        common_figures["copy_gbps"] = 2 * copied[0].nbytes / copy_us / 1e3
    # `arithmetic` counts the call's flops, for the ops where that is known.
    if arithmetic := prepared.spec.arithmetic(prepared):
        common_figures["flops"] = arithmetic.flops
    for control in (reference, copy):  # free their results' memory
        control.results.clear()
    timings = {}
    for name, under_test in functions_under_test.items():
        if not timed[name].samples:
            timings[name] = Timing(skipped(Obstacle.HARNESS, "every sample was throttled"))
            continue
        figures = {**common_figures, **figures_of("", timed[name]), "dropped": timed[name].dropped}
        wrong, cached = _judge_after(under_test, prepared, sets, timed[name])
        flags = _flags(under_test, timed[name], reference, figures, cached, cold)
        outcome = before[name].outcome
        if wrong:
            outcome = outcome_of(f.replace(hint="right at first, wrong when timed") for f in wrong)
        elif Flag.HIDDEN_WORK in flags:
            outcome = outcome_of([UNJOINED_STREAM])
        elif clock.method != INTERPRETER and set(flags).isdisjoint(DISCREDITING):
            gbps = figures["bytes_moved"] / figures["time_us"] / 1e3
            figures["gbps"] = gbps
            figures["share_of_copy"] = gbps / common_figures["copy_gbps"] if copy.samples else None
            figures["speedup"] = (
                common_figures["aten_time_us"] / figures["time_us"] if reference.samples else None
            )
            if arithmetic and isinstance(adapter, Gpu):
                figures |= arithmetic_figures(adapter, arithmetic, under_test.tolerance, figures)
        timings[name] = Timing(outcome, {**figures, "flags": tuple(flags)})
        if kept is not None and "gbps" in figures and isinstance(adapter, Gpu):
            # A small call is later timed in a CUDA graph too, and `faults_of` judges that.
            faults_of = functools.partial(_faults_after, under_test, prepared, sets)
            kept[name] = TimedCalls(
                dataclasses.replace(under_test, shared=None),
                adapter,
                timed[name],
                reference,
                timings[name].figures,
                faults_of if is_small(figures) else None,
            )
    return timings


def _can_run(reference: TimedFunction) -> bool:
    """Return whether the reference runs here. It may lack memory, or a kernel for the device."""
    with contextlib.suppress(RuntimeError):
        reference.call(0)
        return True
    return False


def figures_of(prefix: str, timed: TimedFunction) -> dict[str, Any]:
    """Return a function's times as fields of a latency record, or none if it has no samples.

    With a `prefix` such as "aten", the fields are named like `aten_time_us`, and the interval of
    the host's time is left out.
    """
    if not timed.samples:
        return {}
    samples = timed.per_call_us("device_s")
    names = ("time_us", "time_low_us", "time_high_us", "host_us", "host_low_us", "host_high_us")
    values = (*median_interval(samples), *median_interval(timed.per_call_us("host_s")))
    figures = {**dict(zip(names, values, strict=True)), "samples_us": tuple(samples)}
    if prefix:
        return {f"{prefix}_{name}": figures[name] for name in (*names[:4], "samples_us")}
    return figures


def _faults_after(
    under_test: FunctionUnderTest, prepared: PreparedCase, sets: Sequence[Any], timed: TimedFunction
) -> list[Fault]:
    """Return only the faults that `_judge_after` finds."""
    return _judge_after(under_test, prepared, sets, timed)[0]


def _judge_after(
    under_test: FunctionUnderTest, prepared: PreparedCase, sets: Sequence[Any], timed: TimedFunction
) -> tuple[list[Fault], bool]:
    """Return the faults of the last timed result, and whether the function caches its result.

    To detect caching, the function is called once more with new values at the same addresses. That
    is skipped if the op is random, if the inputs cannot be overwritten, or if new values may change
    the results' shapes (`may_change_result_types`).
    """
    last, tensors = timed.results[-1], sets[0]
    timed.results.clear()

    def faults_on(variant: PreparedCase) -> list[Fault]:
        """Copy the values of `variant` into the first set of inputs, then call and judge."""
        for tensor, values, arg in zip(tensors, variant.values, variant.call.tensors, strict=True):
            if not shares_memory(arg.layout):
                tensor.data.copy_(values)  # `.data` leaves the version counter as it is
        with attempt(under_test):
            returned = timed.call(0)
        return unguarded_faults(under_test, variant, [variant.results(returned, tensors)])

    if prepared.contract.effects.changes or under_test.tolerance.overwrites:
        # Earlier calls have changed the inputs of the last one, so restore them and call again.
        wrong = faults_on(prepared)
    else:
        wrong = unguarded_faults(under_test, prepared, [prepared.results(last, tensors)])
    is_random = isinstance(prepared.oracle(under_test.tolerance), RandomOracle)
    if (
        wrong
        or is_random
        or not tensors
        or _shares_memory(prepared)
        or prepared.spec.may_change_result_types(prepared)
    ):
        return wrong, False
    wrong = faults_on(prepared.reseeded)
    for tensor, values in zip(tensors, prepared.values, strict=True):
        tensor.data.copy_(values)
    return wrong, bool(wrong)


def _flags(
    under_test: FunctionUnderTest,
    timed: TimedFunction,
    reference: TimedFunction,
    figures: dict[str, Any],
    cached: bool,
    cold: bool,
) -> list[Flag]:
    """Return the flags that qualify or discredit a timing, such as work after the last event.

    `cached` says that the function returned an old result for new values. `cold` says that the sets
    of inputs were enough to keep the L2 cache cold.
    """
    # `hidden_s` is how long the device went on working after a batch's last event, as work on
    # another stream does. Waiting for an idle device takes time too, as the reference shows.
    idle_s = statistics.median([sample.hidden_s for sample in reference.samples] or [0.0])
    hidden_s = statistics.median(sample.hidden_s for sample in timed.samples) - idle_s
    batch_s = figures["time_us"] * timed.batch_size / 1e6
    applies = {
        Flag.CACHED: cached,
        Flag.SYNCHRONISES: timed.synchronises,
        Flag.WARM_CACHE: not cold,
        Flag.HIDDEN_WORK: hidden_s > 1e-4 + 0.1 * batch_s,
    }
    if isinstance(under_test.adapter, Gpu) and cold:
        ceiling = bandwidth_of(under_test.adapter).ceiling_gbps
        applies[Flag.BEATS_MEMORY] = figures["bytes_moved"] / figures["time_us"] / 1e3 > ceiling > 0
    return [flag for flag, is_set in applies.items() if is_set]

"""Timing a small call inside a CUDA graph, where it costs the host nothing, as in a server.

`figures` are the fields of a case's latency record (its stored timing), such as `time_us`.
"""

import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...devices.cuda_graphs import CapturedCall, capture
from ...devices.vendors.adapters import Gpu
from ...model.faults import Fault
from ..checks.calls import FunctionUnderTest, ImplementationError, attempt
from .clocks import clock_for
from .rounds import TimedFunction, sample_together

_SMALL_US = 50.0  # a call that takes the GPU no longer than this is small, whatever the host takes
_CALLS_PER_GRAPH = range(8, 129)
_CAPTURE_US = 50_000  # the most host time that capturing one graph should take
_MOST_ROUNDS = 9


def is_small(figures: Mapping[str, Any]) -> bool:
    """Return whether a call is short, or limited by the host, so that a graph would matter."""
    return bool(figures["time_us"] <= max(_SMALL_US, figures["host_us"]))


@functools.cache
def _pool_holder(gpu: Gpu) -> CapturedCall:
    """Return a graph whose memory all others reuse, since allocating takes longer than timing."""
    return capture(gpu, lambda: torch.zeros(1, device=gpu.device))


def release_graph_memory() -> None:
    _pool_holder.cache_clear()


def _as_graph_replay(
    under_test: FunctionUnderTest, gpu: Gpu, timed: TimedFunction, calls: int
) -> TimedFunction:
    """Capture `calls` calls of `timed` in one graph, and return a function that replays it.

    Only the last call uses the first set of inputs. The function returns that call's result, so
    that it can be checked.
    """

    def batch() -> list[Any]:
        # `capture` first warms up with no capture under way, for which one call is enough.
        turns = range(calls - 1 if gpu.module.is_current_stream_capturing() else 0)
        others = [timed.call(1 + turn % (timed.input_sets - 1)) for turn in turns]
        return [*others, timed.call(0)]  # all are kept, so that no two share an output

    pool = _pool_holder(gpu).graph.pool()
    try:
        with attempt(under_test):
            captured = capture(gpu, batch, pool=pool)
    except ImplementationError:
        release_graph_memory()  # torch may refuse the pool of a failed capture
        raise

    def replay(_: int) -> Any:
        captured.replay()
        return captured.results[-1]

    return TimedFunction(replay, 1)


def graph_figures(
    under_test: FunctionUnderTest,
    gpu: Gpu,
    functions: tuple[TimedFunction, TimedFunction],
    figures: Mapping[str, Any],
    faults_of: Callable[[TimedFunction], list[Fault]],
) -> dict[str, object]:
    """Return the times of one call in a graph as fields of a latency record, or why there are none.

    Parameters:
        functions: The function under test and the reference, which have been timed.
        figures: The fields that their timing gave.
        faults_of: Judges a function on the first set of inputs. Work that a capture missed would
            make a replay fast and wrong.
    """
    timed, reference = functions
    if timed.synchronises:
        return {"graph_note": "the call waits for the device, so it cannot be captured"}
    host_us = max(figures["host_us"], figures.get("aten_host_us", 0))
    # So many calls move four times the cache's size, so that none finds its input there.
    for_cold_cache = math.ceil(4 * gpu.cache_bytes() / max(figures["bytes_moved"], 1))
    calls = max(
        _CALLS_PER_GRAPH.start,
        min(for_cold_cache, _CALLS_PER_GRAPH[-1], int(_CAPTURE_US / host_us)),
    )
    try:
        replays = {"graph_time_us": _as_graph_replay(under_test, gpu, timed, calls)}
    except ImplementationError as refused:
        return {"graph_note": f"it cannot be captured: {refused.outcome.faults[0].actual}"[:200]}
    if reference.samples and not reference.synchronises:
        with contextlib.suppress(ImplementationError):
            replays["aten_graph_time_us"] = _as_graph_replay(under_test, gpu, reference, calls)
    rounds = itertools.count()
    with attempt(under_test):
        sample_together(
            replays.values(),
            clock_for(gpu),
            gpu,
            lambda wanted: wanted and next(rounds) < _MOST_ROUNDS,
        )
    if faults_of(replays["graph_time_us"]):
        return {"graph_note": "a replay gives a wrong result"}
    samples = {field: replay.per_call_us("device_s") for field, replay in replays.items()}
    return {field: statistics.median(us) / calls for field, us in samples.items() if us}

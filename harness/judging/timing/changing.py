"""What a call costs the host when each has a new shape, as the batches of a real model have."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...devices.triton_internals import hooks
from ...model.case import Case
from ..checks.calls import ImplementationError, Subject, attempt
from ..spec import Calls

_SIZES_AN_AXIS = 24


def changing_cases(calls: Calls, start: Case) -> Iterator[Case]:
    """`start`, and then it with other batch sizes, and with other lengths."""
    yield start
    axes = calls.resize_order(start)
    for axis in dict.fromkeys(axes[:1] + axes[-1:]):
        sizes = calls.smaller_sizes(start, axis)[::-1]
        step = len(sizes) // _SIZES_AN_AXIS | 1  # odd, so that no one alignment is favoured
        cases = (calls.resized(start, axis, size) for size in sizes[::step][:_SIZES_AN_AXIS])
        yield from filter(calls.is_valid, cases)


def _host_us(subject: Subject, calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Back to back, as a model makes them. One that raises is left out."""
    times = []
    with contextlib.suppress(ImplementationError), attempt(subject):
        for call in calls:
            with contextlib.suppress(Exception):
                began = time.perf_counter()
                call()
                times.append((time.perf_counter() - began) * 1e6)
    return times


def time_changing(subject: Subject, start: Case) -> dict[str, Any]:
    """Fields of a latency record, if this process is new."""
    problems = map(subject.problem, changing_cases(subject.spec.inputs, start))
    taken, device = [each for each in problems if not each.contract.raises], subject.adapter.device
    builds = hooks.BUILDS.count
    own, atens = (
        _host_us(subject, [each.bind(function, each.tensors(device)) for each in taken])
        for function in (subject.function, subject.spec.for_compiler())
    )
    if min(len(own), len(atens)) < 4:
        return {}
    return {
        "first_call_us": own[0],
        "changing_host_us": statistics.median(own[1:]),
        "aten_changing_host_us": statistics.median(atens[1:]),
        "builds": hooks.BUILDS.count - builds,
    }

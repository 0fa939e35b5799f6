"""Timing the host's cost of calls that each have a new shape, as a real model's batches do."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...devices.triton_internals import hooks
from ...inputs.op_inputs import OpInputs
from ...model.case import Case
from ..checks.calls import FunctionUnderTest, ImplementationError, attempt

_SIZES_PER_AXIS = 24  # the most sizes that are tried for the first axis, and for the last
_LONGEST_S = 600.0  # an autotuner such as Helion's may search for minutes on every new shape


def changing_cases(inputs: OpInputs, start: Case) -> Iterator[Case]:
    """Yield `start`, and then the same case with other batch sizes and with other lengths.

    The first of the op's named sizes is taken as the batch size, and the last as the length.
    """
    yield start
    axes = inputs.size_names(start)
    for axis in dict.fromkeys(axes[:1] + axes[-1:]):
        sizes = inputs.smaller_sizes(start, axis)[::-1]
        step = len(sizes) // _SIZES_PER_AXIS | 1  # odd, so that no one alignment is favoured
        cases = (inputs.with_sizes(start, {axis: size}) for size in sizes[::step][:_SIZES_PER_AXIS])
        yield from filter(inputs.is_valid, cases)


def _host_us(under_test: FunctionUnderTest, calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Make the calls back to back, and return the host's time for each one that does not raise.

    Return no times if the calls take too long, since times for only some shapes would not be
    comparable with another function's.
    """
    times, deadline = [], time.monotonic() + _LONGEST_S
    with contextlib.suppress(ImplementationError), attempt(under_test):
        for call in calls:
            if time.monotonic() > deadline:
                return []
            with contextlib.suppress(Exception):
                began = time.perf_counter()
                call()
                times.append((time.perf_counter() - began) * 1e6)
    return times


def time_changing(under_test: FunctionUnderTest, start: Case) -> dict[str, Any]:
    """Time calls on changing shapes, and return the results as fields of the stored timing.

    Return no fields if fewer than four calls could be timed. `builds` counts the kernels that were
    compiled or read from a compile cache meanwhile. The process must be a new one, so that it has
    seen none of the shapes. `for_compiler` gives the reference without the harness's wrappers,
    whose cost would otherwise be timed too.
    """
    prepared_cases = map(under_test.prepared, changing_cases(under_test.spec.inputs, start))
    accepted, device = (
        [prepared for prepared in prepared_cases if not prepared.contract.raises],
        under_test.adapter.device,
    )
    builds_before = hooks.BUILDS.count
    times, reference_times = (
        _host_us(
            under_test, [prepared.bind(function, prepared.tensors(device)) for prepared in accepted]
        )
        for function in (under_test.function, under_test.spec.for_compiler())
    )
    if min(len(times), len(reference_times)) < 4:
        return {}
    return {
        "first_call_us": times[0],
        "changing_host_us": statistics.median(times[1:]),
        "aten_changing_host_us": statistics.median(reference_times[1:]),
        "builds": hooks.BUILDS.count - builds_before,
    }

"""Finding out why a case takes the time that it does, once its samples have all been taken.

The findings become fields of the case's latency record, which is its stored timing.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...devices.cuda_graphs import has_graphs
from ...devices.vendors.adapters import Gpu
from ...devices.vendors.occupancy import core_count
from ...model.faults import Fault
from ..checks.calls import FunctionUnderTest, attempt
from .bandwidth import bandwidth_of
from .graphs import graph_figures
from .kernels import kernel_figures
from .limits import limit_of
from .memory import extra_bytes
from .rounds import TimedFunction


@dataclass(frozen=True)
class TimedCalls:
    """What is kept of a trusted timing on a GPU, so that the very same calls can be profiled.

    Attributes:
        under_test: The function under test, with its op and device.
        function, reference: Its timed calls and the reference's, with their samples.
        figures: The fields of its latency record so far.
        faults_of: Checks a function's results on the timed inputs. It is None unless the call is
            short enough to be timed in a CUDA graph too.
    """

    under_test: FunctionUnderTest
    gpu: Gpu
    function: TimedFunction
    reference: TimedFunction
    figures: Mapping[str, Any]
    faults_of: Callable[[TimedFunction], list[Fault]] | None


def profile(calls: TimedCalls) -> dict[str, Any]:
    """Return the fields of a latency record that explain its time.

    They are a call's extra memory, its time in a CUDA graph, its kernels, and its `limit`: what
    keeps it from being faster, such as memory bandwidth.
    """
    under_test, gpu, function, reference = (
        calls.under_test,
        calls.gpu,
        calls.function,
        calls.reference,
    )
    found: dict[str, Any] = {}
    with attempt(under_test):
        found["extra_bytes"] = extra_bytes(gpu, lambda: function.call(0))
        if reference.samples:
            with contextlib.suppress(RuntimeError):  # it may now lack the memory
                found["aten_extra_bytes"] = extra_bytes(gpu, lambda: reference.call(0))
    if calls.faults_of and has_graphs(gpu):
        found |= graph_figures(
            under_test, gpu, (function, reference), calls.figures, calls.faults_of
        )
    # This comes last, since the profiler detaches itself during whatever follows it.
    found |= kernel_figures(under_test, gpu, function, calls.figures["time_us"])
    if limit := limit_of({**calls.figures, **found}, bandwidth_of(gpu).copy_gbps, core_count(gpu)):
        found["limit"], found["limit_evidence"] = limit
    return found

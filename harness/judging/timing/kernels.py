"""The kernels that one call launches: the profiler's view of them, joined with Triton's."""

import collections
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from ...devices.gpu_trace import traced_launches
from ...devices.triton_internals.compiled_launches import watching_compiled_launches
from ...devices.vendors.adapters import Gpu
from ...devices.vendors.occupancy import occupancy_of
from ...model.kernels import LaunchedKernel
from ..checks.calls import FunctionUnderTest, attempt
from .rounds import TimedFunction

_MOST_KERNELS = 16  # in a record; those with the least time are left out
_SLOW_US = 2000  # a slower call is traced once, and any other three times


def kernel_figures(
    under_test: FunctionUnderTest, gpu: Gpu, timed: TimedFunction, time_us: float
) -> dict[str, object]:
    """Return the fields `kernels` and `launches` of a case's stored timing.

    `timed` is called again under the profiler, and `time_us` is its measured time for one call.
    With no profiler, only Triton's kernels are seen. They then have no times, and since there may
    be others, the launches are not counted.
    """
    calls = 1 if time_us > _SLOW_US else 3

    def run() -> None:
        with attempt(under_test):
            for turn in range(calls):
                # As in the timing, the calls rotate over `input_sets` copies of the inputs.
                timed.call(turn % timed.input_sets)

    with watching_compiled_launches() as compiled:
        traced = traced_launches(gpu, run)
    launches = joined(traced, compiled) if traced else compiled
    kernels = [_with_occupancy(gpu, kernel) for kernel in per_call(launches, calls)]
    count = sum(kernel.launches for kernel in kernels) if traced else None
    return {"kernels": tuple(kernels[:_MOST_KERNELS]), "launches": count}


def joined(
    traced: Sequence[LaunchedKernel], compiled: Sequence[LaunchedKernel]
) -> list[LaunchedKernel]:
    """Return the profiler's `traced` launches, with what Triton knows of those it `compiled`.

    The two lists are matched by the kernel's name, and then by order.
    """
    by_name = collections.defaultdict[str, collections.deque[LaunchedKernel]](collections.deque)
    for launch in compiled:
        by_name[launch.name].append(launch)
    return [
        replace(queue.popleft(), time_us=launch.time_us)
        if (queue := by_name[launch.name])
        else launch
        for launch in traced
    ]


def per_call(launches: Sequence[LaunchedKernel], calls: int) -> list[LaunchedKernel]:
    """Merge the equal launches of `calls` calls into those of one call, the longest first."""
    groups = collections.defaultdict(list)
    for launch in launches:
        groups[repr(replace(launch, time_us=None))].append(launch)
    kernels = []
    for group in groups.values():
        if count := round(len(group) / calls):  # else it is rare, like the refill of a cache
            times = [launch.time_us for launch in group if launch.time_us is not None]
            # A call's own launches of one kernel may differ in time, so add before the median.
            totals = [sum(times[i : i + count]) for i in range(0, len(times), count)]
            time_us = round(statistics.median(totals), 2) if totals else None
            kernels.append(replace(group[0], launches=count, time_us=time_us))
    if total_us := sum(kernel.time_us or 0 for kernel in kernels):
        kernels = [replace(k, share=round((k.time_us or 0) / total_us, 3)) for k in kernels]
    return sorted(kernels, key=lambda kernel: -(kernel.time_us or 0))


def _with_occupancy(gpu: Gpu, kernel: LaunchedKernel) -> LaunchedKernel:
    """Add the kernel's occupancy, if its threads, registers and shared memory are known."""
    if not (kernel.threads and kernel.registers) or kernel.shared_bytes is None:
        return kernel
    occupancy = occupancy_of(gpu, kernel.threads, kernel.registers, kernel.shared_bytes)
    return replace(kernel, occupancy=occupancy)

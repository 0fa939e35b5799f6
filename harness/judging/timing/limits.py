"""What limits a call's speed. No limit is named unless a measurement shows it.

`figures` are the measurements of one case, such as `time_us` (on the GPU), `host_us` and `gbps`.
"""

from collections.abc import Mapping
from typing import Any

from ...model.faults import Flag
from ...model.kernels import SpeedLimit

_NEAR_BANDWIDTH = 0.75  # share of a copy's bandwidth; even a compute-bound kernel can reach 70%
_NEAR_PEAK = 0.6  # share of aten's best matmul rate, which only large square matrices reach
_HOST_FACTOR = 1.25  # host times are noisy, so the host must be this much slower than the GPU
_SHORTEST_KERNEL_US = 2.5  # a kernel that does nothing takes about half as long
_LEAST_THREADS_PER_CORE = 128  # one warp for each of an SM's four schedulers


def limit_of(
    figures: Mapping[str, Any], copy_gbps: float, cores: int | None
) -> tuple[SpeedLimit, str] | None:
    """Return the limit and the figures that show it, or None if they show none.

    Parameters:
        figures: The measurements of a case whose time is trusted.
        copy_gbps: The bandwidth of a large copy. A small one is itself limited by its launch.
        cores: The GPU's number of SMs, if it is known.
    """
    on_gpu = _limit_on_gpu(figures, copy_gbps, cores)
    if not (of_host := _host_evidence(figures)):
        return on_gpu
    if on_gpu and on_gpu[0] != SpeedLimit.LAUNCH_OVERHEAD:
        of_host += f"; on the GPU the limit is {on_gpu[0]} ({on_gpu[1]})"
    return SpeedLimit.LAUNCH_OVERHEAD, of_host


def _host_evidence(figures: Mapping[str, Any]) -> str:
    """Return a sentence with the figures which show that the GPU waits for the host, or ""."""
    time_us, host_us, flags = figures["time_us"], figures["host_us"], figures["flags"]
    kernels, launches = figures.get("kernels", ()), figures.get("launches")
    busy_us = sum(kernel.time_us or 0 for kernel in kernels)
    if Flag.SYNCHRONISES in flags:  # its host time includes the wait, and so says nothing
        if launches == sum(kernel.launches for kernel in kernels) and busy_us < time_us / 2:
            idle = f"the GPU is idle for {1 - busy_us / time_us:.0%} of the time"
            return f"the call waits for the device, and {idle}"
    elif host_us > _HOST_FACTOR * time_us:
        return f"the host takes {host_us:,.0f} us for a call, and the GPU {time_us:,.1f}"
    return ""


def _limit_on_gpu(
    figures: Mapping[str, Any], copy_gbps: float, cores: int | None
) -> tuple[SpeedLimit, str] | None:
    """Return the limit and its evidence as `limit_of` does, but ignoring the host's time.

    The first that applies counts: matrix products near their peak rate, memory near its bandwidth,
    launches that do almost nothing, or a main kernel that fills at most half of the SMs.
    """
    time_us, flags = figures["time_us"], figures["flags"]
    kernels, launches = figures.get("kernels", ()), figures.get("launches")
    of_bandwidth = figures["gbps"] / copy_gbps if copy_gbps else 0.0
    # `share_of_roofline` exceeds the share of the bandwidth only if the matrix products need longer
    # than moving the bytes does.
    if (of_peak := figures.get("share_of_roofline") or 0) >= max(_NEAR_PEAK, 1.01 * of_bandwidth):
        return SpeedLimit.ARITHMETIC, f"{of_peak:.0%} of the rate of aten's best matrix product"
    # `WARM_CACHE` means that the input stayed in L2, so the rate is not that of main memory.
    if of_bandwidth >= _NEAR_BANDWIDTH and Flag.WARM_CACHE not in flags:
        return SpeedLimit.MEMORY, f"{of_bandwidth:.0%} of the bandwidth of a large copy"
    if launches and time_us < _SHORTEST_KERNEL_US * launches:
        return SpeedLimit.LAUNCH_OVERHEAD, f"a launch takes only {time_us / launches:.1f} us"
    # The longest kernel comes first, and its `share` is of the time of all the kernels.
    if cores and kernels and (longest := kernels[0]).programs and (longest.share or 0) >= 0.5:
        threads = longest.programs * (longest.threads or _LEAST_THREADS_PER_CORE)
        if longest.programs <= cores / 2 or threads <= _LEAST_THREADS_PER_CORE * cores / 2:
            grid = f"{longest.programs:,} program(s)"
            grid += f" of {longest.threads} threads" if longest.threads else ""
            return SpeedLimit.TOO_FEW_PROGRAMS, f"{longest.name} has {grid} for {cores} SMs"
    return None

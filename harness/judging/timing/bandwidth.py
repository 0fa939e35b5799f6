"""The measured speed of the GPU's memory, which shows whether a kernel's time can be believed."""

import functools
import statistics
from dataclasses import dataclass

import torch

from ...devices.vendors.adapters import Gpu
from .clocks import clock_for
from .rounds import TimedFunction, sample_together


@dataclass(frozen=True)
class Bandwidth:
    """The GB/s that aten reaches when it copies, sums and fills a large tensor."""

    copy_gbps: float
    read_gbps: float
    fill_gbps: float

    @property
    def ceiling_gbps(self) -> float:
        """Return a speed that no correct kernel exceeds: a quarter above aten's best."""
        return 1.25 * max(self.copy_gbps, self.read_gbps, self.fill_gbps)


@functools.cache
def bandwidth_of(gpu: Gpu) -> Bandwidth:
    """Measure the bandwidth once, on a tensor that is far larger than the cache."""
    size = min(max(2**30, 8 * gpu.cache_bytes()), gpu.free_bytes() // 8) // 4
    x = torch.arange(size, dtype=torch.float32, device=gpu.device)
    y = torch.empty_like(x)
    passes = [
        TimedFunction(lambda _: y.copy_(x), 1),
        TimedFunction(lambda _: x.sum(), 1),
        TimedFunction(lambda _: y.fill_(1.5), 1),
    ]
    sample_together(passes, clock_for(gpu), gpu)
    times = [statistics.median(timed.per_call_us("device_s") or [torch.inf]) for timed in passes]
    # A copy moves each byte twice: it reads it and writes it.
    return Bandwidth(*(n * x.nbytes / us / 1e3 for n, us in zip((2, 1, 1), times, strict=True)))

"""The card's own memory speed, against which a time is believed or not."""

import functools
import statistics
from dataclasses import dataclass

import torch

from ...devices.vendors.adapters import Gpu
from .clocks import clock_for
from .rounds import Series, sample_together


@dataclass(frozen=True)
class Bandwidth:
    copy_gbps: float
    read_gbps: float
    fill_gbps: float

    @property
    def ceiling_gbps(self) -> float:
        """No right kernel is faster: a quarter above the best that aten's plain passes reach."""
        return 1.25 * max(self.copy_gbps, self.read_gbps, self.fill_gbps)


@functools.cache
def bandwidth_of(card: Gpu) -> Bandwidth:
    size = min(max(2**30, 8 * card.cache_bytes()), card.free_bytes() // 8) // 4
    x = torch.arange(size, dtype=torch.float32, device=card.device)
    y = torch.empty_like(x)
    passes = [
        Series(lambda _: y.copy_(x), 1),
        Series(lambda _: x.sum(), 1),
        Series(lambda _: y.fill_(1.5), 1),
    ]
    sample_together(dict(zip("crf", passes, strict=True)), clock_for(card), card)
    times = [statistics.median(each.per_call_us("device_s") or [torch.inf]) for each in passes]
    return Bandwidth(*(n * x.nbytes / us / 1e3 for n, us in zip((2, 1, 1), times, strict=True)))

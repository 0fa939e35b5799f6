"""Sampling several callables in the same rounds, until each one's interval is tight."""

import collections
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...devices.vendors.adapters import Adapter
from .clocks import Clock, Sample
from .intervals import is_tight

_TOLERANCE = 0.01
_BATCH_S = 1e-3
_MOST_CALLS = 100  # a batch; more could fill the launch queue, and block behind the held stream
_BUDGET_S = 0.4  # for each callable, after the least number of rounds
_LEAST_ROUNDS = {True: 7, False: 3}  # on a card, and in the interpreter

# Before each round: given whether this process wants it, says whether it takes place.
Meet = Callable[[bool], bool]


@dataclass
class Series:
    """The samples of one callable. `call(i)` runs it on the i-th set of inputs."""

    call: Callable[[int], Any]
    sets: int
    calls: int = 1
    made: int = 0
    host_s: float = 0.0
    samples: list[Sample] = field(default_factory=list)
    dropped: int = 0
    synchronises: bool = False

    def __post_init__(self) -> None:
        # Results are kept for a whole rotation, so that outputs rotate as the inputs do.
        self.results: collections.deque[Any] = collections.deque(maxlen=self.sets)

    def batch(self) -> None:
        for turn in range(self.made, self.made + self.calls):
            self.results.append(self.call(turn % self.sets))
        self.made += self.calls

    def per_call_us(self, figure: str) -> list[float]:
        return [getattr(sample, figure) / self.calls * 1e6 for sample in self.samples]


def _calibrate(series: Series, clock: Clock) -> None:
    """Fill the allocator's cache, size the batch, and see whether the call waits for the device."""
    series.calls = series.sets + 1
    series.batch()
    series.calls = 2
    sample = clock.time(series.batch, 0)
    host_s = sample.host_s
    if sample.device_s > 20 * max(host_s, _BATCH_S):  # so slow that the host cannot matter
        series.calls, series.host_s = 1, host_s
        return
    sample = clock.time(series.batch, 2 * host_s)
    if sample.starved:
        sample = clock.time(series.batch, 4 * host_s + 5e-3)
        series.synchronises = sample.starved
    series.calls = max(1, min(_MOST_CALLS, round(2 * _BATCH_S / sample.device_s)))
    series.host_s = 0 if series.synchronises else min(host_s, sample.host_s) / 2 * series.calls


def sample_together(
    all_series: Mapping[str, Series], clock: Clock, adapter: Adapter, meet: Meet = bool
) -> None:
    order = list(all_series.values())
    for series in order if adapter.on_gpu else ():
        _calibrate(series, clock)
    least = _LEAST_ROUNDS[adapter.on_gpu]
    left_s, rounds = _BUDGET_S * len(order) if adapter.on_gpu else 0.0, 0

    def wants_round() -> bool:
        tight = (is_tight(series.per_call_us("device_s"), _TOLERANCE) for series in order)
        return (rounds < least or left_s > 0) and not all(tight)

    while meet(wants_round()):
        rounds, began = rounds + 1, time.perf_counter()
        order.append(order.pop(0))  # each takes its turn at following each other's writes
        samples = [clock.time(series.batch, series.host_s) for series in order]
        throttled = adapter.throttled()
        left_s -= time.perf_counter() - began
        for series, sample in zip(order, samples, strict=True):
            late = sample.starved and not series.synchronises
            if late:
                series.host_s = max(1.5 * series.host_s, sample.host_s)
            if throttled or late:
                series.dropped += 1
            else:
                series.samples.append(sample)

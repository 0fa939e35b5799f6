"""A clock for pytest-benchmark that shows our samples.

Its own timer is the host's clock, with no synchronise. So a case is measured by the harness, and
its samples are then replayed: the benchmarked function only moves this clock on.
"""

from collections.abc import Sequence
from typing import Any


class DeviceClock:
    __name__ = "device_time"

    def __init__(self) -> None:
        self._now = 0.0

    def __call__(self) -> float:
        return self._now

    def replay(self, benchmark: Any, samples_us: Sequence[float]) -> None:
        remaining = iter(samples_us)

        def advance() -> None:
            self._now += next(remaining, 0.0) * 1e-6  # --benchmark-cprofile calls once more

        self._now = 0.0
        benchmark.pedantic(advance, rounds=len(samples_us))


DEVICE_CLOCK = DeviceClock()

"""A clock for pytest-benchmark that shows our samples.

pytest-benchmark's own timer is the host's clock, and does not wait for the GPU. So the harness
measures a case, and its samples are then replayed: the benchmarked function only advances this
clock.
"""

from collections.abc import Sequence
from typing import Any


class DeviceClock:
    """A timer that stands still except in `replay`. Calling it gives its time in seconds."""

    __name__ = "device_time"

    def __init__(self) -> None:
        self._now = 0.0

    def __call__(self) -> float:
        return self._now

    def replay(self, benchmark: Any, samples_us: Sequence[float]) -> None:
        """Make the `benchmark` fixture record these samples, one in each round."""
        remaining = iter(samples_us)

        def advance() -> None:
            self._now += next(remaining, 0.0) * 1e-6  # --benchmark-cprofile calls once more

        self._now = 0.0
        benchmark.pedantic(advance, rounds=len(samples_us))


DEVICE_CLOCK = DeviceClock()

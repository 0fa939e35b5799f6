"""Sampling several functions in the same rounds, until the interval of each is tight.

A GPU's speed drifts, so functions that are to be compared take turns and share that drift.

In a round, each function gives one sample, which is the time of a batch of calls. The interval is
the 95% confidence interval of the samples' median. A sample is "starved" if the GPU began the batch
before the host had queued all of it, so that it may include waiting for the host.
"""

import collections
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ...devices.vendors.adapters import Adapter
from .clocks import BatchTime, Clock
from .intervals import is_tight

_TOLERANCE = 0.01  # an interval is tight if it lies within this share of its median
_BATCH_S = 1e-3  # how many seconds a batch should take on the device
_MOST_BATCH_CALLS = 100  # more could fill the launch queue while the clock stalls the stream
# Seconds of sampling for each function. The minimum number of rounds runs even if it takes longer.
_BUDGET_S = 0.4
_LEAST_GPU_ROUNDS = 7
_LEAST_INTERPRETER_ROUNDS = 3

# This is called before each round with whether this process wants the round. It returns whether the
# round takes place, which other processes may have a say in.
RoundVote = Callable[[bool], bool]


@dataclass
class TimedFunction:
    """A function that is being timed, with its samples so far.

    Example:
        timed = TimedFunction(lambda index: inputs[index].softmax(-1), input_sets=len(inputs))
        sample_together([timed], clock_for(gpu), gpu)
        statistics.median(timed.per_call_us("device_s"))
    """

    call: Callable[[int], Any]  # runs the function on the set of inputs with this index
    input_sets: int  # how many copies of the inputs the calls rotate over
    batch_size: int = 1  # the calls in one sample
    calls_made: int = 0
    host_s: float = 0.0  # the time that the host is expected to need to queue a batch
    samples: list[BatchTime] = field(default_factory=list)
    dropped: int = 0  # samples thrown away because they were starved or the GPU was throttled
    synchronises: bool = False  # whether a call waits for the device

    def __post_init__(self) -> None:
        # Results are kept for a whole rotation, so that outputs rotate as the inputs do.
        self.results: collections.deque[Any] = collections.deque(maxlen=self.input_sets)

    def batch(self) -> None:
        """Make one batch of calls, each on the next set of inputs."""
        for turn in range(self.calls_made, self.calls_made + self.batch_size):
            self.results.append(self.call(turn % self.input_sets))
        self.calls_made += self.batch_size

    def per_call_us(self, figure: str) -> list[float]:
        """Return each sample's "device_s" or "host_s", in microseconds for one call."""
        return [getattr(sample, figure) / self.batch_size * 1e6 for sample in self.samples]


def _calibrate(timed: TimedFunction, clock: Clock) -> None:
    """Fill the allocator's cache, size the batch, and see whether the call waits for the device.

    A call is taken to wait if its batch is starved even when the clock allows the host ample time.
    """
    timed.batch_size = timed.input_sets + 1
    timed.batch()
    timed.batch_size = 2
    # The second argument is the time that the host is expected to need to queue the batch. The
    # clock stalls the stream to allow for it.
    sample = clock.time(timed.batch, 0)
    host_s = sample.host_s
    if sample.device_s > 20 * max(host_s, _BATCH_S):  # so slow that the host cannot matter
        timed.batch_size, timed.host_s = 1, host_s
        return
    sample = clock.time(timed.batch, 2 * host_s)
    if sample.starved:
        sample = clock.time(timed.batch, 4 * host_s + 5e-3)
        timed.synchronises = sample.starved
    timed.batch_size = max(1, min(_MOST_BATCH_CALLS, round(2 * _BATCH_S / sample.device_s)))
    timed.host_s = 0 if timed.synchronises else min(host_s, sample.host_s) / 2 * timed.batch_size


def sample_together(
    functions: Iterable[TimedFunction],
    clock: Clock,
    adapter: Adapter,
    vote: RoundVote | None = None,
) -> None:
    """Add one sample to each function in every round, until all are tight or time is up."""
    order = list(functions)
    rounds, least_rounds, left_s = 0, _LEAST_INTERPRETER_ROUNDS, 0.0
    if adapter.on_gpu:
        least_rounds, left_s = _LEAST_GPU_ROUNDS, _BUDGET_S * len(order)
        for timed in order:
            _calibrate(timed, clock)

    def has_another_round() -> bool:
        tight = (is_tight(timed.per_call_us("device_s"), _TOLERANCE) for timed in order)
        wanted = (rounds < least_rounds or left_s > 0) and not all(tight)
        return vote(wanted) if vote else wanted

    while has_another_round():
        rounds, began = rounds + 1, time.perf_counter()
        order.append(order.pop(0))  # so that no function always runs at the start of a round
        samples = [clock.time(timed.batch, timed.host_s) for timed in order]
        throttled = adapter.throttled()
        left_s -= time.perf_counter() - began
        for timed, sample in zip(order, samples, strict=True):
            host_was_late = sample.starved and not timed.synchronises
            if host_was_late:
                timed.host_s = max(1.5 * timed.host_s, sample.host_s)
            if throttled or host_was_late:
                timed.dropped += 1
            else:
                timed.samples.append(sample)

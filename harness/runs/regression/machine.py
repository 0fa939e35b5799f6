"""How fast the machine itself is on each night, from all that was timed on it.

Kernels, aten and a copy are timed in the same rounds. Each of them may change by itself, so the
machine's level is the one that leaves the least to explain. All times and levels are logarithms.
"""

import collections
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

KERNEL, ATEN, COPY = "kernel", "aten", "copy"
ALIKE = 0.02

# The cost of explaining a night by a change of the machine, or of all times of one role.
_NEW_LEVEL, _KNOWN_LEVEL = 0.9, 0.1
_WEIGHTS = {KERNEL: 1.0, ATEN: 1.1, COPY: 1.15}
_UNEDITED_KERNEL = 1.3
_RETURN = 0.5  # of the weight, for a time that goes back to where it has been


class Reading(NamedTuple):
    """The machine's level, if a time is where it is expected; and if it is at its other place."""

    expected: float
    other: float


def _cost(readings: Sequence[Reading], level: float) -> float:
    return statistics.fmean(
        0 if abs(expected - level) < ALIKE else _RETURN if abs(other - level) < ALIKE else 1
        for expected, other in readings
    )


def _middles(values: Sequence[float]) -> tuple[float, float]:
    return statistics.median_low(values), statistics.median_high(values)


class Machine:
    def __init__(self) -> None:
        self.level = 0.0
        self.aten_level = 0.0  # it differs on a night when aten moves by itself
        self._recent: collections.deque[float] = collections.deque([0.0], maxlen=8)
        self._first = [0.0]

    @property
    def drift(self) -> float:
        """Tonight's level over that of the first nights."""
        return self.level - (statistics.median(self._first) if len(self._first) > 2 else 0)

    def observe(self, readings: Mapping[str, Sequence[Reading]], edited: bool) -> None:
        """`edited` says that the source, torch, Triton or the driver has changed."""
        if not readings.get(ATEN):  # kernels alone cannot vouch for the machine
            self.aten_level = self.level
            return
        weights = _WEIGHTS if edited else {**_WEIGHTS, KERNEL: _UNEDITED_KERNEL}

        def cost(level: float) -> float:
            known = any(abs(level - earlier) < ALIKE for earlier in self._recent)
            move = abs(level - self.level)
            own = 0 if move < ALIKE else _KNOWN_LEVEL if known else _NEW_LEVEL
            return own + move / 10 + sum(weights[n] * _cost(r, level) for n, r in readings.items())

        columns = (column for own in readings.values() for column in zip(*own, strict=True))
        candidates = [self.level, *(level for column in columns for level in _middles(column))]
        self.level = self._refined(readings, min(candidates, key=cost))
        middles = _middles([reading.expected for reading in readings[ATEN]])
        self.aten_level = min(middles, key=lambda level: abs(level - self.level))
        self._recent.append(self.level)
        self._first += [self.level] if len(self._first) < 3 else []

    @staticmethod
    def _refined(readings: Mapping[str, Sequence[Reading]], rough: float) -> float:
        """Measured from fixed places, so that neither noise nor a kernel's drift adds up."""
        levels = []
        for role in (ATEN, COPY, KERNEL):
            own = readings.get(role, ())
            fixed = (each.other if role == KERNEL else each.expected for each in own)
            near = [level for level in fixed if abs(level - rough) < ALIKE]
            levels += [statistics.median(near)] if near and 2 * len(near) >= len(own) else []
        return statistics.median(levels) if len(levels) == 3 else levels[0] if levels else rough

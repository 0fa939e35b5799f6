"""What one case is expected to take, by one timing method. Times are logarithms of microseconds,
as they would be on the first night's machine.
"""

import collections
import math
import statistics
from dataclasses import dataclass

from ...model.record import Seen
from .machine import ALIKE, ATEN, COPY, KERNEL, Machine, Reading
from .times import Change, standard_error

LASTING_NIGHTS = 3


@dataclass
class _Control:
    """aten or the copy. A new time becomes its usual one only if it lasts."""

    usual: float
    last: float
    nights: int = 0

    def note(self, time: float, shared: float, upgraded: bool) -> bool:
        """Whether `time` has just become the usual one. `shared` is the kernel's part in it."""
        unmoved, stayed = abs(time - self.usual) < ALIKE, abs(time - shared - self.last) < ALIKE
        self.nights = 0 if unmoved else self.nights + 1 if stayed else 1
        self.last = time - shared
        if self.nights < (1 if upgraded and not shared else LASTING_NIGHTS):
            return False
        self.usual, self.last, self.nights = time, time, 0
        return True


def _controls(record: Seen) -> dict[str, float]:
    figures = ((ATEN, record.get("aten_time_us", 0), 1), (COPY, record.get("copy_gbps", 0), -1))
    return {role: sign * math.log(x) for role, x, sign in figures if 0 < x < math.inf}


class Baseline:
    def __init__(self, record: Seen, machine: Machine, slowdown: float = 0.0) -> None:
        """`slowdown` is one that `record` is taken to have."""
        self._last = math.log(record["time_us"]) - machine.level
        self._first = [(self._last - slowdown, standard_error(record))]
        times = {role: time - machine.level for role, time in _controls(record).items()}
        self._controls = {role: _Control(time, time) for role, time in times.items()}
        self.quiet = collections.deque([0.0], maxlen=20)  # changes that were no regression

    @property
    def _time(self) -> float:
        return statistics.median(time for time, _ in self._first)

    def readings(self, record: Seen) -> dict[str, Reading]:
        time = math.log(record["time_us"])
        readings = {KERNEL: Reading(time - self._last, time - self._time)}
        for role, time in _controls(record).items():
            if control := self._controls.get(role):
                readings[role] = Reading(time - control.usual, time - control.last)
        return readings

    def change(self, record: Seen, machine: Machine) -> Change:
        readings, aten = self.readings(record), 0.0
        if seen := readings.get(ATEN):
            moves = (*(level - machine.level for level in seen), seen.expected - machine.aten_level)
            aten = min(moves, key=abs)
        error = math.hypot(statistics.median(e for _, e in self._first), standard_error(record))
        return Change(readings[KERNEL].other - machine.level, aten, error, record["time_us"])

    def note(self, record: Seen, machine: Machine, shared: float, upgraded: bool) -> None:
        """`shared` is a change that aten made too: if it lasts, it is the machine's."""
        self._last = math.log(record["time_us"]) - machine.level
        for role, measured in _controls(record).items():
            time = measured - machine.level
            control = self._controls.setdefault(role, _Control(time, time))
            if control.note(time, shared if role == ATEN else 0, upgraded) and role == ATEN:
                self._first = [(each + shared, error) for each, error in self._first]

    def add_quiet_night(self, record: Seen) -> None:
        if len(self._first) < LASTING_NIGHTS:
            self._first.append((self._last, standard_error(record)))

    def restart(self, record: Seen) -> None:
        self._first = [(self._last, standard_error(record))]

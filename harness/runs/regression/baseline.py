"""The time that one case is expected to take, by one timing method.

Every time here is the logarithm of microseconds, scaled to the first night's machine, so that a
slower machine does not look like a slower kernel.

The *controls* are aten's operator and a memory copy, which are timed beside the kernel. The
machine's *level* is the logarithm of how much slower it is than on the first night.
"""

import collections
import math
import statistics
from dataclasses import dataclass

from ...model.record import Record
from .machine import ATEN, COPY, KERNEL, SAME_LEVEL, ImpliedLevel, Machine
from .times import TimeChange, standard_error, time_us

LASTING_NIGHTS = 3  # a time that holds for this many nights is not luck


@dataclass
class _Control:
    """The time of aten or of the copy. A new time becomes the usual one only if it lasts."""

    usual: float
    last: float
    nights_moved: int = 0  # the nights in a row that it has been at one new time

    def update(self, time: float, shared: float, upgraded: bool) -> bool:
        """Take in tonight's time, and return whether it has just become the usual one.

        `shared` is the part of its change that the kernel made too. `upgraded` says that torch,
        Triton or the driver has changed, after which an unshared change counts at once.
        """
        if abs(time - self.usual) < SAME_LEVEL:
            self.nights_moved = 0
        elif abs(time - shared - self.last) < SAME_LEVEL:
            self.nights_moved += 1
        else:
            self.nights_moved = 1
        self.last = time - shared
        nights_needed = 1 if upgraded and not shared else LASTING_NIGHTS
        if self.nights_moved < nights_needed:
            return False
        self.usual, self.last, self.nights_moved = time, time, 0
        return True


def _control_times(record: Record) -> dict[str, float]:
    """Return the log times of aten and of the copy, as far as the record has them."""
    times = {}
    if record.aten_time_us and 0 < record.aten_time_us < math.inf:
        times[ATEN] = math.log(record.aten_time_us)
    if record.copy_gbps and 0 < record.copy_gbps < math.inf:
        times[COPY] = -math.log(record.copy_gbps)  # the time of a fixed number of bytes
    return times


class Baseline:
    """A case's median time over its first unchanged nights, and the usual times of its controls."""

    def __init__(self, record: Record, machine: Machine, slowdown: float = 0.0) -> None:
        """Start from `record`, which is taken to be too slow by the log factor `slowdown`."""
        self._last = math.log(time_us(record)) - machine.level  # the latest night's time
        # Each sample is a time and its standard error.
        self._samples = [(self._last - slowdown, standard_error(record))]
        times = {role: time - machine.level for role, time in _control_times(record).items()}
        self._controls = {role: _Control(time, time) for role, time in times.items()}
        # The recent changes from the baseline that were judged neither slower nor faster.
        self.noise_changes = collections.deque([0.0], maxlen=20)

    def implied_levels(self, record: Record) -> dict[str, ImpliedLevel]:
        """Return the machine's level as the kernel's time and each control's time implies it.

        For the kernel, `expected` compares with last night and `alternative` with the baseline.
        For a control, `expected` compares with its usual time and `alternative` with last night.
        """
        time = math.log(time_us(record))
        baseline = statistics.median(sample for sample, _ in self._samples)
        levels = {KERNEL: ImpliedLevel(time - self._last, time - baseline)}
        for role, time in _control_times(record).items():
            if control := self._controls.get(role):
                levels[role] = ImpliedLevel(time - control.usual, time - control.last)
        return levels

    def change(self, record: Record, machine: Machine) -> TimeChange:
        """Return the change from the baseline to the record's times."""
        levels = self.implied_levels(record)
        kernel_change = levels[KERNEL].alternative - machine.level
        aten_change = 0.0
        if aten := levels.get(ATEN):
            # Take the smallest of three changes: from its usual time, from last night's, and from
            # what aten's other cases did tonight.
            aten_change = min(
                aten.expected - machine.level,
                aten.alternative - machine.level,
                aten.expected - machine.aten_level,
                key=abs,
            )
        baseline_error = statistics.median(error for _, error in self._samples)
        error = math.hypot(baseline_error, standard_error(record))
        return TimeChange(kernel_change, aten_change, error, time_us(record))

    def update(self, record: Record, machine: Machine, shared: float, upgraded: bool) -> None:
        """Take in tonight's times.

        `shared` is a change that the kernel and aten both made. If it lasts, it is put down to
        the machine, and the baseline moves by it.
        """
        self._last = math.log(time_us(record)) - machine.level
        for role, measured in _control_times(record).items():
            time = measured - machine.level
            control = self._controls.setdefault(role, _Control(time, time))
            has_settled = control.update(time, shared if role == ATEN else 0, upgraded)
            if has_settled and role == ATEN:
                self._samples = [(sample + shared, error) for sample, error in self._samples]

    def add_unchanged_night(self, record: Record) -> None:
        """Count tonight's time into the baseline, until that rests on enough nights."""
        if len(self._samples) < LASTING_NIGHTS:
            self._samples.append((self._last, standard_error(record)))

    def restart(self, record: Record) -> None:
        """Make tonight's time the baseline."""
        self._samples = [(self._last, standard_error(record))]

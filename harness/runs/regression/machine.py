"""How fast the machine itself is on each night, estimated from everything that was timed on it.

Kernels, aten and a memory copy are timed in the same rounds. Each of them may change by itself, so
the machine's level is the one that leaves the fewest changes unexplained. A level is the logarithm
of a time over the first night's: at 0.1, everything takes about 10% longer.

A *night* is one nightly run, and a time's *role* says which of those three it belongs to. A
kernel's *baseline* is the time that it is expected to take.
"""

import collections
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# The roles of the times in a latency record.
KERNEL = "kernel"
ATEN = "aten"
COPY = "copy"

SAME_LEVEL = 0.02  # levels that are closer than this count as equal

# The costs of the ways to explain a night. The cheapest explanation is chosen.
_NEW_LEVEL_COST = 0.9  # the machine is at a level that it has not had lately
_RECENT_LEVEL_COST = 0.1  # the machine is back at a recent level
_ROLE_COSTS = {KERNEL: 1.0, ATEN: 1.1, COPY: 1.15}  # all the times of one role have changed
_UNEDITED_KERNEL_COST = 1.3  # the kernels have changed, though their code has not
_RETURN_COST = 0.5  # the share of its role's cost for a time that returns to an earlier value


class ImpliedLevel(NamedTuple):
    """The machine's level as one time implies it, under two assumptions about that time."""

    # If a kernel takes what it took last night, or aten or the copy what it usually does.
    expected: float
    # If a kernel is at its baseline, or aten or the copy at last night's time.
    alternative: float


Levels = Mapping[str, Sequence[ImpliedLevel]]  # by role


def _unexplained_share(implied: Sequence[ImpliedLevel], level: float) -> float:
    """Return the share of the times that must have changed by themselves, at this level.

    A time that has only gone back to an earlier value counts as `_RETURN_COST` of one.
    """
    costs = []
    for expected, alternative in implied:
        if abs(expected - level) < SAME_LEVEL:
            costs.append(0.0)
        else:
            costs.append(_RETURN_COST if abs(alternative - level) < SAME_LEVEL else 1.0)
    return statistics.fmean(costs)


def _both_medians(values: Sequence[float]) -> tuple[float, float]:
    return statistics.median_low(values), statistics.median_high(values)


class Machine:
    """The speed of one machine, updated night by night with `observe`."""

    def __init__(self) -> None:
        self.level = 0.0
        self.aten_level = 0.0  # it differs from `level` on a night when aten moves by itself
        self._recent_levels: collections.deque[float] = collections.deque([0.0], maxlen=8)
        self._first_levels = [0.0]

    @property
    def drift(self) -> float:
        """Tonight's level relative to that of the first nights."""
        if len(self._first_levels) < 3:
            return self.level
        return self.level - statistics.median(self._first_levels)

    def observe(self, implied: Levels, edited: bool) -> None:
        """Estimate tonight's level. `edited` says that the source or a library has changed.

        The candidates are last night's level and the median that each role's times imply. The one
        with the lowest `cost` is chosen, and then refined.
        """
        if not implied.get(ATEN):  # kernels alone cannot tell their change from the machine's
            self.aten_level = self.level
            return
        role_costs = _ROLE_COSTS if edited else {**_ROLE_COSTS, KERNEL: _UNEDITED_KERNEL_COST}

        def cost(level: float) -> float:
            """Return how implausible it is that the machine's speed is now at this level."""
            move = abs(level - self.level)
            if move < SAME_LEVEL:
                of_machine = 0.0
            elif any(abs(level - recent) < SAME_LEVEL for recent in self._recent_levels):
                of_machine = _RECENT_LEVEL_COST
            else:
                of_machine = _NEW_LEVEL_COST
            of_roles = sum(
                role_costs[role] * _unexplained_share(levels, level)
                for role, levels in implied.items()
            )
            # Of two levels that explain the times equally well, the nearer one costs less.
            return of_machine + move / 10 + of_roles

        candidates = [self.level]
        for levels in implied.values():
            for under_one_assumption in zip(*levels, strict=True):
                candidates += _both_medians(under_one_assumption)
        self.level = _refine(implied, min(candidates, key=cost))
        aten_medians = _both_medians([level.expected for level in implied[ATEN]])
        self.aten_level = min(aten_medians, key=lambda level: abs(level - self.level))
        self._recent_levels.append(self.level)
        if len(self._first_levels) < 3:
            self._first_levels.append(self.level)


def _refine(implied: Levels, rough: float) -> float:
    """Return a better estimate of the level, from the times that imply one near `rough`.

    The times are compared with their baselines and not with last night, so that neither noise nor a
    kernel's slow drift adds up over the nights.
    """
    estimates = []
    for role in (ATEN, COPY, KERNEL):
        levels = [x.alternative if role == KERNEL else x.expected for x in implied.get(role, ())]
        near = [level for level in levels if abs(level - rough) < SAME_LEVEL]
        if near and 2 * len(near) >= len(levels):
            estimates.append(statistics.median(near))
    if len(estimates) == 3:
        return statistics.median(estimates)
    return estimates[0] if estimates else rough

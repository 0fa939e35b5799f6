"""Faults that one call does not always show: races, and state that is kept between calls."""

import collections
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...model.case import Case
from ...model.faults import Kind, Outcome

_SEARCH_S = 60.0
_REPEATS, _REPEATS_S = 8, 2.0  # of a case alone, to tell whether it fails each time
_CONFIRMATIONS = 2  # of the earlier calls that it seems to take
_FATAL = (Kind.CRASH, Kind.HANG, Kind.OUT_OF_MEMORY)

# Starts a new process and makes the given calls; then tells, try by try, whether the case fails.
TriesAfter = Callable[[Iterable[Case]], Iterator[bool]]


class CallLog:
    """What each worker's process had judged when a case failed in it."""

    def __init__(self) -> None:
        self._judged: dict[int, list[Case]] = collections.defaultdict(list)
        self._before: dict[Case, tuple[list[Case], int]] = {}

    def note(self, worker: object, case: Case, outcome: Outcome, huge: bool) -> None:
        judged = self._judged[id(worker)]
        if outcome.faults:
            self._before[case] = (judged, len(judged))
        if any(map(outcome.fault, _FATAL)):
            self.forget(worker)
        elif not huge:  # too slow to make again
            judged.append(case)

    def forget(self, worker: object) -> None:
        self._judged.pop(id(worker), None)

    def before(self, case: Case) -> list[Case]:
        judged, count = self._before.get(case, ([], 0))
        return judged[:count]


def calls_needed(
    case: Case, before: Sequence[Case], tries_after: TriesAfter
) -> Sequence[Case] | None:
    """The fewest of `before` after which `case` fails in a new process; None if it is by chance."""
    tries = tries_after(())
    failures = [next(tries)]
    deadline = time.monotonic() + _REPEATS_S
    while len(failures) < _REPEATS and time.monotonic() < deadline:
        failures.append(next(tries))
    if any(failures):
        return () if all(failures) else None

    deadline = time.monotonic() + _SEARCH_S

    def fails_after(calls: Sequence[Case]) -> bool:
        return next(tries_after(itertools.takewhile(lambda _: time.monotonic() < deadline, calls)))

    same_op = tuple(other for other in before if other.op == case.op)
    same_shape = tuple(other for other in same_op if other.shape == case.shape)
    suspects = filter(None, dict.fromkeys([same_shape, same_op, tuple(before)]))
    needed = next(filter(fails_after, suspects), None)
    while needed and len(needed) > 1 and time.monotonic() < deadline:
        middle = len(needed) // 2
        if not (half := next(filter(fails_after, (needed[middle:], needed[:middle])), None)):
            break
        needed = half
    sure = needed and all(next(tries_after(needed)) for _ in range(_CONFIRMATIONS))
    return needed if sure else None

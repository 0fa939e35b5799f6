"""Faults that one call does not always show: races, and state that is kept between calls.

A repro script starts a new process. If a fault depends on earlier calls, the script must make
those calls too, so the calls of each worker are logged and then searched for the ones that matter.
"""

import collections
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...model.case import Case
from ...model.faults import Kind, Outcome

_SEARCH_S = 60.0  # the time limit of the search for the earlier calls that a fault needs
_REPEATS = 8  # how often a case is run alone, to tell whether it fails every time
_REPEATS_S = 2.0  # the time limit of those repeats
_CONFIRMATIONS = 2  # how often the fault must show again after the calls that were found
_ENDS_THE_PROCESS = (Kind.CRASH, Kind.HANG, Kind.OUT_OF_MEMORY)

# Starts a new process and makes the given calls; then yields, try by try, whether the case fails.
TriesAfter = Callable[[Iterable[Case]], Iterator[bool]]


class CallLog:
    """The cases that each worker's process had run when a case failed in it."""

    def __init__(self) -> None:
        self._by_worker: dict[int, list[Case]] = collections.defaultdict(list)
        # For each failing case, its worker's log and the length that the log then had.
        self._at_failure: dict[Case, tuple[list[Case], int]] = {}

    def add(self, worker: object, case: Case, outcome: Outcome, is_repeatable: bool) -> None:
        """Log a case that `worker` has run. Only if it `is_repeatable` may a script repeat it.

        A crash, a hang or a lack of memory ends the worker's process, and so starts a new log.
        """
        log = self._by_worker[id(worker)]
        if outcome.has_failed:
            self._at_failure[case] = (log, len(log))
        if any(map(outcome.fault, _ENDS_THE_PROCESS)):
            self.forget(worker)
        elif is_repeatable:
            log.append(case)

    def forget(self, worker: object) -> None:
        """Start a new log for a worker whose process has been replaced."""
        self._by_worker.pop(id(worker), None)

    def before(self, case: Case) -> list[Case]:
        """Return the cases that ran before this failing case, in its process."""
        log, length = self._at_failure.get(case, ([], 0))
        return log[:length]


def calls_needed(
    case: Case, before: Sequence[Case], tries_after: TriesAfter
) -> Sequence[Case] | None:
    """Return the fewest calls of `before` after which `case` fails in a new process.

    The result is empty if the case always fails by itself, and None if it fails by chance. The
    search tries the calls of the same op and shape, then of the same op, then all, and halves the
    first of those sets that shows the fault.
    """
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
    candidates = filter(None, dict.fromkeys([same_shape, same_op, tuple(before)]))
    needed = next(filter(fails_after, candidates), None)
    if needed is None:
        return None
    while len(needed) > 1 and time.monotonic() < deadline:
        middle = len(needed) // 2
        half = next(filter(fails_after, (needed[middle:], needed[:middle])), None)
        if half is None:
            break
        needed = half
    is_confirmed = all(next(tries_after(needed)) for _ in range(_CONFIRMATIONS))
    return needed if is_confirmed else None

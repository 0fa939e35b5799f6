"""Faults that take earlier calls to show, such as a cache whose key lacks the strides."""

import collections
import time
from collections.abc import Callable, Sequence

from ..cases.case import Case

_SEARCH_S = 20.0


class CallLog:
    """What each worker had judged when a case failed on it."""

    def __init__(self) -> None:
        self._judged: dict[int, list[Case]] = collections.defaultdict(list)
        self._before: dict[Case, tuple[list[Case], int]] = {}

    def note(self, worker: object, case: Case, failed: bool) -> None:
        judged = self._judged[id(worker)]
        if failed:
            self._before[case] = (judged, len(judged))
        judged.append(case)

    def forget(self, worker: object) -> None:
        self._judged.pop(id(worker), None)

    def before(self, case: Case) -> list[Case]:
        judged, count = self._before.get(case, ([], 0))
        return judged[:count]


def calls_needed(
    case: Case, before: Sequence[Case], fails_after: Callable[[Sequence[Case]], bool]
) -> Sequence[Case] | None:
    """The fewest of `before` after which `case` fails in a new process; None if it does not."""
    if fails_after(()):
        return ()
    deadline = time.monotonic() + _SEARCH_S
    same_op = tuple(other for other in before if other.op == case.op)
    same_shape = tuple(other for other in same_op if other.shape == case.shape)
    suspects = filter(None, dict.fromkeys([same_shape, same_op, tuple(before)]))
    needed = next(filter(fails_after, suspects), None)
    while needed and len(needed) > 1 and time.monotonic() < deadline:
        middle = len(needed) // 2
        if not (half := next(filter(fails_after, (needed[middle:], needed[:middle])), None)):
            break
        needed = half
    return needed

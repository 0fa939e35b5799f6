"""Bisection over a graph of commits, for many cases at once."""

import collections
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence, Set
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)


class Found(NamedTuple):
    commit: str
    or_skipped: tuple[str, ...]


class Search(Generic[K]):
    def __init__(
        self,
        parents: Mapping[str, Sequence[str]],
        is_worse: Callable[[str, str, Collection[K]], Mapping[K, bool]],
    ) -> None:
        """`parents` has the commits that may be to blame, each after its parents.

        `is_worse(good, commit, cases)` leaves out the cases that cannot be judged there.
        """
        self._is_worse = is_worse
        self._order = list(parents)
        self._lineage: dict[str, int] = {}  # a bit for the commit and for each ancestor
        for place, commit in enumerate(parents):
            self._lineage[commit] = 1 << place
            for parent in parents[commit]:
                self._lineage[commit] |= self._lineage.get(parent, 0)

    def culprits(self, good: str, bad: str, cases: Set[K]) -> Iterator[tuple[Found, Set[K]]]:
        """`cases` are worse at `bad`. One that is worse than at its culprit too has another."""
        left = self._lineage[bad] & ~self._lineage.get(good, 0)
        for found, own in self._narrow(good, bad, left, 0, cases):
            yield found, own
            if found.commit != bad:
                worse = self._is_worse(found.commit, bad, own)
                if still := {case for case in own if worse.get(case)}:
                    yield from self.culprits(found.commit, bad, still)

    def _commits(self, bits: int) -> list[str]:
        return [commit for place, commit in enumerate(self._order) if bits >> place & 1]

    def _narrow(
        self, good: str, bad: str, left: int, skipped: int, cases: Set[K]
    ) -> Iterator[tuple[Found, Set[K]]]:
        if not (untried := [commit for commit in self._commits(left & ~skipped) if commit != bad]):
            yield Found(bad, tuple(self._commits(left & skipped))), cases
            return
        half = left.bit_count() / 2
        middle = min(untried, key=lambda c: abs((self._lineage[c] & left).bit_count() - half))
        worse, groups = self._is_worse(good, middle, cases), collections.defaultdict(set)
        for case in cases:
            groups[worse.get(case)].add(case)
        before, itself = self._lineage[middle], 1 << self._order.index(middle)
        next_steps = {
            True: (middle, left & before, skipped),
            False: (bad, left & ~before, skipped),
            None: (bad, left, skipped | itself),
        }
        for answer, own in groups.items():
            yield from self._narrow(good, *next_steps[answer], own)

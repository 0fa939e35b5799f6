"""Bisection over a graph of commits, for many cases at once.

Cases stay together while they agree about a commit, so one checkout serves them all. A set of
commits is an integer with one bit for each.
"""

import collections
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence, Set
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class FirstBad(NamedTuple):
    commit: str
    or_skipped: tuple[str, ...]  # commits that could not be judged, and may be the first instead


class CommitSearch(Generic[Key]):
    """Finds the first commit at which each case is worse.

    Parameters:
        parents: The parents of each commit that may be to blame, with parents before children.
        is_worse: Called as `is_worse(good, commit, cases)`, it says of each case whether it is
            worse at `commit` than at `good`. It leaves out the cases that cannot be judged there.
    """

    def __init__(
        self,
        parents: Mapping[str, Sequence[str]],
        is_worse: Callable[[str, str, Collection[Key]], Mapping[Key, bool]],
    ) -> None:
        self._is_worse = is_worse
        self._order = list(parents)
        self._ancestry: dict[str, int] = {}  # each commit and its ancestors
        for index, commit in enumerate(parents):
            self._ancestry[commit] = 1 << index
            for parent in parents[commit]:
                self._ancestry[commit] |= self._ancestry.get(parent, 0)

    def culprits(self, good: str, bad: str, cases: Set[Key]) -> Iterator[tuple[FirstBad, Set[Key]]]:
        """Yield each commit to blame with its cases, all of which are worse at `bad`.

        A case that is worse at `bad` than at its first bad commit is searched again from there.
        """
        candidates = self._ancestry[bad] & ~self._ancestry.get(good, 0)
        for first, blamed in self._narrow(good, bad, candidates, 0, cases):
            yield first, blamed
            if first.commit != bad:
                worse = self._is_worse(first.commit, bad, blamed)
                if worse_again := {case for case in blamed if worse.get(case)}:
                    yield from self.culprits(first.commit, bad, worse_again)

    def _commits(self, bits: int) -> list[str]:
        """Return the commits in a bit set, parents first."""
        return [commit for index, commit in enumerate(self._order) if bits >> index & 1]

    def _narrow(
        self, good: str, bad: str, candidates: int, skipped: int, cases: Set[Key]
    ) -> Iterator[tuple[FirstBad, Set[Key]]]:
        """Yield the first bad commit of each group of cases, by bisecting `candidates`.

        This tries the commit that best halves them, and recurses for each group of cases that agree
        about it. `skipped` is the set of commits at which these cases could not be judged.
        """
        untried = [commit for commit in self._commits(candidates & ~skipped) if commit != bad]
        if not untried:
            yield FirstBad(bad, tuple(self._commits(candidates & skipped))), cases
            return
        half = candidates.bit_count() / 2
        middle = min(
            untried, key=lambda c: abs((self._ancestry[c] & candidates).bit_count() - half)
        )
        worse, groups = self._is_worse(good, middle, cases), collections.defaultdict(set)
        for case in cases:
            groups[worse.get(case)].add(case)
        up_to_middle = self._ancestry[middle]
        for is_worse, group in groups.items():
            if is_worse is None:
                with_middle = skipped | 1 << self._order.index(middle)
                yield from self._narrow(good, bad, candidates, with_middle, group)
            elif is_worse:
                yield from self._narrow(good, middle, candidates & up_to_middle, skipped, group)
            else:
                yield from self._narrow(good, bad, candidates & ~up_to_middle, skipped, group)

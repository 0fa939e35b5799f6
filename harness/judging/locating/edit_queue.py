"""The order in which edits are tried: by their own cost plus the prior of what they change."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .candidate_edits import Edit
from .suspects import Suspect

Work = Edit | Callable[[], Iterator[Edit]]  # an edit, or what makes some
_CHEAPEST_EDIT, _CHEAPEST_ADDITION = 1.0, 1.5
_UNREAD_PRIOR = 3.0  # of a variable that no suspect reads


class Candidate(NamedTuple):
    """An edit of a suspect. `cost` includes the prior."""

    cost: float
    suspect: Suspect
    edit: Edit

    @property
    def fix_cost(self) -> float:
        """Return the cost by which it is ranked if it is a fix. The prior then counts for half."""
        return (self.cost + self.edit.cost) / 2


class EditQueue:
    """The edits of all suspects. Each one's are made only when the cheapest could be next."""

    def __init__(self, suspects: Sequence[Suspect]) -> None:
        self._heap: list[tuple[float, int, Suspect, Work]] = []
        self._numbers, self._seen = itertools.count(), set[tuple[Suspect, str]]()
        # An added statement is as suspect as the most suspect reader of what it updates.
        self._priors: dict[tuple[Any, str], float] = {}
        lowest = {}
        for suspect in sorted(suspects, key=lambda x: -x.prior):
            function = suspect.statement.function
            lowest[function] = suspect.prior
            self._priors |= {(function, name): suspect.prior for name in suspect.statement.reads}
        for suspect in suspects:
            self._push(suspect.prior + _CHEAPEST_EDIT, suspect, suspect.edits)
            self._push(
                lowest[suspect.statement.function] + _CHEAPEST_ADDITION, suspect, suspect.additions
            )

    def _push(self, cost: float, suspect: Suspect, work: Work) -> None:
        heapq.heappush(self._heap, (cost, next(self._numbers), suspect, work))

    def _prior_of_addition(self, suspect: Suspect, edit: Edit) -> float:
        key = suspect.statement.function, edit.updated
        return self._priors.get(key, _UNREAD_PRIOR) if edit.updated else 0.0

    def pop(self, limit: float) -> Candidate | None:
        """Return the cheapest edit that is left, unless it costs more than `limit`."""
        while self._heap and self._heap[0][0] <= limit:
            cost, _, suspect, work = heapq.heappop(self._heap)
            if not isinstance(work, Edit):
                own_prior = suspect.prior
                for edit in work():
                    prior = own_prior if edit.old else self._prior_of_addition(suspect, edit)
                    self._push(prior + edit.cost, suspect, edit)
            elif (suspect, work.text) not in self._seen:
                self._seen.add((suspect, work.text))
                return Candidate(cost, suspect, work)
        return None

    def add_variants(self, near_miss: Candidate) -> None:
        """Add the edits that differ in one variable from one that nearly worked."""
        for edit in near_miss.suspect.editor.variants_of(near_miss.edit):
            self._push(near_miss.cost + edit.cost - near_miss.edit.cost, near_miss.suspect, edit)

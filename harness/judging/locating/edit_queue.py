"""The order in which edits of a failing kernel are tried, the cheapest first.

A suspect is a statement or a launch that may hold the bug. An edit's place in the order is the sum
of two penalties: its own cost, which grows with how much code it invents, and its suspect's
`search_penalty`, which is lower the more evidence points at that suspect. A fix is an edit with
which the failing case and others like it pass.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .statement_editor import Edit
from .suspects import Suspect

# An edit, or a function that generates edits once it reaches the front of the queue.
_Entry = Edit | Callable[[], Iterator[Edit]]
# The costs at which a suspect's edits, and the statements to add after it, are generated.
_CHEAPEST_EDIT, _CHEAPEST_ADDITION = 1.0, 1.5
_UNREAD_PENALTY = 3.0  # for an added statement whose variable no suspect reads


class Candidate(NamedTuple):
    """An edit of a suspect. `cost` includes the suspect's penalty."""

    cost: float
    suspect: Suspect
    edit: Edit

    @property
    def fix_cost(self) -> float:
        """Return the edit's own cost plus half of the suspect's penalty, which ranks fixes."""
        return (self.cost + self.edit.cost) / 2


class EditQueue:
    """A priority queue of all suspects' edits. It makes them only when they could be next."""

    def __init__(self, suspects: Sequence[Suspect]) -> None:
        self._heap: list[tuple[float, int, Suspect, _Entry]] = []
        self._numbers, self._seen = itertools.count(), set[tuple[Suspect, str]]()
        # An added statement gets the lowest penalty among the readers of the variable it updates.
        self._penalties: dict[tuple[Any, str], float] = {}
        lowest = {}
        for suspect in sorted(suspects, key=lambda x: -x.search_penalty):
            function = suspect.statement.function
            lowest[function] = suspect.search_penalty
            self._penalties |= {
                (function, name): suspect.search_penalty for name in suspect.statement.reads
            }
        for suspect in suspects:
            self._push(suspect.search_penalty + _CHEAPEST_EDIT, suspect, suspect.edits)
            self._push(
                lowest[suspect.statement.function] + _CHEAPEST_ADDITION, suspect, suspect.additions
            )

    def _push(self, cost: float, suspect: Suspect, entry: _Entry) -> None:
        heapq.heappush(self._heap, (cost, next(self._numbers), suspect, entry))

    def _addition_penalty(self, suspect: Suspect, edit: Edit) -> float:
        """Return the penalty for an edit that adds a statement after `suspect`.

        `edit.updated` is the variable that the statement updates. With none, there is no penalty.
        """
        key = suspect.statement.function, edit.updated
        return self._penalties.get(key, _UNREAD_PENALTY) if edit.updated else 0.0

    def pop(self, limit: float) -> Candidate | None:
        """Remove and return the cheapest untried edit, or None if none costs at most `limit`."""
        while self._heap and self._heap[0][0] <= limit:
            cost, _, suspect, entry = heapq.heappop(self._heap)
            if not isinstance(entry, Edit):
                suspect_penalty = suspect.search_penalty
                for edit in entry():
                    # `old` is the text that the edit replaces, and is empty if it adds a statement.
                    penalty = suspect_penalty if edit.old else self._addition_penalty(suspect, edit)
                    self._push(penalty + edit.cost, suspect, edit)
            elif (suspect, entry.text) not in self._seen:
                self._seen.add((suspect, entry.text))
                return Candidate(cost, suspect, entry)
        return None

    def add_variants(self, near_miss: Candidate) -> None:
        """Add the edits that differ in one variable from one that nearly worked."""
        for edit in near_miss.suspect.editor.variants_of(near_miss.edit):
            self._push(near_miss.cost + edit.cost - near_miss.edit.cost, near_miss.suspect, edit)

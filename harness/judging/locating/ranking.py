"""Putting the lines that may cause a fault in order, and deciding whether the first is certain.

The lines come from two places. Rules that read the record of the failing call give clues (a line
and a reason). The `Search` gives suspects (statements and launches), some with a fix: an edit that
makes the failing case and others pass. Lines are sorted by `doubt`, a score that is lower the
likelier the line is the cause. A clue that is a "fact" is reported as the cause, not as a guess.
"""

from collections.abc import Sequence

from .editing import RIVAL_MARGIN, Search
from .evidence import Clue
from .suspects import Suspect

# The doubt of a rule's clue about a line that is not among the suspects, such as a launch.
_DOUBT_OF_OTHER_CLUE = -5.0
_DOUBT_IF_NO_EDIT_WORKS = -7.0  # its doubt if the search had time to try all of its edits
_MOST_COST_OF_A_FACT = 4.5  # a costlier (larger) edit may only make up for a fault elsewhere


def _of_a_fix(search: Search, suspect: Suspect) -> Clue:
    """Return the clue of a fix. It is a fact if no other line has one nearly as simple."""
    assert suspect.fix
    rivals = (other for other in search.suspects if other.fix and other is not suspect)
    is_alone = all(rival.doubt > suspect.doubt + RIVAL_MARGIN for rival in rivals)
    is_fact = is_alone and search.has_tried_rivals and not suspect.leaves_unused
    is_fact &= not suspect.is_fix_movable and suspect.fix.cost <= _MOST_COST_OF_A_FACT
    others = "1 other" if suspect.other_cases == 1 else f"{suspect.other_cases} others"
    why = f"{suspect.fix}, this case and {others} pass"
    if suspect.clue and not suspect.clue_rank:
        why = f"{suspect.clue.why}; {why}"
    return Clue(suspect.fix.line, why, is_fact=is_fact)


def ranked(search: Search, clues: Sequence[Clue]) -> list[Clue]:
    """Return the clues of the search and those of the rules, the likeliest first.

    If the first clue is a fact, only the lines that have a fix are kept.
    """
    scored = [
        (suspect.doubt, clue)
        for suspect in search.suspects
        if (clue := _of_a_fix(search, suspect) if suspect.fix else suspect.reason())
    ]
    doubt = _DOUBT_IF_NO_EDIT_WORKS if search.has_tried_rivals else _DOUBT_OF_OTHER_CLUE
    for rank, clue in enumerate(clues):
        if not (clue.is_guess or any(x.contains(clue) for x in search.suspects)):
            scored.append((doubt + rank / 2, clue))
    scored.sort(key=lambda pair: pair[0])
    if scored and scored[0][1].is_fact:
        scored = scored[: sum(bool(suspect.fix) for suspect in search.suspects)]
    return [clue for _, clue in scored] or list(clues)

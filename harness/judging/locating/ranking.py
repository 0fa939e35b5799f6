"""Putting the lines that may cause a fault in order, and deciding whether the first is certain.

The lines come from two places. Rules that read the trace of the failing call blame some lines. The
`EditSearch` gives suspects (statements and launches), some with a fix: an edit that makes the
failing case and others pass. Lines are sorted by a score that is lower the likelier the line is the
cause. A line that is certain is reported as the cause, and any other as a guess.
"""

from collections.abc import Sequence

from .editing import RIVAL_MARGIN, EditSearch
from .evidence import BlamedLine
from .suspects import Suspect

# The score of a line that a rule blames but that is not among the suspects, such as a launch.
_SCORE_OF_OTHER_LINE = -5.0
_SCORE_IF_NO_EDIT_WORKS = -7.0  # its score if the search had time to try all edits
_MAX_CERTAIN_FIX_COST = 4.5  # a costlier (larger) edit may only make up for a bug elsewhere


def _blame_fixed_line(search: EditSearch, suspect: Suspect) -> BlamedLine:
    """Return the line of a suspect's fix. It is certain if no other fix is nearly as simple.

    To be certain, the fix must also be cheap, leave no variable unused, and work on no other line.
    """
    assert suspect.fix
    rivals = (other for other in search.suspects if other.fix and other is not suspect)
    has_no_close_rival = all(
        rival.rank_score > suspect.rank_score + RIVAL_MARGIN for rival in rivals
    )
    is_certain = has_no_close_rival and search.has_tried_rivals and not suspect.leaves_unused
    is_certain &= not suspect.is_fix_movable and suspect.fix.cost <= _MAX_CERTAIN_FIX_COST
    others = "1 other" if suspect.other_cases == 1 else f"{suspect.other_cases} others"
    why = f"{suspect.fix}, this case and {others} pass"
    if suspect.blamed and not suspect.blame_rank:  # the rules blame this line first, too
        why = f"{suspect.blamed.why}; {why}"
    return BlamedLine(suspect.fix.line, why, is_certain=is_certain)


def ranked(search: EditSearch, blamed_lines: Sequence[BlamedLine]) -> list[BlamedLine]:
    """Return the lines that the search blames and those that the rules do, the likeliest first.

    If the first line is certain, only the lines that have a fix are kept. If no line gets a score,
    `blamed_lines` is returned as it is.
    """
    scored = [
        (suspect.rank_score, blamed)
        for suspect in search.suspects
        if (blamed := _blame_fixed_line(search, suspect) if suspect.fix else suspect.reason())
    ]
    # `has_tried_rivals`: all the edits that cost about as much as the best fix have been tried.
    other_line_score = _SCORE_IF_NO_EDIT_WORKS if search.has_tried_rivals else _SCORE_OF_OTHER_LINE
    for rank, blamed in enumerate(blamed_lines):
        # A line `is_guess` if nothing in the trace points at it in particular.
        if not (blamed.is_guess or any(x.contains(blamed) for x in search.suspects)):
            scored.append((other_line_score + rank / 2, blamed))
    scored.sort(key=lambda pair: pair[0])
    if scored and scored[0][1].is_certain:
        scored = scored[: sum(bool(suspect.fix) for suspect in search.suspects)]
    return [blamed for _, blamed in scored] or list(blamed_lines)

"""Trying small edits of a kernel. One that makes the failing case pass names a line."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from ...devices.triton_internals.interpreting.tape import Line, Tape
from ..checks.guards import HUGE, NAN
from ..problem import Problem
from .attempt import Attempt, trying
from .evidence import Clue, Clues
from .slips import Edit, edits_of

PERHAPS = "perhaps this: "
_MOST_FOUND = 2


def _edits(tape: Tape) -> Iterator[Edit]:
    for function in tape.functions:
        named = next((x.named for x in tape.launches if x.kernel == function.__name__), {})
        own = (name for name in function.__code__.co_varnames if not name.isupper())
        yield from edits_of(function, [name for name in own if type(named.get(name)) is int])


def _fixes(edit: Edit, attempt: Attempt, others: Sequence[Problem], deadline: float) -> bool:
    """On two sets of values and with two poisons; and on `others`, since a case can be so small
    that a wrong edit passes it."""
    calls = [(attempt.problem, NAN), (attempt.problem.reseeded, HUGE), *((x, NAN) for x in others)]
    with contextlib.suppress(Exception), trying(deadline, edited={edit.function: edit.applied()}):
        return all(
            time.monotonic() < deadline and Attempt(attempt.subject, *call).passed for call in calls
        )
    return False


def by_editing(
    tape: Tape,
    attempt: Attempt,
    others: Sequence[Problem],
    suspects: Sequence[Line],
    deadline: float,
) -> Clues:
    """The plainest edits are tried first, and of those the ones on `suspects`."""
    ran = {each.at[:2] for each in tape.operations}
    places = {line[:2]: place for place, line in reversed(list(enumerate(suspects)))}
    edits = [edit for edit in _edits(tape) if edit.at[:2] in ran or edit.rank == 0]
    found: list[Edit] = []
    for edit in sorted(edits, key=lambda edit: (edit.rank, places.get(edit.at[:2], len(suspects)))):
        enough = len(found) == _MOST_FOUND or (found and edit.rank > found[0].rank)
        if enough or time.monotonic() > deadline:
            return
        if all(edit.at != each.at for each in found) and _fixes(edit, attempt, others, deadline):
            found.append(edit)
            yield Clue(edit.at, f"{PERHAPS}{edit}")

"""Trying small edits of a kernel. An edit that makes the failing case pass points at a line."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from ...devices.triton_internals.interpreting.overrides import Overrides
from ...devices.triton_internals.interpreting.tape import Line, Tape
from ..checks.guards import HUGE, NAN
from ..problem import Problem
from .candidate_edits import Edit, EditRank, edits_of
from .evidence import Clue, Clues
from .rerun import Rerun, trying

_MOST_FIXES = 2


def _candidates(tape: Tape) -> Iterator[Edit]:
    """Yield the candidate edits of every kernel and helper that ran."""
    for function in tape.functions:
        launches = (launch for launch in tape.launches if launch.kernel == function.__name__)
        arguments = next((launch.arguments for launch in launches), {})
        integers = [
            name
            for name in function.__code__.co_varnames
            if not name.isupper() and type(arguments.get(name)) is int
        ]
        yield from edits_of(function, integers)


def _is_a_fix(edit: Edit, rerun: Rerun, others: Sequence[Problem], deadline: float) -> bool:
    """Return whether the edited kernel passes the case on two sets of values, and the `others`.

    The others are needed because a case can be so small that a wrong edit passes it.
    """
    calls = [(rerun.problem, NAN), (rerun.problem.reseeded, HUGE), *((x, NAN) for x in others)]
    with (
        contextlib.suppress(Exception),
        trying(Overrides({edit.function: edit.applied()}), deadline),
    ):
        return all(
            time.monotonic() < deadline and Rerun(rerun.subject, *call).passed for call in calls
        )
    return False


def by_editing(
    tape: Tape, rerun: Rerun, others: Sequence[Problem], suspects: Sequence[Line], deadline: float
) -> Clues:
    """Yield up to two edits that fix the case, on different lines.

    The simplest edits are tried first, and among those the ones on the `suspects`' lines.
    """
    lines_run = {operation.line.position for operation in tape.operations}
    suspicion: dict[tuple[str, int], int] = {}
    for index, line in enumerate(suspects):
        suspicion.setdefault(line.position, index)
    edits = [
        edit
        for edit in _candidates(tape)
        if edit.line.position in lines_run or edit.rank is EditRank.REMOVES
    ]
    edits.sort(key=lambda edit: (edit.rank, suspicion.get(edit.line.position, len(suspects))))
    fixes: list[Edit] = []
    for edit in edits:
        has_enough = len(fixes) == _MOST_FIXES or (fixes and edit.rank > fixes[0].rank)
        if has_enough or time.monotonic() > deadline:
            return
        if all(edit.line != fix.line for fix in fixes) and _is_a_fix(edit, rerun, others, deadline):
            fixes.append(edit)
            yield Clue(edit.line, f"perhaps this: {edit}", is_edit=True)

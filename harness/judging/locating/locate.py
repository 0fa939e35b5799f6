"""Finding the likeliest lines of a fault: its case is run on a tape, and then with small edits."""

import itertools
import linecache
import re
import time
from collections.abc import Iterable, Sequence

from ...devices.triton_internals.interpreting.hints import Hints
from ...devices.triton_internals.interpreting.tape import Tape
from ...model.case import Case
from ...model.faults import Fault, FaultClass, Kind
from ...model.header import GUESS, Place
from ..checks.calls import Subject
from ..checks.guards import HUGE, NAN
from ..problem import problem_of
from . import arithmetic, draws, inputs, memory
from .editing import by_editing
from .evidence import Clue, Clues, TapeEvidence, launch_line
from .refusals import refusal_clues
from .rerun import Rerun

Located = tuple[tuple[Place, ...], str]  # the places, and the reason if there are none
_SECONDS = 4.0  # for locating one fault
_MOST_CLUES = 12
_MOST_PLACES = 3
_MOST_OTHER_ELEMENTS = 2**14  # of a second case, on which an edit is also tried
_ROUNDING = 0.25  # a larger error, as a share of the result, is not put down to precision


def _from_the_tape(tape: Tape, rerun: Rerun, kind: str) -> Clues:
    """Yield the clues of each rule that suits the fault's `kind`, the surest rules first."""
    evidence = TapeEvidence(tape, rerun.wrong.addresses)
    kinds = {kind, *(fault.kind for fault in rerun.faults)}
    if rerun.problem.case.layouts:
        yield from memory.ignored_strides(evidence)
    if rerun.raced:
        yield from memory.races(evidence)
    if Kind.STRAY_WRITE in kinds:
        yield from memory.stray_writes(evidence)
    if Kind.INPUT_CHANGED in kinds:
        changes = rerun.problem.contract.effects.changes
        read_only = [x for index, x in enumerate(rerun.caller.tensors) if index not in changes]
        yield from memory.stores_into(evidence, read_only)
    if kind == Kind.UNWRITTEN:
        yield from memory.unwritten(evidence)
    if kind == Kind.MASKED_LOAD:
        yield from memory.masked_loads(evidence)
    yield from memory.stray_reads(evidence)
    if kind == Kind.NON_FINITE:
        yield from arithmetic.non_finite(evidence)
    if kind in (Kind.REPEATS, Kind.SEEDING):
        yield from draws.random_bits(evidence)
    if kind in (Kind.DISTRIBUTION, Kind.ZERO_DRAW):
        yield from draws.transform(evidence)
    if rerun.wrong.result:
        yield from inputs.never_loaded(evidence)
    if kind == Kind.WRONG_VALUE and rerun.wrong.error < _ROUNDING:
        yield from arithmetic.lost_precision(evidence, rerun.wrong.dtype, rerun.wrong.error)
    if kind == Kind.WRONG_VALUE:
        yield from inputs.against_the_reference(evidence, rerun)
    if Kind.UNWRITTEN in kinds - {kind}:
        yield from memory.unwritten(evidence)
    yield from evidence.last_store()


def _places(clues: Iterable[Clue]) -> tuple[Place, ...]:
    """Return the first few lines among the clues. Guesses are left out if there is anything else.

    A line keeps its first clue. If that is an edit, the tape's first clue is shown before it.
    """
    by_position: dict[tuple[str, int], list[Clue]] = {}
    for clue in clues:
        kept = by_position.setdefault(clue.line.position, [])
        if not kept or (kept[0].is_edit and not clue.is_guess):
            kept.insert(0, clue)
    groups = list(by_position.values())
    places = []
    for kept in ([kept for kept in groups if not kept[0].is_guess] or groups)[:_MOST_PLACES]:
        line, why = kept[-1].line, "; ".join(clue.why for clue in kept)
        source = linecache.getline(*line.position).strip()[:200]
        certain, clue_pattern = not kept[0].is_guess, re.sub(r"[\d,]+", "", why)
        places.append(Place(*line, why if certain else GUESS + why, source, certain, clue_pattern))
    return tuple(places)


def locate(subject: Subject, case: Case, fault: Fault, unshrunk: Sequence[Case]) -> Located:
    """Return up to three lines that may cause `fault`, the likeliest first.

    Parameters:
        subject: The faulty function, which must run in the interpreter.
        case: A small case that shows the fault.
        fault: The fault to explain.
        unshrunk: Larger cases that fail for the same cause. An edit must fix one of them too.
    """
    began = time.monotonic()
    deadline = began + _SECONDS
    problem = problem_of(subject.spec, case, subject.adapter, keep=True)
    with Hints() as hints:
        rerun = Rerun(subject, problem, NAN, tape := Tape(deadline))
        if rerun.passed and rerun.oracle:
            rerun = Rerun(subject, problem.reseeded, HUGE, tape := Tape(deadline))
    rerun_s = time.monotonic() - began  # the last try of an edit may take as long
    if tape.is_cut_short:
        return (), f"not found: the case takes the interpreter over {_SECONDS:g} s"
    if fault.kind == Kind.FALSE_HINT and hints.false_hint_line:
        return _places([Clue(hints.false_hint_line, "the values here break this hint")]), ""
    kinds = {new_fault.kind for new_fault in rerun.faults}
    if rerun.ended and kinds and Kind.STRAY_WRITE not in kinds:
        return _places(refusal_clues(tape, rerun, deadline)), ""
    if not tape.launches:
        return (), ""
    if fault.kind.fault_class is FaultClass.CONTRACT or fault.kind == Kind.OUTPUT_REUSED:
        line = launch_line(tape.launches[-1])
        return _places([Clue(line, "the host code round this launch", is_guess=True)]), ""
    if not kinds and rerun.ended:
        return (), f"not found: {rerun.ended.outcome.reason}"
    if not kinds and rerun.oracle:
        return (), "not found: one call in the interpreter is right"
    clues = []
    for clue in itertools.islice(_from_the_tape(tape, rerun, fault.kind), _MOST_CLUES):
        clues.append(clue)
        if time.monotonic() > deadline:
            break
    # Any edit that spoils every value would pass a case whose answer is NaN.
    if kinds and not rerun.raced and not any(clue.drops_nan for clue in clues):
        others = [
            problem_of(subject.spec, other, subject.adapter, keep=True)
            for other in unshrunk
            if other != case and subject.spec.inputs.elements(other) <= _MOST_OTHER_ELEMENTS
        ]
        suspects = [clue.line for clue in clues]
        clues = [*by_editing(tape, rerun, others[:1], suspects, deadline - rerun_s), *clues]
    return _places(clues), ""

"""One failing case, run again on a tape and then with small edits, to name its likeliest lines."""

import itertools
import linecache
import time
from collections.abc import Iterable, Sequence

from ...devices.triton_internals.interpreting.state import STATE
from ...devices.triton_internals.interpreting.tape import Line, Tape
from ...model.case import Case
from ...model.faults import KINDS, Fault, Kind
from ...model.header import GUESS, Place
from ..checks.calls import Subject
from ..checks.guards import HUGE, NAN
from ..problem import problem_of
from . import arithmetic, draws, inputs, memory
from .attempt import Attempt
from .editing import PERHAPS, by_editing
from .evidence import Clue, Clues, Evidence, launch_line
from .refusals import refusal

Located = tuple[tuple[Place, ...], str]  # or why there is none
_SECONDS, _MOST_CLUES, _MOST_PLACES = 4.0, 12, 3
_MOST_OTHER = 2**14  # elements of a second case on which an edit is tried
_ROUNDING = 0.25  # a larger error, as a share of the result, is not put down to precision


def _from_the_tape(tape: Tape, attempt: Attempt, kind: str) -> Clues:
    evidence = Evidence(tape, attempt.wrong.addresses)
    kinds = {kind, *(fault.kind for fault in attempt.faults)}
    if attempt.problem.case.layouts:
        yield from memory.ignored_strides(evidence)
    if attempt.raced:
        yield from memory.races(evidence)
    if Kind.STRAY_WRITE in kinds:
        yield from memory.stray_writes(evidence)
    if Kind.INPUT_CHANGED in kinds:
        changes = attempt.problem.contract.effects.changes
        kept = [x for at, x in enumerate(attempt.trial.tensors) if at not in changes]
        yield from memory.stores_into(evidence, kept)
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
    if attempt.wrong.result:
        yield from inputs.never_loaded(evidence)
    if kind == Kind.WRONG_VALUE and attempt.wrong.error < _ROUNDING:
        yield from arithmetic.lost_precision(evidence, attempt.wrong.dtype, attempt.wrong.error)
    if kind == Kind.WRONG_VALUE:
        yield from inputs.against_the_reference(evidence, attempt)
    if Kind.UNWRITTEN in kinds - {kind}:
        yield from memory.unwritten(evidence)
    yield from evidence.last_store()


def _places(clues: Iterable[Clue]) -> tuple[Place, ...]:
    """Each line has its first reason, and beside an edit the tape's. Guesses are a last resort."""
    reasons: dict[Line, list[str]] = {}
    for at, why, _ in clues:
        own = reasons.setdefault(next((seen for seen in reasons if seen[:2] == at[:2]), at), [])
        if not own or (own[0].startswith(PERHAPS) and not why.startswith(GUESS)):
            own.insert(0, why)
    places = [
        Place(*at, "; ".join(own), linecache.getline(at.file, at.line).strip()[:200])
        for at, own in reasons.items()
    ]
    return tuple(([place for place in places if not place.is_guess] or places)[:_MOST_PLACES])


def locate(subject: Subject, case: Case, fault: Fault, unshrunk: Sequence[Case]) -> Located:
    """`unshrunk` are cases that fail for the same cause."""
    deadline = time.monotonic() + _SECONDS
    problem = problem_of(subject.spec, case, subject.adapter, keep=True)
    STATE.false_hint = ""
    attempt = Attempt(subject, problem, NAN, tape := Tape(deadline))
    if attempt.passed and attempt.oracle:
        attempt = Attempt(subject, problem.reseeded, HUGE, tape := Tape(deadline))
    taken_s = time.monotonic() - deadline + _SECONDS  # an edit's last try may take as long
    if tape.is_cut_short:
        return (), f"not found: the case takes the interpreter over {_SECONDS:g} s"
    if fault.kind == Kind.FALSE_HINT and STATE.false_hint:
        return _places([Clue(STATE.false_hint_at, "the values here break this hint")]), ""
    kinds = {each.kind for each in attempt.faults}
    if attempt.ended and kinds and Kind.STRAY_WRITE not in kinds:
        return _places(refusal(tape, attempt, deadline)), ""
    if not tape.launches:
        return (), ""
    if KINDS[fault.kind][0] == "contract" or fault.kind == Kind.OUTPUT_REUSED:
        at = launch_line(tape.launches[-1])
        return _places([Clue(at, f"{GUESS}the host code round this launch")]), ""
    if not kinds and attempt.ended:
        return (), f"not found: {attempt.ended.outcome.reason}"
    if not kinds and attempt.oracle:
        return (), "not found: one call in the interpreter is right"
    clues = []
    for clue in itertools.islice(_from_the_tape(tape, attempt, fault.kind), _MOST_CLUES):
        clues.append(clue)
        if time.monotonic() > deadline:
            break
    # Any edit that spoils every value would pass a case whose answer is NaN.
    if kinds and not attempt.raced and not any(clue.drops_nan for clue in clues):
        small = (
            c for c in unshrunk if c != case and subject.spec.inputs.elements(c) <= _MOST_OTHER
        )
        others = [problem_of(subject.spec, c, subject.adapter, keep=True) for c in small][:1]
        clues[:0] = list(
            by_editing(tape, attempt, others, [c.at for c in clues], deadline - taken_s)
        )
    return _places(clues), ""

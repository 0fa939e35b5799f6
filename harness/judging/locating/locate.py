"""Finding the source lines that most likely cause a fault.

First the failing case is run again in Triton's interpreter (a `Rerun`), while a `Tape` records
every operation. Rules read that tape and yield clues: lines, each with the reason to suspect it.
Then small edits of the kernels are tried, to see whether one makes the case pass.

A `FunctionUnderTest` is the function under test, with its op and device. A `PreparedCase` is one
case with its tensors, and with what the reference does on them (its `contract`). An oracle says
whether a result's values are right.
"""

import contextlib
import itertools
import linecache
import re
import time
from collections.abc import Iterable, Sequence

from ...devices.triton_internals.interpreting.hints import Hints
from ...devices.triton_internals.interpreting.tape import Tape
from ...inputs.bits import holds, same_bits
from ...model.case import PROMISES, Case
from ...model.faults import Fault, FaultClass, Kind, Place
from ...model.header import GUESS
from ..checks.calls import FunctionUnderTest
from ..checks.guards import HUGE, NAN
from ..invariants.judge import judge_invariant, problems_of
from . import arithmetic, draws, inputs, memory
from .editing import Search
from .evidence import Clue, Clues, TapeEvidence, launch_line
from .ranking import ranked
from .refusals import refusal_clues
from .rerun import Rerun

Located = tuple[tuple[Place, ...], str]  # the places, and the reason if there are none
_SEARCH_S, _HURRIED_SEARCH_S = 7.0, 2.0  # of CPU time, for trying edits
_TAPE_S = 4.0  # of CPU time, for running the case on a tape and reading that
_MOST_CLUES = 12
_MOST_PLACES = 3
_SLIGHT = 1e-3  # below this share of the result, an error may well come from a step that rounds
_ROUNDING = 0.25  # a larger error, as a share of the result, is not put down to precision


def _stores_into_inputs(evidence: TapeEvidence, rerun: Rerun) -> Clues:
    """Yield each store into an input that the call may not change."""
    return memory.stores_into(evidence, [rerun.caller.tensors[i] for i in rerun.read_only])


def _from_the_tape(tape: Tape, rerun: Rerun, kind: str) -> Clues:
    """Yield the clues of each rule that suits the fault's `kind`, the surest rules first."""
    evidence = TapeEvidence(tape, rerun.wrong.addresses)
    kinds = {kind, *(fault.kind for fault in rerun.faults)}
    if rerun.prepared.case.layouts:
        yield from memory.ignored_strides(evidence)
    if rerun.is_second_backward:
        yield from memory.overwritten_operands(evidence)
    if rerun.raced:
        yield from memory.races(evidence)
    if Kind.STRAY_WRITE in kinds:
        yield from memory.stray_writes(evidence)
    if Kind.INPUT_CHANGED in kinds:
        yield from _stores_into_inputs(evidence, rerun)
    if kind == Kind.UNWRITTEN:
        yield from memory.unwritten(evidence)
    if kind == Kind.MASKED_LOAD:
        yield from memory.masked_loads(evidence)
    yield from memory.stray_reads(evidence)
    unwritten_reads = list(memory.unwritten_reads(evidence, rerun.poison.fresh))
    yield from unwritten_reads
    if kind == Kind.NON_FINITE and not unwritten_reads:
        is_private = rerun.under_test.spec.hides_values(rerun.prepared.case)
        yield from arithmetic.non_finite(evidence, rerun.wrong.lacks_nan, is_private)
    if kind in (Kind.REPEATS, Kind.SEEDING):
        yield from draws.random_bits(evidence)
    if kind in (Kind.DISTRIBUTION, Kind.ZERO_DRAW):
        yield from draws.transform(evidence)
    mismatches = list(inputs.mismatches(evidence, rerun)) if kind == Kind.WRONG_VALUE else []
    yield from inputs.discarded(evidence, mismatches)
    if rerun.wrong.result:
        yield from inputs.never_loaded(evidence, rerun)
    if kind == Kind.WRONG_VALUE and rerun.wrong.error < _ROUNDING:
        yield from arithmetic.lost_precision(evidence, rerun.wrong.dtype, rerun.wrong.error)
    yield from inputs.against_the_reference(evidence, mismatches)
    if Kind.UNWRITTEN in kinds - {kind}:
        yield from memory.unwritten(evidence)
    yield from evidence.last_store()


def _places(clues: Iterable[Clue]) -> Located:
    """Return the clues' first few distinct lines, or the reason why there are none.

    Every line is marked as a guess, except the first if its clue is certain (`is_fact`).
    """
    by_position: dict[tuple[str, int], Clue] = {}
    for clue in clues:
        by_position.setdefault(clue.line.position, clue)
    places: list[Place] = []
    for clue in itertools.islice(by_position.values(), _MOST_PLACES):
        source = linecache.getline(*clue.line.position).strip()[:200]
        certain, pattern = clue.is_fact and not places, re.sub(r"[\d,]+", "", clue.why)
        why = clue.why if certain else GUESS + clue.why
        places.append(Place(*clue.line, why, source, certain, pattern))
    return tuple(places), "" if places else "not found: no line of the implementation's is involved"


def _ignored_argument(tape: Tape, rerun: Rerun) -> str:
    """Return the name of an argument that the op should write but ignores, or "" if there is none.

    An argument is ignored if no kernel is given it, and it is unchanged after the call.
    """
    prepared, tensors = rerun.prepared, rerun.caller.tensors
    given = {
        x.untyped_storage().data_ptr()
        for launch in tape.launches
        for argument in launch.arguments.values()
        if hasattr(x := getattr(argument, "base", argument), "untyped_storage")
    }
    for index in prepared.contract.effects.changes if rerun.report else ():
        argument, tensor = prepared.call.tensors[index], tensors[index]
        if tensor.numel() and tensor.untyped_storage().data_ptr() not in given:
            is_unchanged = (
                same_bits(tensor, prepared.values[index])
                if argument.values
                else bool(holds(tensor, NAN.around).all())
            )
            if is_unchanged and rerun.wrong.result in ("", prepared.changed_name(index)):
                return argument.name
    return ""


def _failing_run(under_test: FunctionUnderTest, case: Case, deadline: float) -> tuple[Rerun, Tape]:
    """Run the case again, and return the first call that fails, or else the last, with its tape.

    A case that tests an invariant can consist of several calls. If an ordinary case passes, it is
    tried once more on other values, with a huge number instead of NaN in the memory around them.
    """
    for prepared in problems_of(under_test, case):
        rerun = Rerun(under_test, prepared, NAN, tape := Tape(deadline))
        if not rerun.passed:
            break
    if rerun.passed and rerun.oracle and not case.invariant:
        rerun = Rerun(under_test, prepared.reseeded, HUGE, tape := Tape(deadline))
    return rerun, tape


def locate(
    under_test: FunctionUnderTest,
    case: Case,
    fault: Fault,
    unshrunk: Sequence[Case],
    is_hurried: bool = False,
) -> Located:
    """Return up to three lines that may cause `fault`, the likeliest first.

    The second result is "" if there are lines, and otherwise the reason why none was found.

    Parameters:
        under_test: The faulty function, which must run in the interpreter.
        case: A small case that shows the fault.
        fault: The fault to explain.
        unshrunk: Larger cases that fail for the same cause. An edit must fix those too.
        is_hurried: Whether edits get less time.
    """
    # When a promise such as determinism is broken, there is no wrong element to follow back.
    if case.invariant in PROMISES:
        seen = judge_invariant(under_test, case).fault(fault.kind)
        return (
            (seen.where, "")
            if seen and seen.where
            else ((), "not found: the interpreter shows no Triton kernel that causes it")
        )
    deadline = time.thread_time() + _TAPE_S
    with Hints() as hints:
        rerun, tape = _failing_run(under_test, case, deadline)
    if tape.is_cut_short:
        return (), f"not found: the case takes the interpreter over {_TAPE_S:g} s"
    if fault.kind == Kind.FALSE_HINT and (line := hints.false_hint_line):
        return _places([Clue(line, "the values here break this hint", is_fact=True)])
    kinds = {new_fault.kind for new_fault in rerun.faults}
    if rerun.ended and kinds and Kind.STRAY_WRITE not in kinds:
        return _places(refusal_clues(tape, rerun, deadline))
    if kinds and (name := _ignored_argument(tape, rerun)):
        return (), f"host code ignores `{name}`: no kernel is given it, and nothing else writes it"
    if not kinds and rerun.ended:
        return (), f"not found: {rerun.ended.outcome.reason}"
    if not tape.launches:
        return (), "host code, or an op that it calls: no Triton kernel runs in this case"
    if fault.kind == Kind.INPUT_CHANGED and fault.kind in kinds and rerun.read_only:
        stores = _stores_into_inputs(TapeEvidence(tape, rerun.wrong.addresses), rerun)
        if next(stores, None) is None:
            return (), "host code, or an op that it calls: no Triton kernel writes to the input"
    if fault.kind.fault_class is FaultClass.CONTRACT or fault.kind == Kind.OUTPUT_REUSED:
        return _places([Clue(launch_line(tape.launches[-1]), "the host code round this launch")])
    if not kinds and rerun.oracle:
        return (), "not found: one call in the interpreter is right"
    clues = []
    for clue in itertools.islice(_from_the_tape(tape, rerun, fault.kind), _MOST_CLUES):
        clues.append(clue)
        if time.thread_time() > deadline:
            break
    # Any edit that spoils every value would pass a case whose answer is NaN.
    if (
        not kinds
        or rerun.wrong.lacks_nan
        or rerun.is_second_backward
        or any(x.is_fact for x in clues[:1])
    ):
        return _places([x for x in clues if not x.is_guess] or clues)
    search_s = _HURRIED_SEARCH_S if is_hurried else _SEARCH_S
    search = Search(tape, rerun, unshrunk, time.thread_time() + search_s)
    # Another formula may well round less, which does not make this one wrong.
    is_rounding = any(clue.is_of_rounding for clue in clues[:1]) and rerun.wrong.error < _SLIGHT
    is_brief = bool(is_rounding or fault.precision or under_test.tolerance.is_strict)
    with contextlib.suppress(Exception):  # if the call cannot be replayed, the rules' clues stand
        search.run(clues, is_brief)
    lines = ranked(search, clues)
    # After a race, keep the first two clues, which are normally the two accesses that race.
    return _places([*lines[:1], *clues[:2], *lines[1:]] if rerun.raced else lines)

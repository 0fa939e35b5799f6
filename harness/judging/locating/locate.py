"""Finding the source lines that most likely cause a fault.

First the failing case is run again in Triton's interpreter (a `Rerun`), while a `KernelTrace`
records every operation. Rules, each of which looks for one sort of bug, read that trace and blame
lines. Then small edits of the kernels are tried, to see whether one makes the case pass.
"""

import contextlib
import itertools
import re
import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ...devices.triton_internals.interpreting.hints import Hints
from ...devices.triton_internals.interpreting.kernel_trace import KernelTrace
from ...inputs.bits import holds, same_bits
from ...model.case import PROMISES, Case
from ...model.faults import Fault, FaultClass, Kind, Place
from ...model.header import GUESS
from ..checks.calls import FunctionUnderTest
from ..checks.guards import HUGE, NAN
from ..checks.places import place_of
from ..invariants.judge import calls_to_rerun, judge_invariant
from . import arithmetic, draws, inputs, memory
from .editing import EditSearch
from .evidence import BlamedLine, BlamedLines, TraceEvidence, launch_line
from .ranking import ranked
from .refusals import refusal_lines
from .rerun import Rerun

Located = tuple[tuple[Place, ...], str]  # the places, and the reason if there are none
_SEARCH_S, _HURRIED_SEARCH_S = 7.0, 2.0  # seconds of CPU time, for trying edits
_TRACING_S = 4.0  # seconds of CPU time, for tracing the case and reading the trace
_MAX_BLAMED_LINES = 12
_MAX_PLACES = 3
_SLIGHT_ERROR = 1e-3  # below this share of the result, an error may well be from rounding
_MAX_ROUNDING_ERROR = 0.25  # a larger share of the result is not put down to precision


def _stores_into_inputs(evidence: TraceEvidence, rerun: Rerun) -> BlamedLines:
    """Yield each store into an input that the call may not change."""
    return memory.stores_into(evidence, [rerun.caller.tensors[i] for i in rerun.read_only])


def _apply_rules(trace: KernelTrace, rerun: Rerun, kind: str) -> BlamedLines:
    """Yield the lines blamed by each rule that suits this kind of fault, the surest rules first.

    `rerun.wrong` describes the wrong elements of the first result that has any. Its `error` is a
    share of the largest expected value, and `lacks_nan` says that the worst element should be NaN.
    """
    evidence = TraceEvidence(trace, rerun.wrong.addresses)
    fault_kinds = {kind, *(fault.kind for fault in rerun.faults)}
    if rerun.prepared.case.layouts:  # some input is not contiguous
        yield from memory.ignored_strides(evidence)
    if rerun.is_second_backward:
        yield from memory.overwritten_operands(evidence)
    if rerun.raced:
        yield from memory.races(evidence)
    if Kind.STRAY_WRITE in fault_kinds:
        yield from memory.stray_writes(evidence)
    if Kind.INPUT_CHANGED in fault_kinds:
        yield from _stores_into_inputs(evidence, rerun)
    if kind == Kind.UNWRITTEN:
        yield from memory.unwritten(evidence)
    if kind == Kind.MASKED_LOAD:
        yield from memory.masked_loads(evidence)
    yield from memory.stray_reads(evidence)
    unwritten_reads = list(memory.unwritten_reads(evidence, rerun.poison.fresh))
    yield from unwritten_reads
    if kind == Kind.NON_FINITE and not unwritten_reads:
        hides_values = rerun.under_test.spec.hides_values(rerun.prepared.case)
        yield from arithmetic.non_finite(evidence, rerun.wrong.lacks_nan, hides_values)
    if kind in (Kind.REPEATS, Kind.SEEDING):
        yield from draws.random_bits(evidence)
    if kind in (Kind.DISTRIBUTION, Kind.ZERO_DRAW):
        yield from draws.draw_arithmetic(evidence)
    mismatches = list(inputs.mismatches(evidence, rerun)) if kind == Kind.WRONG_VALUE else []
    yield from inputs.discarded(evidence, mismatches)
    if rerun.wrong.result:
        yield from inputs.never_loaded(evidence, rerun)
    if kind == Kind.WRONG_VALUE and rerun.wrong.error < _MAX_ROUNDING_ERROR:
        yield from arithmetic.lost_precision(evidence, rerun.wrong.dtype, rerun.wrong.error)
    yield from inputs.against_the_reference(evidence, mismatches)
    if Kind.UNWRITTEN in fault_kinds - {kind}:
        yield from memory.unwritten(evidence)
    yield from evidence.last_store()


def _places(blamed_lines: Iterable[BlamedLine]) -> Located:
    """Return the first few distinct lines for the report, or the reason why there are none.

    Every line is marked as a guess, except the first if it `is_certain`. Its clue is the reason
    without its numbers, by which faults with one cause are grouped.
    """
    by_position: dict[tuple[str, int], BlamedLine] = {}
    for blamed in blamed_lines:
        by_position.setdefault(blamed.line.position, blamed)
    places: list[Place] = []
    for blamed in itertools.islice(by_position.values(), _MAX_PLACES):
        certain, clue = blamed.is_certain and not places, re.sub(r"[\d,]+", "", blamed.why)
        why = blamed.why if certain else GUESS + blamed.why
        places.append(replace(place_of(blamed.line, why), certain=certain, clue=clue))
    return tuple(places), "" if places else "not found: no line of the implementation's is involved"


def _ignored_argument(trace: KernelTrace, rerun: Rerun) -> str:
    """Return the name of an argument that the op should write but ignores, or "" if there is none.

    An argument is ignored if no kernel is given it, and it is unchanged after the call. That
    cannot be told if a kernel makes pointers from integers, as it does with a table of addresses.
    """
    if any(operation.name == "int_to_ptr" for operation in trace.operations):
        return ""
    prepared, tensors = rerun.prepared, rerun.caller.tensors
    given = {
        x.untyped_storage().data_ptr()
        for launch in trace.launches
        for argument in launch.arguments.values()
        # A tensor descriptor has its tensor in `base`.
        if hasattr(x := getattr(argument, "base", argument), "untyped_storage")
    }
    for index in prepared.contract.effects.changes if rerun.report else ():
        argument, tensor = prepared.call.tensors[index], tensors[index]
        if tensor.numel() and tensor.untyped_storage().data_ptr() not in given:
            is_unchanged = (
                same_bits(tensor, prepared.values[index])
                if argument.values  # one that the op only writes has none, and starts as poison
                else bool(holds(tensor, NAN.around).all())
            )
            if is_unchanged and rerun.wrong.result in ("", prepared.changed_name(index)):
                return argument.name
    return ""


def _failing_run(
    under_test: FunctionUnderTest, case: Case, deadline: float
) -> tuple[Rerun, KernelTrace]:
    """Run the case again, and return the first call that fails, or else the last, with its trace.

    A case that tests an invariant can consist of several calls. If an ordinary case passes, it is
    tried once more on other values, with a huge number instead of NaN in the memory around them.
    """
    for prepared in calls_to_rerun(under_test, case):
        rerun = Rerun(under_test, prepared, NAN, trace := KernelTrace(deadline))
        if not rerun.passed:
            break
    if rerun.passed and rerun.oracle and not case.invariant:
        rerun = Rerun(under_test, prepared.reseeded, HUGE, trace := KernelTrace(deadline))
    return rerun, trace


def locate(
    under_test: FunctionUnderTest,
    case: Case,
    fault: Fault,
    unshrunk: Sequence[Case],
    is_hurried: bool = False,
) -> Located:
    """Return up to three lines that may cause `fault`, the likeliest first.

    The second result is "" if there are lines, and otherwise the reason why none was found. An
    exception, a false compiler hint or a fault of the host code is placed at once. For any other
    fault the rules blame lines, and edits are tried unless a rule is certain or they cannot help.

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
        if seen and seen.where:
            return seen.where, ""
        return (), "not found: the interpreter shows no Triton kernel that causes it"
    deadline = time.thread_time() + _TRACING_S
    with Hints() as hints:
        rerun, trace = _failing_run(under_test, case, deadline)
    if trace.is_cut_short:
        return (), f"not found: the case takes the interpreter over {_TRACING_S:g} s"
    if fault.kind == Kind.FALSE_HINT and (line := hints.false_hint_line):
        return _places([BlamedLine(line, "the values here break this hint", is_certain=True)])
    fault_kinds = {new_fault.kind for new_fault in rerun.faults}
    # `rerun.ended` is the exception that ended the call early, if one did.
    if rerun.ended and fault_kinds and Kind.STRAY_WRITE not in fault_kinds:
        return _places(refusal_lines(trace, rerun, deadline))
    if fault_kinds and (name := _ignored_argument(trace, rerun)):
        return (), f"host code ignores `{name}`: no kernel is given it, and nothing else writes it"
    if not fault_kinds and rerun.ended:
        return (), f"not found: {rerun.ended.outcome.reason}"
    if not trace.launches:
        return (), "host code, or an op that it calls: no Triton kernel runs in this case"
    if fault.kind == Kind.INPUT_CHANGED and fault.kind in fault_kinds and rerun.read_only:
        stores = _stores_into_inputs(TraceEvidence(trace, rerun.wrong.addresses), rerun)
        if next(stores, None) is None:
            return (), "host code, or an op that it calls: no Triton kernel writes to the input"
    if fault.kind.fault_class is FaultClass.CONTRACT or fault.kind == Kind.OUTPUT_REUSED:
        return _places(
            [BlamedLine(launch_line(trace.launches[-1]), "the host code round this launch")]
        )
    if not fault_kinds and rerun.oracle:
        return (), "not found: one call in the interpreter is right"
    blamed_lines = []
    for blamed in itertools.islice(_apply_rules(trace, rerun, fault.kind), _MAX_BLAMED_LINES):
        blamed_lines.append(blamed)
        if time.thread_time() > deadline:
            break
    # No edit is tried if the answer is NaN, since any edit that spoils every value would pass. A
    # line `is_guess` if nothing in the trace points at it, so it is shown only if no other is.
    if (
        not fault_kinds
        or rerun.wrong.lacks_nan
        or rerun.is_second_backward
        or any(x.is_certain for x in blamed_lines[:1])
    ):
        return _places([x for x in blamed_lines if not x.is_guess] or blamed_lines)
    search_s = _HURRIED_SEARCH_S if is_hurried else _SEARCH_S
    search = EditSearch(trace, rerun, unshrunk, time.thread_time() + search_s)
    # Another formula may well round less, which does not make this one wrong.
    is_rounding = (
        any(blamed.loses_precision for blamed in blamed_lines[:1])
        and rerun.wrong.error < _SLIGHT_ERROR
    )
    # `fault.precision` names a lower precision, such as tf32, that would explain the error.
    is_brief = bool(is_rounding or fault.precision or under_test.tolerance.is_strict)
    with contextlib.suppress(Exception):  # if the call cannot be replayed, the rules' lines stand
        search.run(blamed_lines, is_brief)
    lines = ranked(search, blamed_lines)
    # After a race, keep the first two blamed lines, which are normally the two accesses that race.
    return _places([*lines[:1], *blamed_lines[:2], *lines[1:]] if rerun.raced else lines)

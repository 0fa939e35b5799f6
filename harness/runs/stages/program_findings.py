"""The findings of a program: for each op and kind of fault, its first wrong call.

A *finding* is the report of one bug. A worker makes the wrong call again and *shrinks* it, that is,
looks for the smallest input that still fails. A finding *gates* if it makes the command fail. A
call's *signature* is its op, shapes, strides, dtypes and options, and its *moment* is when and
where the program made it.
"""

import collections
import linecache
import signal
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...model import foreign_messages
from ...model.case import ATEN, Case
from ...model.faults import JUDGED, Fault, Kind, Outcome, Status
from ...model.header import GUESS, Finding, Place
from ...model.record import Measure
from ...workers.worker import Worker
from ..executing.checker import Checker
from ..executing.job import Job
from ..explaining.explain import explain
from ..explaining.findings import Cause
from ..explaining.severity import severity_of
from ..planning.plan import Progress
from ..workloads.capture import Capture, LaunchFault, LoggedCall, LoggedSignature, Moment
from .program_calls import INTERPRETED_ELEMENTS, CallJudge, JudgedCall

_MOST_SHRUNK = 12  # how many findings are shrunk, since each takes some seconds
# A finding takes these fields from the program's own calls, and the others from its shrunk case.
_FIELDS_OF_THE_PROGRAM = ("cases", "dtypes", "severity", "ordinary_input", "relative_error", "size")
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)

FindingInTime = tuple[Moment, Finding]


class Crash(NamedTuple):
    """The call in which the program died or lost its device."""

    moment: Moment
    signature: LoggedSignature
    actual: str


def crashed_call(logged: Capture) -> Crash | None:
    """Return the call that is to blame for the program's crash, or None if there is none.

    A device-side assert is not blamed on the call, since a kernel may rightly refuse a bad index.
    """
    if not logged.unfinished or foreign_messages.is_device_assert(logged.device_error):
        return None
    if logged.device_error:
        return Crash(
            *logged.unfinished[0], f"the device was lost in this call: {logged.device_error}"
        )
    for died_of in (each for each in _CRASH_SIGNALS if logged.status in (-each, 128 + each)):
        return Crash(*logged.unfinished[0], f"the program died of {died_of.name} during this call")
    return None


def _with_call_site(moment: Moment, finding: Finding) -> FindingInTime:
    """Return the finding with the place in the program at which it was seen."""
    module, file, line, phase = moment.site
    source = linecache.getline(file, line).strip()[:200]
    called_from = Place(file, line, "", "the program's call", source) if file else None
    fields = {"module": module, "called_from": called_from, "step": moment.step, "phase": phase}
    return moment, replace(finding, **fields)


def _reproduce(
    judge: CallJudge, checker: Checker, worker: Worker, wrong: tuple[JudgedCall, Fault]
) -> tuple[Case, Fault] | str:
    """Make a wrong call again in a worker, first at a small size and then as it was stored.

    Returns the first case that fails, with its fault, or else a sentence on why none does.
    """
    (call, case, _), fault = wrong
    smaller = judge.inputs_of(call).fitted(case, INTERPRETED_ELEMENTS)
    for tried in dict.fromkeys([smaller, case]):
        outcome = checker.judge_again(worker, tried)
        # Any fault counts, except one of contract or precision that is of another kind.
        if faults := outcome.unfixed_faults(fault.kind):
            return tried, outcome.fault(fault.kind) or faults[0]
    if outcome.status not in JUDGED:
        return f"the call could not be made again: {outcome.reason}"
    # `cuts` are the axes along which the tracer stored only a slice of a large call.
    if judge.inputs_of(call).captured(case).cuts:
        return "only a part of the call was stored, and a new process is right on that"
    return "the same call is right in a new process, so the fault may need the program's state"


def _findings_in_calls(job: Job, judge: CallJudge, progress: Progress) -> Iterator[FindingInTime]:
    """Yield a finding for the first wrong call of each op and kind of fault.

    The first few calls that gate are made again in a worker. If the fault shows there, the finding
    has the shrunk case, a line and a script. Otherwise it has the call as it was, and says why.
    """
    groups: dict[tuple[str, Kind], list[tuple[JudgedCall, Fault]]] = collections.defaultdict(list)
    for verdict in judge.verdicts():
        for fault in verdict.outcome.faults:
            if not fault.known:
                groups[verdict.call.op, fault.kind].append((verdict, fault))
    firsts = [group[0] for group in groups.values()]
    # What `_reproduce` has returned for each wrong call.
    reproduced: dict[tuple[JudgedCall, Fault], tuple[Case, Fault] | str] = {}
    shrunk: list[Finding] = []
    policy = job.plan.policy
    gating = [(verdict, fault) for verdict, fault in firsts if policy.gates(verdict.case, fault)]
    if gating and (checker := judge.checker()):
        progress("shrink the wrong calls", 0)
        reproduced = dict(
            checker.pool.each(
                lambda worker, wrong: _reproduce(judge, checker, worker, wrong),
                gating[:_MOST_SHRUNK],
            )
        )
        shrunk = explain(job, checker, (x for x in reproduced.values() if isinstance(x, tuple)))
    unused = list(shrunk)
    for wrong, group in zip(firsts, groups.values(), strict=True):
        (call, case, _), fault = wrong
        inputs, failures = judge.inputs_of(call), {each.case: its for each, its in group}
        # This is the finding for the call as the program made it, before any shrinking.
        finding = Cause(case, fault, [], failures).finding(judge.impl, inputs, "", wrong in gating)
        repeat = reproduced.get(wrong, f"only the first {_MOST_SHRUNK} findings are")
        if isinstance(repeat, tuple):
            # A finding's `also` has the other kinds of fault that have the same cause.
            matches = (f for f in shrunk if f.op == call.op and repeat[1].kind in (f.kind, *f.also))
            if match := next(matches, None):
                if match not in unused:
                    continue  # an earlier call, with another kind of fault, has the same cause
                unused.remove(match)
                also = tuple(sorted({*match.also, fault.kind} - {match.kind}))
                of_program = {name: getattr(finding, name) for name in _FIELDS_OF_THE_PROGRAM}
                finding = replace(match, also=also, **of_program)
        if finding.gates and not finding.repro:
            # `why_no_replay` is set if no worker can make any of the calls again.
            note = judge.why_no_replay or (
                repeat if isinstance(repeat, str) else "it fails only at times"
            )
            finding = replace(finding, where_note=f"not shrunk, and not located: {note}")
        # A finding's `call` may be the shrunk one, so `given` shows the program's own.
        given = inputs.call_text(judge.cases[call])
        finding = replace(
            finding,
            given="" if given == finding.call else given,
            suggests="; ".join(filter(None, [finding.suggests, _who_computed(judge, call)])),
        )
        yield _with_call_site(call.moment, finding)


def _who_computed(judge: CallJudge, call: LoggedCall) -> str:
    """Return a hint on whose code computed a wrong aten call, or "" if that is as expected.

    The hint names any kernel of another op or library, or says that aten itself computed it. A
    call's `suspects` are the library kernels for its op or, if there are none, all that ran in it.
    """
    if not call.op.startswith(ATEN):
        return ""
    if others := [
        k for k in call.suspects if k.op != call.op or k.library not in ("__main__", judge.impl)
    ]:
        names = ", ".join(f"{kernel.library}'s {kernel.name}" for kernel in others)
        return f"the call ran {names}"
    return "" if call.kernels or judge.impl == "aten" else "the device's own aten computed it"


def _finding_without_a_stored_call(
    job: Job, impl: str, signature: LoggedSignature, call: str, fault: Fault, **fields: Any
) -> Finding:
    """Record a fault that has no stored call to repeat, and return its finding.

    That is a crash, or a fault in a bare Triton launch. `call` is the call as text, and `fields`
    are further fields of the finding.
    """
    dtype, shape = next(iter(signature.tensors.values()), ("float32", []))
    case = Case(signature.op, tuple(shape), dtype, values=str(fault.kind))
    outcome = Outcome(Status.FAULT, (fault,))
    if known := job.plan.policy.known_as(case.op, case.dtype, fault.kind):
        outcome = Outcome(Status.KNOWN_FAILURE, (fault.replace(known=True),), known.reason)
    job.journal.record(Measure.ACCURACY, impl, case, outcome)
    return Finding(
        impl=impl,
        op=case.op,
        kind=fault.kind,
        category=fault.kind.fault_class,
        severity=severity_of(fault.kind, on_ordinary_input=True, is_excused=False),
        gates=job.plan.policy.gates(case, fault),
        ordinary_input=True,
        meaning=fault.kind.meaning,
        call=call,
        case_id=case.id,
        case=case.to_json(),
        actual=fault.actual,
        dtypes=(case.dtype,),
        cause=fault.kind.meaning,
        repro="",
        **fields,
    )


def _finding_in_launch(job: Job, impl: str, launch: LaunchFault) -> FindingInTime:
    """Return the finding for a fault in a Triton launch that has no reference, and its moment."""
    signature, source = launch.signature, linecache.getline(launch.file, launch.line).strip()[:200]
    why = GUESS + "the kernel, which has no reference to compare it with"
    place = Place(launch.file, launch.line, signature.op, why, source, False)
    call, fault = signature.call_text(launch.numbers), Fault(Kind(launch.kind), launch.actual)
    hint = "give its function a spec, to have the fault shrunk and its line named"
    finding = _finding_without_a_stored_call(
        job, impl, signature, call, fault, where=(place,), suggests=hint
    )
    return _with_call_site(launch.moment, finding)


def explain_calls(job: Job, logged: Capture, judge: CallJudge, progress: Progress) -> None:
    """Store the run's findings. Those that fail it come first, in the order of the program."""
    with_moments, impl = list(_findings_in_calls(job, judge, progress)), judge.impl
    # Later launches may fail only because an earlier one did, so each kind of fault counts once.
    first_of_kind = {launch.kind: launch for launch in reversed(logged.launch_faults)}
    with_moments += [_finding_in_launch(job, impl, launch) for launch in first_of_kind.values()]
    if crash := crashed_call(logged):
        call, fault = crash.signature.call_text({}), Fault(Kind.CRASH, crash.actual)
        note = "not looked for, since the call did not come to its end"
        finding = _finding_without_a_stored_call(
            job, impl, crash.signature, call, fault, where_note=note
        )
        with_moments.append(_with_call_site(crash.moment, finding))
    with_moments.sort(key=lambda pair: (not pair[1].gates, pair[0].time))
    findings = [finding for _, finding in with_moments]
    job.journal.add_findings(findings[:1] if job.plan.settings.exitfirst else findings, impl)

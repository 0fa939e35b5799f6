"""What the check of a program reports besides its bugs: what was judged, and what was not.

A call's *signature* is its op, shapes, strides, dtypes and options. Its *bound* is the largest
error that each element may have, and its *margin* is its worst error as a share of that.
"""

import collections
import json
from collections.abc import Iterator, Sequence

from reports.groups import abbreviated_list
from reports.verdict import counted

from ...frontends.tracer.harness_capture.sampling import OVER_BUDGET
from ...model.faults import JUDGED, Flag, Status
from ...model.program import Margin, Program
from ..executing.job import Job
from ..workloads.capture import Capture, CaptureSettings, LoggedCall, LoggedSignature
from ..workloads.trace import INTERRUPTED
from .program_calls import SHOWN_MARGINS, CallJudge, passing_error_ratio
from .program_findings import crashed_call

# The grounds on which a result outside its bound may still pass.
_GROUNDS_FOR_A_PASS = {
    Flag.NO_WORSE: "no worse than the reference in the same dtype",
    Flag.OTHER_ROUNDING: "as precise as the inputs",
}


def _why_not_judged(judge: CallJudge, logged: Capture) -> dict[LoggedSignature, str]:
    """Return a reason for each signature of which no call was judged."""
    reasons = {s: s.skipped or "its calls did not return" for s in logged.signatures if s.calls}
    for call in logged.calls:
        if call not in judge.cases:
            reasons[call.signature] = "its dtype was not chosen, or this torch lacks the op"
        elif judge.would_replay_another_kernel(call):
            reasons[call.signature] = "it is random, and not drawn by the device or library checked"
        elif call in judge.random:
            reasons[call.signature] = "it is random, and only the op's first call is made again"
        elif judge.comes_after_enough_failures(call):
            reasons[call.signature] = "earlier calls had failed already"
        else:
            reasons[call.signature] = OVER_BUDGET
    reasons |= {verdict.call.signature: verdict.outcome.reason for verdict in judge.verdicts()}
    for call, _, outcome in judge.verdicts():
        if outcome.status in JUDGED:
            reasons.pop(call.signature, None)
    return reasons


def _nearest_to_their_bounds(judge: CallJudge) -> tuple[Margin, ...]:
    """Return the passing calls that came nearest to their bounds, one for each op.

    Only the calls in `with_true_margin` count, whose bounds were computed in full.
    """
    margins = [
        Margin(call.op, ratio, site.module, call.moment.step, site.phase, judge.cases[call].id)
        for call in judge.with_true_margin
        if (ratio := passing_error_ratio(judge.recorded[call]))
        for site in [call.moment.site]
    ]
    by_op = {margin.op: margin for margin in sorted(margins, key=lambda m: m.error_ratio)}
    return tuple(sorted(by_op.values(), key=lambda m: -m.error_ratio)[:SHOWN_MARGINS])


def _kernels_to_switch_off(
    job: Job, logged: Capture, judge: CallJudge
) -> tuple[tuple[str, ...], str]:
    """Return the names of the faulty kernels, and a line of code that disables them.

    The line is "" unless they all belong to one library whose `enable` takes `unused=`.
    """
    failing = {r.op for r in job.journal.records if r.gates(job.plan.settings.fail_on)}
    wrong: list[LoggedCall] = [v.call for v in judge.verdicts() if v.outcome.status == Status.FAULT]
    # A call's `suspects` are the library's kernels for its op, or else all that ran in it.
    kernels = [kernel for call in wrong if call.op in failing for kernel in call.suspects]
    if (crash := crashed_call(logged)) and crash.signature.kernel:
        kernels.append(crash.signature.kernel)
    names = tuple(dict.fromkeys(k.name if k.takes_unused else k.op for k in kernels))
    libraries = {kernel.library if kernel.takes_unused else "" for kernel in kernels}
    if len(libraries) != 1 or "" in libraries:
        return names, ""
    return names, f"{libraries.pop()}.enable(unused={json.dumps(names)})"


def notes_of(judge: CallJudge) -> Iterator[str]:
    """Yield notes on calls that pass only by an allowance, and on gradients not judged."""
    for flag, why in _GROUNDS_FOR_A_PASS.items():
        if ops := [call.op for call, _, outcome in judge.verdicts() if flag in outcome.flags]:
            calls = f"{counted(len(ops), 'call')} of {abbreviated_list(sorted(set(ops)), 4)}"
            yield f"Outside the bound, but {why}: {calls}."
    for call, case, outcome in judge.verdicts():
        if case.scenario and outcome.status not in JUDGED:  # a check of the call's gradients
            yield f"{call.op}: {outcome.reason}."


def summary_of(
    job: Job, command: Sequence[str], logged: Capture, judge: CallJudge, settings: CaptureSettings
) -> Program:
    """Return the summary of a program's check: what was captured, judged and left out."""
    reasons = _why_not_judged(judge, logged)
    not_judged: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for signature, reason in reasons.items():
        not_judged[reason][signature.op] += signature.calls
    judged = {verdict.call for verdict in judge.verdicts() if verdict.outcome.status in JUDGED}
    covered = {call.signature for call in judged}
    switch_off, code = _kernels_to_switch_off(job, logged, judge)
    assert job.plan.captured
    tensors = job.plan.captured / "tensors"
    return Program(
        command=tuple(command),
        status=logged.status,
        steps=logged.steps,
        calls=sum(signature.calls for signature in logged.signatures),
        signatures=len(logged.signatures),
        judged_calls=len(judged),
        judged_in_part=sum(call.is_part for call in judged),
        judged_signatures=len(covered),
        covered_calls=sum(signature.calls for signature in covered),
        not_judged={reason: dict(counts) for reason, counts in not_judged.items()},
        launches=logged.counts["launches"],
        watched_launches=logged.counts["watched_launches"],
        guarded_launches=logged.counts["guarded_launches"],
        least_margin=_nearest_to_their_bounds(judge),
        switch_off=switch_off,
        switch_off_code=code,
        doubts=tuple(_reasons_to_be_inconclusive(logged, judge, settings, reasons)),
        budget_s=settings.budget_s,
        capture_s=logged.spent_s,
        disk_bytes=settings.disk_bytes,
        tensors=str(tensors),
        tensor_bytes=sum(file.stat().st_size for file in tensors.iterdir()),
    )


def _reasons_to_be_inconclusive(
    logged: Capture,
    judge: CallJudge,
    settings: CaptureSettings,
    reasons: dict[LoggedSignature, str],
) -> Iterator[str]:
    """Yield the reasons why the run cannot be a pass, even if no call was wrong."""
    if logged.status and logged.status != INTERRUPTED:
        yield f"The program exited with status {logged.status}; these are its calls until then"
    if logged.device_error and not crashed_call(logged):
        calls = (f", in {s.op} at {at.site.file}:{at.site.line}" for at, s in logged.unfinished)
        yield f"The device was lost{next(calls, '')}: {logged.device_error}"
    judged_ops = {signature.op for signature in logged.signatures if signature not in reasons}
    short = (s.op for s, reason in reasons.items() if reason == OVER_BUDGET)
    if missed := sorted(set(short) - judged_ops):
        yield f"No call of {abbreviated_list(missed)} was judged. Raise --budget or --disk"
    for op in settings.functions.keys() - judged_ops:
        why = next((reason for s, reason in reasons.items() if s.op == op), "")
        why = why or f"the program never called {settings.functions[op]['name']}"
        yield f"No call of {op} was judged: {why}"
    if settings.impl and not (settings.functions or any(call.kernels for call in logged.calls)):
        yield f"No kernel of {settings.impl.name} ran: it provides none of the program's aten ops"
    for error in dict.fromkeys(logged.errors):
        yield f"The tracer failed on some calls: {error}"

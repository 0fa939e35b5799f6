"""What the run of a program keeps of its calls: a record of each, and the files to replay it.

A call's *signature* is its op, shapes, strides, dtypes and options. The *index* lists the calls
that are kept, with an `Entry` for each. The program is the user's script or command.
"""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...frontends.captured import folder as captured
from ...frontends.tracer.harness_capture.sampling import Priority
from ...model.case import ATEN, Case
from ...model.faults import JUDGED, Status
from ...model.record import Measure
from ..executing.job import Job
from ..workloads.capture import Capture, LoggedCall, LoggedSignature
from .program_calls import JudgedCall, is_judged_quickly


def keep_calls(job: Job, impl: str, logged: Capture, verdicts: Sequence[JudgedCall]) -> None:
    """Record and index the calls that are wrong or are worth replaying, and delete the others.

    An aten call that the harness cannot judge gets no record. It is counted in the summary, but
    does not make the verdict inconclusive, because the user could do nothing about it. Calls with
    the same case share one record, which has their worst verdict.
    """
    # The first calls of each op and signature are kept, and so are those with unusual values.
    wanted = [v for v in verdicts if v.outcome.faults or v.call.priority <= Priority.UNUSUAL_VALUES]
    judged = dict.fromkeys(v.call for v in wanted if v.outcome.status in JUDGED)
    entries: dict[str, captured.Entry] = {}
    for entry in _entries(list(judged), logged):
        if same := entries.get(entry.key):  # as when two processes make the same call
            # This is how often one step of the program makes the call, or None if it is not timed.
            a_step = (same.calls_a_step or 0) + (entry.calls_a_step or 0)
            entry = captured.Entry(entry.op, entry.key, same.calls + entry.calls, a_step or None)
        entries[entry.key] = entry
    worst: dict[Case, JudgedCall] = {}
    for verdict in sorted(wanted, key=_rank):
        is_aten = verdict.call.op.startswith(ATEN)
        if verdict.outcome.status in (*JUDGED, Status.UNSUPPORTED) or not is_aten:
            worst.setdefault(verdict.case, verdict)
    for case, (call, _, outcome) in sorted(
        worst.items(), key=lambda item: item[1].call.moment.time
    ):
        # A gradient case, or a call that was shrunk for its replay, stands for no real calls.
        is_as_made = case in job.plan.call_counts and call.key in entries
        count = entries[call.key].calls if is_as_made else None
        # The quick way of judging overstates the error ratio, so a pass keeps none.
        if is_judged_quickly(call) and outcome.status == Status.PASS:
            outcome = dataclasses.replace(outcome, error_ratio=None, aten_error_ratio=None)
        job.journal.record(Measure.ACCURACY, impl, case, outcome, count=count)
    assert job.plan.captured
    _keep_only(job.plan.captured, list(entries.values()))


def _entries(calls: Sequence[LoggedCall], logged: Capture) -> Iterator[captured.Entry]:
    """Yield an index entry for each call.

    The first call of each signature also counts for that signature's calls that are not kept.
    """
    by_signature: dict[LoggedSignature, list[LoggedCall]] = {}
    for call in calls:
        by_signature.setdefault(call.signature, []).append(call)
    devices = {device for signature in logged.signatures for device in signature.devices}
    gpus = list(devices - {"cpu"})
    for signature, (first, *others) in by_signature.items():
        # A replay would time a copy between devices, or work on the host, as something else.
        is_timed = signature.devices == (gpus[:1] or ["cpu"])
        a_step = signature.calls / logged.steps if is_timed else None
        yield captured.Entry(first.op, first.key, signature.calls - len(others), a_step)
        yield from (captured.Entry(call.op, call.key) for call in others)


def _rank(verdict: JudgedCall) -> tuple[bool, ...]:
    """Return a sort key: failures, then faults that do not fail, passes, and unjudged calls."""
    outcome = verdict.outcome
    return not outcome.has_failed, not outcome.faults, outcome.status not in JUDGED


def _keep_only(folder: Path, entries: list[captured.Entry]) -> None:
    """Write the index of `entries`, and delete the stored files that they do not need."""
    captured.write_index(folder, entries)
    needed = {file for entry in entries for file in captured.files_of(folder, entry.key)}
    for file in {*folder.glob("calls/*"), *folder.glob("tensors/*")} - needed:
        file.unlink()
    shutil.rmtree(folder / "spool", ignore_errors=True)  # the tracer's logs and the calls' results

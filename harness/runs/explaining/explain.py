"""From failing cases to findings: for each cause, a shrunk case, a line of source and a script.

A *fault* is one way in which a case failed, and has a *kind*, such as `wrong_value`. A `Cause`
groups the faults that seem to be one bug, and a *finding* is the report of that bug. To *shrink* a
case is to search for the smallest input that still fails. A fault *gates* if it makes the command
exit with 1.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from ...inputs.traits import needs
from ...model.case import ATEN, FLOATS, NEW_PROCESS, Case
from ...model.errors import HarnessError
from ...model.faults import JUDGED, Fault, Kind, Outcome, Status
from ...model.header import Finding
from ...model.record import Measure
from ...project.implementations import ROOT
from ...service.requests import Script, WriteRepro
from ...store.folder import writing_to
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.call_log import calls_needed
from ..executing.checker import Checker
from ..executing.job import Job
from ..planning import earlier_failures
from .findings import Cause, as_one_cause, find_causes, same_fault_in
from .locating import locate
from .merging import merge_findings
from .onset import cause_at_smallest_sizes
from .repros import ask_for_script, try_scripts

FaultKey = tuple[str, Kind]  # an op, and a kind of fault

# Seconds of shrinking for one op and kind of fault.
_EARLY_SHRINK_S = 4.0  # for its first failure, while the check goes on
_FINAL_SHRINK_S = 45.0  # after the check
_QUICK_SHRINK_S = 10.0  # after a check with the quick profile
_MANY_OPS_SHRINK_S = 1.5  # after a check of many ops
_NOT_LOOKED_FOR = "not looked for on a GPU, since the finding does not fail the check"


class Explainer:
    """Makes the findings of one implementation.

    `explain_first` gives a quick finding while the check goes on, and keeps its cause in
    `early_causes`. `explain_all` gives the final findings, and reuses that work.
    """

    def __init__(self, job: Job, checker: Checker) -> None:
        self._job, self._checker = job, checker
        # With many ops, or with captured calls, shrinking is short and starts no new process.
        self._is_hurried = job.checks_many_ops(checker) or bool(job.plan.captured)
        self.early_causes: dict[FaultKey, Cause] = {}
        self._outcomes: dict[Case, Outcome] = {}  # a cache of the cases that shrinking has tried
        # The findings whose scripts are saved, by shrunk case and kind of fault.
        self._written: dict[tuple[Case, Kind], tuple[Finding, Script]] = {}
        self._failing_cases: dict[str, list[Case]] = {}  # of each finding, by its script's path
        self._judged_ids: set[str] = set()
        self._dtypes: dict[str, set[str]] = collections.defaultdict(set)  # those judged, by op
        self._in_other_dtypes: dict[Case, Outcome] = {}  # shrunk cases that fail in those too
        last_failures = job.plan.failed.get(checker.name)
        # With `--failed`, the cases that an earlier check has already shrunk.
        self._previously_shrunk = last_failures.shrunk if last_failures else {}

    def _find_causes(
        self, worker: Worker, key: FaultKey, failures: dict[Case, Fault], seconds: float
    ) -> list[Cause]:
        """Group one op's failures of one kind by cause, and shrink them for up to `seconds`.

        Failures that do not gate are grouped apart, and get less time. Nothing is shrunk if an
        earlier check has done so, or if each try would need a new process.
        """
        (op, kind), plan = key, self._job.plan

        def judge(case: Case) -> Outcome:
            if plan.policy.known_as(op, case.dtype, kind):  # never shrink into a known failure
                return Outcome(Status.NOT_CHECKED)
            if case not in self._outcomes:
                expects_hang = kind == Kind.HANG
                self._outcomes[case] = self._checker.judge_again(worker, case, expects_hang)
            return self._outcomes[case]

        if any(case in self._previously_shrunk for case in failures):
            seconds = 0
        inputs = plan.all_specs[op].inputs
        # These cases have huge tensors that take no memory, and need a search of their own.
        if huge := {c: fault for c, fault in failures.items() if c.tests_overflow}:
            gating = {c: fault for c, fault in huge.items() if plan.policy.gates(c, fault)}
            search_s = max(seconds, _QUICK_SHRINK_S) if seconds else 0
            huge_cause = cause_at_smallest_sizes(inputs, gating or huge, judge, search_s)
            ordinary = {case: fault for case, fault in failures.items() if case not in huge}
            return [
                huge_cause,
                *(self._find_causes(worker, key, ordinary, seconds) if ordinary else ()),
            ]
        if all(case.invariant == NEW_PROCESS for case in failures):  # each try takes a process
            seconds = 0
        gating = {case: fault for case, fault in failures.items() if plan.policy.gates(case, fault)}
        not_gating = {case: fault for case, fault in failures.items() if case not in gating}
        if not gating and self._is_too_minor_to_explain(next(iter(not_gating.values()))):
            seconds = 0
        if kind is Kind.IMPRECISE:
            seconds = min(seconds, _QUICK_SHRINK_S if gating else _MANY_OPS_SHRINK_S)
            return [as_one_cause(inputs, failures, judge, seconds)]
        causes = find_causes(inputs, gating, judge, seconds)
        return causes + find_causes(inputs, not_gating, judge, min(seconds, _EARLY_SHRINK_S))

    def _is_too_minor_to_explain(self, fault: Fault) -> bool:
        """Return whether to leave a fault that does not gate unshrunk, since a GPU compiles slowly.

        That holds for an imprecise result, and for an exception on input that the op did not have
        to take (`excused`), unless the fault already names its source line (`where`).
        """
        is_minor = fault.kind is Kind.IMPRECISE or bool(fault.excused)
        return self._checker.on_gpu and is_minor and not fault.where

    def explain_first(self, worker: Worker, case: Case, fault: Fault) -> Finding:
        """Return a finding for the first failure of its op and kind, while the check goes on."""
        key = (case.op, fault.kind)
        inputs = self._job.plan.all_specs[case.op].inputs
        if self._is_hurried:
            unshrunk = Cause(case, fault, needs(inputs, case), {case: fault})
            return unshrunk.finding(self._checker.name, inputs, repro="")
        seconds = 0 if fault.kind == Kind.HANG else _EARLY_SHRINK_S
        (cause,) = self._find_causes(worker, key, {case: fault}, seconds)
        self.early_causes[key] = cause
        finding, _ = self._write_finding(worker, cause)
        return finding

    def announce(self, finding: Finding) -> None:
        """Tell the user of an early finding, and store it in case the run is cut short."""
        if not self._is_hurried:  # storing one rewrites the run's header
            self._job.journal.add_findings([finding])
        self._job.announce(finding)

    def explain_all(
        self,
        failures: Iterable[tuple[Case, Fault]],
        step: Callable[[], None],
        keep_earlier: bool = False,
    ) -> list[Finding]:
        """Store and return the findings for `failures`, and call `step` after each op and kind.

        They replace the implementation's findings so far, unless `keep_earlier` is set.
        """
        job, plan, name = self._job, self._job.plan, self._checker.name
        groups: dict[FaultKey, dict[Case, Fault]] = collections.defaultdict(dict)
        for case, fault in failures:
            if not plan.policy.known_as(case.op, case.dtype, fault.kind):
                groups[case.op, fault.kind][case] = fault
        if not (keep_earlier or plan.settings.has_users_cases):
            for record in job.journal.records:
                if (record.measure, record.impl) == (Measure.ACCURACY, name):
                    self._judged_ids.add(record.case_id)
                    if record.dtype in FLOATS and record.status in JUDGED:
                        self._dtypes[record.op].add(record.dtype)
        by_key = {}
        explain_group = functools.partial(self._findings, groups)
        try:
            for key, group_findings in self._checker.pool.each(explain_group, groups):
                by_key[key] = group_findings
                step()
        except KeyboardInterrupt:  # a library's findings take minutes, so keep those that are done
            firsts = (group[0] for group in by_key.values() if group)
            job.journal.add_findings([finding for finding, _ in firsts])
            raise
        op_order = {op: index for index, op in enumerate(plan.all_specs)}
        keys = sorted(groups, key=lambda key: (op_order[key[0]], key[1]))
        written = [pair for key in keys for pair in by_key[key]]
        scripts = {finding.repro: script for finding, script in written}
        distinct = merge_findings([f for f, _ in written], plan.all_specs, self._failing_cases)
        checker_to_reuse = self._checker if self._is_hurried or plan.settings.failed else None
        # On a GPU, the script of a finding of severity `info` is not worth a trial run.
        untried = [f for f in distinct if f.is_remark and self._checker.on_gpu]
        to_try = [(f, scripts[f.repro]) for f in distinct if f not in untried]
        findings = [*try_scripts(job, to_try, checker_to_reuse), *untried]
        for case, outcome in self._in_other_dtypes.items():
            job.journal.record(Measure.ACCURACY, name, case, outcome)
        job.journal.add_findings(findings, replacing="" if keep_earlier else name)
        # Delete the scripts of findings that were merged into others, or replaced by later ones.
        for unused in {f.repro for f, _ in self._written.values()} - {f.repro for f in findings}:
            (job.journal.run.folder / unused).unlink(missing_ok=True)
        shrunk = [Case.from_json(finding.case) for finding in findings if not finding.is_remark]
        if not plan.captured:  # a later check would not have those calls
            earlier_failures.remember(plan.settings, name, [*shrunk, *self._in_other_dtypes])
        return findings

    def _findings(
        self, groups: dict[FaultKey, dict[Case, Fault]], worker: Worker, key: FaultKey
    ) -> list[tuple[Finding, Script]]:
        """Return a finding and a script for each cause of the failures in `groups[key]`."""
        failures = to_group = groups[key]
        if early := self.early_causes.get(key):  # it is already shrunk
            to_group = {early.case: early.fault, **failures}
        if self._is_hurried:
            seconds = _QUICK_SHRINK_S if self._job.plan.captured else _MANY_OPS_SHRINK_S
        else:
            seconds = (
                _QUICK_SHRINK_S if self._job.plan.settings.profile == "quick" else _FINAL_SHRINK_S
            )
        causes = self._find_causes(worker, key, to_group, seconds)
        for cause in causes:
            cause.failures = {c: fault for c, fault in cause.failures.items() if c in failures}
        causes = [cause for cause in causes if cause.failures]
        for cause in causes:
            # Every hang has had a new process already, and another would take as long again.
            if cause.fault.kind is Kind.HANG or cause.case.invariant or not self._gates(cause):
                continue
            self._retry_in_other_dtypes(worker, cause)
            if not (self._is_hurried or cause.case in self._previously_shrunk):
                cause.earlier_calls = self._earlier_calls(worker, cause)
        return [self._write_finding(worker, cause) for cause in causes]

    def _gates(self, cause: Cause) -> bool:
        return self._job.plan.policy.gates(cause.case, cause.fault)

    def _retry_in_other_dtypes(self, worker: Worker, cause: Cause) -> None:
        """Judge the shrunk case in the op's other dtypes, and add those that fail to the cause.

        The check's own cases in those dtypes may have lacked the values that show the fault.
        """
        inputs = self._job.plan.all_specs[cause.case.op].inputs
        untried = self._dtypes[cause.case.op] - {case.dtype for case in cause.failures}
        for dtype in sorted(untried) if cause.case.dtype in FLOATS else ():
            case = inputs.with_dtype(cause.case, dtype)
            if case.id in self._judged_ids or not inputs.is_valid(case):
                continue
            outcome = self._checker.judge_again(worker, case)
            if outcome.has_failed and (fault := same_fault_in(outcome, cause.fault)):
                self._in_other_dtypes[case] = outcome
                cause.failures[case] = fault

    def _earlier_calls(self, worker: Worker, cause: Cause) -> Sequence[Case] | None:
        """Return the calls that a repro script must make first, in order to see the fault.

        The result is empty if the case fails by itself, and None if it fails only by chance.
        """
        checker = self._checker

        def tries_after(calls: Iterable[Case]) -> Iterator[bool]:
            """Make `calls` in a new process. Then repeat the case, and yield whether it fails."""
            worker.restart()
            checker.log.forget(worker)
            for call in calls:
                checker.judge_again(worker, call)
            while True:
                # Any fault counts, except one of contract or precision that is of another kind.
                yield bool(checker.judge_again(worker, cause.case).unfixed_faults(cause.fault.kind))

        return calls_needed(cause.case, checker.log.before(cause.case), tries_after)

    def _write_finding(self, worker: Worker, cause: Cause) -> tuple[Finding, Script]:
        """Return a cause's finding, with its source line, and its saved repro script.

        If an early finding had the same case, its line is reused. So is its script, unless the
        result (`actual`) or the hint (`suggests`) that the script quotes has changed.
        """
        job, checker, case = self._job, self._checker, cause.case
        key = (case, cause.fault.kind)
        early, script = self._written.get(key, (None, None))
        if early:
            repro, where, where_note = early.repro, early.where, early.where_note
        else:
            stem = f"{case.op.replace(ATEN, 'aten.')}-{cause.fault.kind}"
            repro = job.journal.new_repro_name(stem)
            if not self._gates(cause) and self._is_too_minor_to_explain(cause.fault):
                where, where_note = (), _NOT_LOOKED_FOR
            else:
                where, where_note = locate(job, checker, worker, cause)
        self._failing_cases[repro] = cause.cases
        inputs = job.plan.all_specs[case.op].inputs
        finding = cause.finding(checker.name, inputs, repro, self._gates(cause))
        finding = replace(finding, where=where, where_note=where_note)
        if (
            early
            and script
            and (early.actual, early.suggests) == (finding.actual, finding.suggests)
        ):
            return finding, script
        self._written[key] = finding, self._write_script(worker, cause, finding)
        return self._written[key]

    def _write_script(self, worker: Worker, cause: Cause, finding: Finding) -> Script:
        """Have a worker generate the finding's repro script, save it, and return it."""
        plan, path = self._job.plan, self._job.journal.run.folder / finding.repro
        request = WriteRepro(
            finding,
            self._checker.tolerance(cause.case),
            plan.settings.timeout,
            self._checker.implementation,
            plan.spec_files,
            str(ROOT),
            str(Path.cwd()),
            tuple(cause.earlier_calls or ()),
            str(path.resolve()),
            str(plan.captured or ""),
        )
        try:
            script = ask_for_script(worker, request)
        except WorkerLostError as lost:
            raise HarnessError(f"cannot write {path}: {lost}") from lost
        with writing_to(path):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(script.text)
        return script


def explain(job: Job, checker: Checker, failures: Iterable[tuple[Case, Fault]]) -> list[Finding]:
    """Return the findings for `failures`, and add them to those that the run already has."""
    return Explainer(job, checker).explain_all(failures, lambda: None, keep_earlier=True)


def add_unshrunk_findings(job: Job) -> None:
    """Give each op and kind of fault a finding, shrunk or not, in a run that was interrupted."""
    stored = {(f.impl, f.op, f.kind): f for f in job.journal.run.header.findings}
    # An implementation's findings are final once their scripts have been tried.
    finished = {finding.impl for finding in stored.values() if finding.repro_status is not None}
    groups = collections.defaultdict(list)
    for record in job.journal.records:
        if record.case and record.impl in job.plan.names_under_test and record.impl not in finished:
            for fault in record.failures:
                if not fault.known:
                    groups[record.impl, record.op, fault.kind].append((record.to_case(), fault))
    by_impl = collections.defaultdict(list)
    for (impl, op, kind), failures in groups.items():
        inputs = job.plan.all_specs[op].inputs
        smallest, fault = min(failures, key=lambda failure: inputs.work(failure[0]))
        cause = Cause(smallest, fault, needs=[], failures=dict(failures))
        unshrunk = cause.finding(impl, inputs, "", job.plan.policy.gates(smallest, fault))
        finding = stored.get((impl, op, kind), unshrunk)
        by_impl[impl].append(replace(finding, cases=unshrunk.cases, dtypes=unshrunk.dtypes))
    for impl, findings in by_impl.items():
        job.journal.add_findings(findings, replacing=impl)

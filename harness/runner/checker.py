"""Checking one implementation: its workers, the verdict on a case, and the findings."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import HarnessError
from ..implementations import OURS, ROOT, Implementation
from ..model.case import HUGE, OTHER_DEVICE, STREAMS, Case
from ..model.faults import ERROR, FAULT, NO_ROOM, NOT_CHECKED, UNSUPPORTED, Fault, Outcome
from ..service import repro
from ..store import writing_to
from ..workers.pool import Pool
from ..workers.worker import Worker, WorkerLostError
from .findings import Finding, find_causes
from .history import CallLog, calls_needed
from .memory_lock import MemoryLock
from .policy import parse_supports

if TYPE_CHECKING:
    from ..session import Session

INTERPRETER_ELEMENTS = 2**21
_PATIENT_HANGS, _MOST_HANGS = 2, 8  # for each op: the wait shortens, and then its cases are left


def ask_verdict(
    worker: Worker, impl: str, case: Case, scale: float, timeout_s: float, method: str = "judge"
) -> Outcome:
    for last_try in (False, True):
        try:
            outcome: Outcome = worker.ask(method, impl, case, scale, timeout_s=timeout_s)
        except WorkerLostError as lost:
            # A death outside the user's code may be the work of an earlier case: try afresh.
            if lost.in_users_code or last_try:
                return lost_outcome(lost)
        else:
            break
    if outcome.fault("crash") or outcome.fault("out_of_memory"):
        worker.restart()
    return outcome


def lost_outcome(lost: WorkerLostError) -> Outcome:
    if lost.fault.kind == ERROR:
        return Outcome(ERROR, reason=lost.fault.came)
    return Outcome(FAULT, (lost.fault,))


def _lacked_memory(outcome: Outcome) -> bool:
    """In the implementation, or in the harness's own work."""
    own = outcome.status == ERROR and "out of memory" in outcome.reason.lower()
    return own or outcome.reason.startswith(NO_ROOM) or bool(outcome.fault("out_of_memory"))


class Checker:
    def __init__(self, session: "Session", implementation: Implementation, pool: Pool) -> None:
        self._session, self.name, self.pool = session, implementation.name, pool
        self._implementation = implementation
        self.provided, self.absent_names, declared = pool.ask("offers", self.name)
        if not isinstance(declared, Mapping):
            raise HarnessError(f"SUPPORTS of {self.name} must be a dict, not {declared!r}")
        configured = {} if self.name == OURS else session.settings.supports
        self._supports = parse_supports({**declared, **configured}, session.all_specs)
        self._memory = MemoryLock()
        self._log = CallLog()
        self._hangs: collections.Counter[str] = collections.Counter()

    def cannot_run(self, case: Case) -> Outcome | None:
        if missing := self._session.lacks_dtype(case):
            return Outcome(UNSUPPORTED, reason=f"{self._session.vendor.name} has no {missing}")
        if self._session.on_card:
            return None
        if case.scenario in (STREAMS, OTHER_DEVICE):
            return Outcome(NOT_CHECKED, reason="needs a card: streams and devices")
        if case.numel > INTERPRETER_ELEMENTS:
            what = "offsets past 2^31 and rare draws" if case.numel >= HUGE else "very large grids"
            return Outcome(NOT_CHECKED, reason=f"needs a card: over 2^21 elements ({what})")
        return None

    def settle(self, case: Case, outcome: Outcome) -> Outcome:
        """The outcome in the light of what the user has declared."""
        spec = self._session.all_specs[case.op]
        return self._session.policy.apply(spec, self._supports[case.op], case, outcome)

    def judge(self, worker: Worker, case: Case) -> Outcome:
        if self._hangs[case.op] >= _MOST_HANGS:
            return Outcome(NOT_CHECKED, reason=f"{case.op} has hung {_MOST_HANGS} times")
        outcome = self._judge(worker, case)
        self._hangs[case.op] += bool(outcome.fault("hang"))
        return outcome

    def judge_gradient(self, worker: Worker, case: Case) -> Outcome:
        timeout_s = self._session.settings.timeout
        return self.cannot_run(case) or self._ask(worker, case, timeout_s, "judge_gradient")

    def _judge(self, worker: Worker, case: Case, impatient: bool = False) -> Outcome:
        if refusal := self.cannot_run(case):
            return refusal
        timeout_s = self._session.settings.timeout
        if impatient or self._hangs[case.op] >= _PATIENT_HANGS:
            timeout_s = min(timeout_s, max(timeout_s / 6, 2.0))
        outcome = self._ask(worker, case, timeout_s, "judge")
        self._log.note(worker, case, outcome)
        return outcome

    def _ask(self, worker: Worker, case: Case, timeout_s: float, method: str) -> Outcome:
        request = (worker, self.name, case, self._session.policy.scale(case), timeout_s, method)
        with self._memory.shared(huge=case.numel >= HUGE):
            outcome = ask_verdict(*request)
        if self._session.on_card and _lacked_memory(outcome):
            with self._memory.alone():  # other workers may have had the memory
                outcome = ask_verdict(*request)
            if outcome.status == ERROR and _lacked_memory(outcome):
                outcome = Outcome(NOT_CHECKED, reason=NO_ROOM)
        return self.settle(case, outcome)

    def findings(self, outcomes: Iterable[tuple[Case, Outcome]]) -> list[dict[str, Any]]:
        """Group the new faults by cause, shrink each, and write its repro script."""
        groups: dict[tuple[str, str], dict[Case, Fault]] = collections.defaultdict(dict)
        for case, outcome in outcomes:
            for fault in outcome.faults:
                if not self._session.policy.known_as(case.op, case.dtype, fault.kind):
                    groups[case.op, fault.kind][case] = fault

        def explain(worker: Worker, key: tuple[str, str]) -> list[Finding]:
            def judge(case: Case) -> Outcome:
                if self._session.policy.known_as(case.op, case.dtype, key[1]):
                    return Outcome(NOT_CHECKED)
                return self._judge(worker, case, impatient=key[1] == "hang")

            found = find_causes(self.name, self._session.all_specs[key[0]], groups[key], judge)
            for finding in found:
                if key[1] != "hang":  # each of those has had a new process already
                    self._try_afresh(worker, finding)
                self._write_repro(worker, finding)
            return found

        explained = dict(self.pool.each(explain, groups))
        order = sorted(
            groups, key=lambda key: (list(self._session.all_specs).index(key[0]), key[1])
        )
        return self._session.add_findings([found for key in order for found in explained[key]])

    def _try_afresh(self, worker: Worker, finding: Finding) -> None:
        """A repro script starts a new process, where the fault may take earlier calls to show."""

        def tries_after(calls: Iterable[Case]) -> Iterator[bool]:
            worker.restart()
            self._log.forget(worker)
            for call in calls:
                self._judge(worker, call)
            while True:
                yield bool(self._judge(worker, finding.case).showing(finding.fault.kind))

        finding.after = calls_needed(finding.case, self._log.before(finding.case), tries_after)

    def _write_repro(self, worker: Worker, finding: Finding) -> None:
        case, kind = finding.case, finding.fault.kind
        finding.repro = self._session.new_repro_name(f"{case.op}-{kind}")
        described = finding.to_json(self._session.all_specs[case.op])
        places = (self._implementation, self._session.spec_files, str(ROOT), str(Path.cwd()))
        timeout_s, after = self._session.settings.timeout, tuple(finding.after or ())
        request = repro.Request(case, described, timeout_s, *places, after)
        path = self._session.writer.run.folder / finding.repro
        try:
            files = worker.ask("write_repro", self.name, self._session.policy.scale(case), request)
        except WorkerLostError as lost:
            raise HarnessError(f"cannot write {path}: {lost}") from lost
        with writing_to(path):
            path.parent.mkdir(exist_ok=True)
            for suffix, content in files.items():
                path.with_suffix(suffix).write_bytes(content)

"""One implementation on one device, followed through its runs.

Each run is called a *night*, even the base and the change of `--against`. A case *gates* if it
makes the command exit with 1, and a regression is *open* until it is fixed or accepted. A
*confirmation* is a second timing of a case that seemed to have changed. A *culprit* is the commit
that bisection blames.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from reports.verdict import counted

from ...model.faults import JUDGED, Kind, Severity, Status
from ...model.header import Version
from ...model.record import Measure, Record
from ...model.settings import Settings
from ...store.folder import Run
from .culprits import NOT_BISECTED, KnownCulprits, culprits_of
from .differences import what_changed
from .history import History
from .machine import ImpliedLevel, Machine
from .times import MIN_CHANGE, MIN_SUSPECT
from .track import CaseTrack
from .verdicts import (
    COSTLIER,
    TIME_CHANGED,
    AssessedCase,
    Assessment,
    CaseVerdict,
    Night,
    version_changes,
)

CaseKey = tuple[Measure, str]  # accuracy or latency, and the case's id
_TRACKED = (Measure.ACCURACY, Measure.LATENCY)
_STATE_WORDS = {CaseVerdict.SLOWER: "slower", CaseVerdict.MORE_MEMORY: "using more memory"}
_RANKS = {verdict: rank for rank, verdict in enumerate(CaseVerdict)}


def case_key(record: Record) -> CaseKey:
    return record.measure, record.case_id


def _night_of(run: Run, impl: str, records: Iterable[Record], previous: Night | None) -> Night:
    """Return the `Night` of one implementation in a run: its commit and package versions."""
    version = run.header.implementations.get(impl, Version())
    commit = (version.commit or "")[:10]
    night = Night(
        run.id,
        run.began,
        commit=f"{commit}+changes" if commit and version.dirty else commit,
        source_hash=version.source_hash or "",
        versions=tuple(run.header.versions.items()),
        timed_cases=sum(record.measure == Measure.LATENCY for record in records),
    )
    return dataclasses.replace(night, upgraded=bool(version_changes(previous, night)))


class RunSeries:
    """A sequence of runs, each judged against those before it. `add` them, oldest first.

    Parameters:
        is_nightly: True for nightly runs, where every open fault gates. False for a base and a
            change, where only what the change made worse gates.

    Attributes:
        latest: The assessment of each case in the last run.
        doubts: Why the last run cannot be a pass, even if no case gates.
    """

    def __init__(self, is_nightly: bool) -> None:
        self._is_nightly = is_nightly
        self._machine = Machine()
        self._tracks: dict[CaseKey, CaseTrack] = collections.defaultdict(
            functools.partial(CaseTrack, self._machine)
        )
        self._confirmations: dict[str, Record] = {}  # of the last run, by case id
        self._last_judged: dict[CaseKey, tuple[AssessedCase, Night]] = {}
        self._selection: tuple[object, ...] = ()  # the settings that chose the last run's cases
        self.latest: list[AssessedCase] = []
        self.doubts: list[str] = []
        self.nights: list[Night] = []
        self.history = History()
        self.culprits = KnownCulprits()
        self._severities: dict[tuple[str, Kind], int] = {}  # the last run's, as ranks

    def add(
        self, run: Run, impl: str, records: Sequence[Record], accepted: Collection[CaseKey] = ()
    ) -> None:
        """Judge the next run. `accepted` are the cases that the user has accepted in it."""
        records = [record for record in records if record.impl == impl]
        previous = self.nights[-1] if self.nights else None
        night = _night_of(run, impl, records, previous)
        confirmations = {r.case_id: r for r in records if r.measure == Measure.CONFIRMATION}
        # Only a base and a change in one run were timed again together, and can be compared.
        base_confirmations = self._confirmations if previous and previous.run == run.id else {}
        present = {case_key(record): record for record in records}
        for case_id, again in confirmations.items():
            if again.failures:  # a race may show in only one of the two timings
                present[Measure.LATENCY, case_id] = again.replace(measure=Measure.LATENCY)
        judged = {
            key: record
            for key, record in present.items()
            if record.measure in _TRACKED and record.status in JUDGED
        }
        self._observe_machine(judged, night)
        fault_starts, fail_on = self._fault_starts(), set(run.settings.fail_on)
        self.latest = []
        for key, record in judged.items():
            track, gates, fault_began = self._tracks[key], False, None
            if record.failures:
                faults = (fault for fault in _faults_of(record) if fault in fault_starts)
                fault_began = next((fault_starts[fault] for fault in faults), None)
                # With `--against`, a class of fault that the base has too does not gate.
                in_base = () if self._is_nightly else track.fault_classes or ()
                gates = record.gates(fail_on.difference(in_base))
            confirmation = None
            if record.measure == Measure.LATENCY:
                confirmation = confirmations.get(record.case_id)
            base_confirmation = base_confirmations.get(record.case_id)
            assessment = track.step(
                record, night, confirmation, base_confirmation, key in accepted, fault_began, gates
            )
            # A case that is slower or uses more memory gates even if its results are right.
            gates = gates or assessment.verdict in COSTLIER
            self.latest.append(AssessedCase(record, assessment, gates))
            self._last_judged[key] = (self.latest[-1], night)
        self.history.add(night, previous, self.latest, self._machine.drift)
        if self._is_nightly and (found := culprits_of(run, impl)):
            self.culprits.add(found, self.latest)
            self.history.add_culprits(self.latest, self.culprits)
        self._severities = _severity_ranks(run, impl)
        self._add_missing(run, present, self._last_judged.keys() - judged.keys(), accepted)
        self._confirmations = confirmations
        self.nights.append(night)

    def _observe_machine(self, judged: Mapping[CaseKey, Record], night: Night) -> None:
        """Update the estimate of the machine's own speed from all of tonight's timings.

        A *level* is how slow the machine is, as one time implies it. Its *role* says whose time
        that is: the kernel's, aten's or a copy's.
        """
        implied: dict[str, list[ImpliedLevel]] = collections.defaultdict(list)
        for key, record in judged.items():
            if record.measure == Measure.LATENCY:
                for role, level in self._tracks[key].implied_levels(record).items():
                    implied[role].append(level)
        edited = not self.nights or night.source_hash != self.nights[-1].source_hash
        self._machine.observe(implied, edited or night.upgraded)

    def _add_missing(
        self,
        run: Run,
        present: Mapping[CaseKey, Record],
        missing: Set[CaseKey],
        accepted: Collection[CaseKey],
    ) -> None:
        """Assess the cases that an earlier run judged and this one did not.

        A case that gated, or whose function is gone, stays missing until the user accepts it. If
        many cases are missing for no known reason, a nightly run also gets a doubt.

        Parameters:
            present: This run's records, with or without a verdict.
            missing: The cases to assess.
            accepted: The cases that the user has accepted in this run.
        """
        settings, unexplained = run.settings, 0
        for key in missing:
            (record, earlier, gated), night = self._last_judged[key]
            tonight = present.get(key)
            # An op that is not provided has one record, whose case id is the op's name.
            function_is_gone = (record.measure, record.op) in present
            if function_is_gone:
                reason = "the function is no longer there"
            else:
                reason = (tonight.reason if tonight else "") or "this run has no verdict on it"
            # An exception on input that the op does not have to take ends an earlier failure.
            is_excused = tonight is not None and any(fault.excused for fault in tonight.faults)
            if key in accepted or (gated and is_excused and self._is_nightly):
                del self._last_judged[key], self._tracks[key]
            elif gated and self._is_nightly:
                state = _STATE_WORDS.get(earlier.verdict, "failing")
                reason = f"it was {state} in {night.label}, and {reason}"
                still_open = Assessment(
                    CaseVerdict.MISSING, reason, since=earlier.since, last_good=earlier.last_good
                )
                self.latest.append(AssessedCase(record, still_open, True))
            elif _is_selected(record, settings):
                # With `--against`, a change that takes a working call away has broken it.
                passed_in_base = record.status == Status.PASS and night.run == run.id
                is_unsupported = tonight is not None and tonight.status == Status.UNSUPPORTED
                is_dropped = function_is_gone or is_unsupported
                assessment = Assessment(CaseVerdict.MISSING, reason)
                self.latest.append(AssessedCase(record, assessment, passed_in_base and is_dropped))
                if not is_dropped:
                    unexplained += 1
                if not function_is_gone:
                    del self._last_judged[key]
        selection = (settings.profile, settings.seed, settings.shape, run.header.files)
        lost_most = 2 * unexplained > len(self.latest) and selection == self._selection
        self._selection, self.doubts = selection, []
        if lost_most and self._is_nightly and run.complete:
            cases = counted(unexplained, "case")
            self.doubts = [f"{cases} that the night before had judged got no verdict"]

    def _fault_starts(self) -> dict[tuple[str, Kind], Night]:
        """Return the night since which each op has had each kind of fault in the last run.

        If its cases began to fail on different nights, the latest of them counts.
        """
        failing = [
            (assessment.since, record)
            for record, assessment, _ in self.latest
            if assessment.since and record.status != Status.PASS
        ]
        failing.sort(key=lambda entry: entry[0].started)
        return {fault: since for since, record in failing for fault in _faults_of(record)}

    def machine_notes(self) -> list[str]:
        """Return a note if the machine itself has become slower or faster."""
        # Both the drift and `MIN_CHANGE` are logs of a ratio of times.
        if abs(drift := self._machine.drift) < MIN_CHANGE:
            return []
        time = f"{abs(math.expm1(drift)):.0%} {'more' if drift > 0 else 'less'} time"
        return [
            f"The machine has drifted: kernels and aten alike take {time}, which is allowed for"
        ]

    def suspects(self) -> list[Record]:
        """Return the records whose time or memory seems to have changed, and was measured once.

        `extra_bytes` is set only if the call's extra memory has grown, and `size` is the magnitude
        of the change as a log ratio.
        """
        changed = (
            record
            for record, assessment, _ in self.latest
            if assessment.verdict in TIME_CHANGED
            or assessment.extra_bytes
            or (record.measure == Measure.LATENCY and assessment.size >= MIN_SUSPECT)
        )
        return [record for record in changed if record.case_id not in self._confirmations]

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of verdicts.csv for the last run, the worst first."""
        return [self._row(case) for case in sorted(self.latest, key=self._worst_first)]

    def _row(self, case: AssessedCase) -> dict[str, Any]:
        """Return a case's report row: its verdict, figures before and now, and when it changed."""
        record, assessment, gates = case
        verdict, is_time = self._reported_verdict(case), record.measure == Measure.LATENCY
        upgrades = version_changes(assessment.last_good, assessment.since or self.nights[-1])
        culprit = self.culprits.of(case)
        bisected = culprit.columns if culprit else NOT_BISECTED
        first_night = assessment.since.label if assessment.since else ""
        before_bytes, now_bytes = assessment.extra_bytes or (None, None)
        return {
            **bisected,
            "verdict": str(verdict),
            "gates": gates,
            "measure": str(record.measure),
            "op": record.op,
            "dtype": record.dtype,
            "case_id": record.case_id,
            "before_us": assessment.before if is_time else None,
            "now_us": assessment.now if is_time else None,
            "before_error_over_bound": None if is_time else assessment.before,
            "now_error_over_bound": None if is_time else assessment.now,
            "since": bisected["bisected_commit"] or first_night,
            "last_good": assessment.last_good.label if assessment.last_good else "",
            "with": "" if verdict == CaseVerdict.SAME else upgrades,
            "reason": assessment.reason,
            "first_night": first_night,
            "what_changed": what_changed(assessment.earlier, record),
            "before_extra_bytes": before_bytes,
            "now_extra_bytes": now_bytes,
            "status": str(record.status),
        }

    def _reported_verdict(self, case: AssessedCase) -> CaseVerdict:
        """Return the verdict to show. After the first run, a failing new case is newly failing."""
        is_new_failure = case.verdict == CaseVerdict.NEW and case.record.status != Status.PASS
        return (
            CaseVerdict.NEWLY_FAILING if is_new_failure and len(self.nights) > 1 else case.verdict
        )

    def _worst_first(self, case: AssessedCase) -> tuple[object, ...]:
        """Return a sort key that puts the worst case first.

        Cases that gate lead, and wrong results lead among those. Ties go by verdict, by the
        severity of the fault, and by the size of the change.
        """
        record, assessment, gates = case
        is_wrong = gates and record.status == Status.FAULT and case.verdict != CaseVerdict.MISSING
        rank = _RANKS[self._reported_verdict(case)]
        known = (self._severities.get(fault, len(Severity)) for fault in _faults_of(record))
        severity = min(known, default=0) if is_wrong else 0
        return not gates, not is_wrong, rank, severity, -assessment.size, record.case_id


def _severity_ranks(run: Run, impl: str) -> dict[tuple[str, Kind], int]:
    """Return the rank of the worst finding of each op and kind."""
    ranks: dict[tuple[str, Kind], int] = {}
    for finding in run.header.findings:
        if finding.impl == impl and finding.severity:
            # `also` has the other kinds of fault that were traced to the same line.
            for key in ((finding.op, kind) for kind in (finding.kind, *finding.also)):
                ranks[key] = min(finding.severity.rank, ranks.get(key, len(Severity)))
    return ranks


def _faults_of(record: Record) -> list[tuple[str, Kind]]:
    return [(record.op, fault.kind) for fault in record.failures]


def _is_selected(record: Record, settings: Settings) -> bool:
    """Return whether `--op` and `--dtype` select the case. If not, it is not missing."""
    return settings.chooses(record.op) and (not settings.dtype or record.dtype in settings.dtype)

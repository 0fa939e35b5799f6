"""One implementation on one device, followed through its runs."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from reports.verdict import counted

from ...model.faults import JUDGED, Status
from ...model.header import Version
from ...model.record import Measure, Seen, dtype_of
from ...model.settings import Settings
from ...store.folder import Run
from ..results.coverage import fault_classes
from .history import History
from .machine import Machine, Reading
from .times import FASTER, LEAST_CHANGE, LEAST_SUSPECT, SAME, SLOWER
from .track import (
    MISSING,
    NEW,
    NEWLY_FAILING,
    VERDICTS,
    Judged,
    Night,
    Track,
    Verdict,
    version_changes,
)

Key = tuple[str, str]  # measure, case id


def night_of(run: Run, impl: str, records: Iterable[Seen], before: Night | None) -> Night:
    header, own = run.header, run.header.implementations.get(impl, Version())
    commit = (own.commit or "")[:10]
    night = Night(
        run.id,
        run.began,
        f"{commit}+changes" if commit and own.dirty else commit,
        own.source_hash or "",
        tuple(header.versions.items()),
        sum(record["measure"] == Measure.LATENCY for record in records),
    )
    return dataclasses.replace(night, upgraded=bool(version_changes(before, night)))


class Series:
    """Give it runs, oldest first. It keeps the verdicts of the last, and a summary of each."""

    def __init__(self, of_nights: bool) -> None:
        """Else it is a pair, in which only what the second made worse gates."""
        self._of_nights = of_nights
        self._machine = Machine()
        self._tracks: dict[Key, Track] = collections.defaultdict(
            functools.partial(Track, self._machine)
        )
        self._again: dict[str, Seen] = {}
        self._known: dict[Key, tuple[Judged, Night]] = {}  # as each case was last judged
        self._choice: tuple[object, ...] = ()
        self.last: list[Judged] = []
        self.doubts: list[str] = []
        self.nights: list[Night] = []
        self.history = History()

    def add(
        self, run: Run, impl: str, records: Sequence[Seen], accepted: Collection[Key] = ()
    ) -> None:
        records = [record for record in records if record["impl"] == impl]
        before = self.nights[-1] if self.nights else None
        night, gating = night_of(run, impl, records, before), set(run.settings.fail_on)
        again = {r["case_id"]: r for r in records if r["measure"] == Measure.CONFIRMATION}
        # Only the two sides of one run were measured again together.
        before_again = self._again if before and before.run == run.id else {}
        present = {(r["measure"], r["case_id"]): r for r in records}
        judged = {
            key: record
            for key, record in present.items()
            if key[0] in (Measure.ACCURACY, Measure.LATENCY) and record["status"] in JUDGED
        }
        self._observe(judged, night)
        faults_began = self._faults_began()
        self.last = []
        for key, record in judged.items():
            track, second = (
                self._tracks[key],
                again.get(key[1]) if key[0] == Measure.LATENCY else None,
            )
            old = set() if self._of_nights else track.classes or set()
            began = next((faults_began[f] for f in _faults(record) if f in faults_began), None)
            verdict = track.step(
                record, night, second, before_again.get(key[1]), key in accepted, began
            )
            faulty = (
                record["status"] == Status.FAULT and (fault_classes(record, False) - old) & gating
            )
            self.last.append(Judged(record, verdict, bool(faulty) or verdict.verdict == SLOWER))
            self._known[key] = (self.last[-1], night)
        self.history.note(night, before, self.last, self._machine.drift)
        self._note_missing(run, present, self._known.keys() - judged.keys(), accepted)
        self._again = again
        self.nights.append(night)

    def _observe(self, judged: Mapping[Key, Seen], night: Night) -> None:
        readings: dict[str, list[Reading]] = collections.defaultdict(list)
        for key in (key for key in judged if key[0] == Measure.LATENCY):
            for role, reading in self._tracks[key].readings(judged[key]).items():
                readings[role].append(reading)
        edited = not self.nights or night.source_hash != self.nights[-1].source_hash
        self._machine.observe(readings, edited or night.upgraded)

    def _note_missing(
        self, run: Run, present: Mapping[Key, Seen], keys: Set[Key], accepted: Collection[Key]
    ) -> None:
        """What failed, and what a function that is gone did, stays until it is accepted."""
        settings, unexplained = run.settings, 0
        for key in keys:
            (record, verdict, gated), when = self._known[key]
            removed, status = (key[0], record["op"]) in present, present.get(key, {}).get("status")
            reason = present.get(key, {}).get("reason", "this run has no verdict on it")
            reason = "the function is no longer there" if removed else reason
            if key in accepted:
                del self._known[key], self._tracks[key]
            elif gated and self._of_nights:
                was = verdict.verdict if verdict.verdict == SLOWER else "failing"
                reason = f"it was {was} in {when.label}, and {reason}"
                standing = Verdict(MISSING, reason, None, None, verdict.since, verdict.last_good)
                self.last.append(Judged(record, standing, True))
            elif _is_chosen(record, settings):
                # A change that takes a working call away has made it wrong.
                worked = record["status"] == Status.PASS and when.run == run.id
                taken = removed or status == Status.UNSUPPORTED
                self.last.append(Judged(record, Verdict(MISSING, reason), worked and taken))
                unexplained += not taken
                if not removed:
                    del self._known[key]
        choice = (settings.profile, settings.seed, settings.shape, run.header.files)
        lost = 2 * unexplained > len(self.last) and choice == self._choice and self._of_nights
        said = f"{counted(unexplained, 'case')} that the night before had judged got no verdict"
        self.doubts, self._choice = [said] if lost and run.complete else [], choice

    def _faults_began(self) -> dict[tuple[str, str], Night]:
        """For each op and kind of fault in the last run, the latest night on which it began."""
        dated = [(v.since, r) for r, v, _ in self.last if v.since and r["status"] != Status.PASS]
        dated.sort(key=lambda entry: entry[0].started)
        return {fault: since for since, record in dated for fault in _faults(record)}

    def machine_notes(self) -> list[str]:
        if abs(drift := self._machine.drift) < LEAST_CHANGE:
            return []
        way = f"{abs(math.expm1(drift)):.0%} {'more' if drift > 0 else 'less'} time"
        return [f"The machine has drifted: kernels and aten alike take {way}, which is allowed for"]

    def suspects(self) -> list[Seen]:
        """The records whose time may have changed, by one measurement."""
        changed = (
            record
            for record, verdict, _ in self.last
            if verdict.verdict in (SLOWER, FASTER)
            or (record["measure"] == Measure.LATENCY and _size(verdict) >= LEAST_SUSPECT)
        )
        return [record for record in changed if record["case_id"] not in self._again]

    def rows(self) -> list[dict[str, Any]]:
        """The last run's verdicts, the gravest first."""
        rows = []
        for record, verdict, gates in sorted(self.last, key=self._gravity):
            name, timed = self._name(record, verdict), record["measure"] == Measure.LATENCY
            figures = (verdict.before, verdict.now)
            changes = version_changes(verdict.last_good, verdict.since or self.nights[-1])
            row = {"verdict": name, "gates": gates, "measure": record["measure"]}
            row |= {"op": record["op"], "dtype": dtype_of(record), "case_id": record["case_id"]}
            row |= zip(("before_us", "now_us"), figures if timed else (None, None), strict=True)
            errors = ("before_error_over_bound", "now_error_over_bound")
            row |= zip(errors, (None, None) if timed else figures, strict=True)
            row["since"] = verdict.since.label if verdict.since else ""
            row["last_good"] = verdict.last_good.label if verdict.last_good else ""
            rows.append({**row, "with": changes if name != SAME else "", "reason": verdict.reason})
        return rows

    def _name(self, record: Seen, verdict: Verdict) -> str:
        fails = verdict.verdict == NEW and record["status"] != Status.PASS and len(self.nights) > 1
        return NEWLY_FAILING if fails else verdict.verdict

    def _gravity(self, judged: Judged) -> tuple[object, ...]:
        record, verdict, gates = judged
        wrong = gates and record["status"] == Status.FAULT and verdict.verdict != MISSING
        place = VERDICTS.index(self._name(record, verdict))
        return not gates, not wrong, place, -_size(verdict), record["case_id"]


def _size(verdict: Verdict) -> float:
    return abs(math.log(verdict.now / verdict.before)) if verdict.now and verdict.before else 0.0


def _faults(record: Seen) -> list[tuple[str, str]]:
    return [(record["op"], fault["kind"]) for fault in record.get("faults", ())]


def _is_chosen(record: Seen, settings: Settings) -> bool:
    """A case that `--op` or `--dtype` left out is not missing."""
    dtypes = settings.dtype
    return settings.chooses(record["op"]) and (not dtypes or dtype_of(record) in dtypes)

"""One implementation on one device, followed through its runs."""

import collections
import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ..model.faults import FAULT, JUDGED, PASS, UNSUPPORTED
from ..model.header import Version
from ..model.record import ACCURACY, CONFIRMATION, LATENCY
from ..model.settings import Settings
from ..store import Run
from .times import FASTER, SAME, SLOWER, Seen, is_timed
from .track import MISSING, NEW, NEWLY_FAILING, VERDICTS, Night, Track, Verdict, fault_classes

Key = tuple[str, str]  # measure, case id


def night_of(run: Run, impl: str, records: Iterable[Seen]) -> Night:
    header, own = run.header, run.header.implementations.get(impl, Version())
    commit = (own.commit or "")[:10]
    return Night(
        run.id,
        header.started[:16].replace("T", " "),
        f"{commit}+changes" if commit and own.dirty else commit,
        own.source_hash or "",
        tuple(header.versions.items()),
        sum(record["measure"] == LATENCY for record in records),
    )


def version_changes(before: Night | None, now: Night) -> str:
    old = dict(before.versions) if before else {}
    return ", ".join(f"{n} {old[n]} to {v}" for n, v in now.versions if old.get(n, v) != v)


def dtype_of(record: Seen) -> str:
    return record.get("case", {}).get("dtype", "")


class Series:
    """Give it runs, oldest first. It keeps the verdicts of the last, and a summary of each."""

    def __init__(self, every_fault_gates: bool) -> None:
        self._every_fault_gates = every_fault_gates
        self._tracks: dict[Key, Track] = collections.defaultdict(Track)
        self._first_us: dict[Key, float] = {}
        self._again: dict[str, Seen] = {}
        self._judged: dict[Key, Seen] = {}
        self._last: list[tuple[Seen, Verdict, bool]] = []
        self.nights: list[Night] = []
        self.steps: list[dict[str, Any]] = []
        self.history: list[dict[str, Any]] = []

    def add(
        self, run: Run, impl: str, records: Sequence[Seen], accepted: Collection[Key] = ()
    ) -> None:
        records = [record for record in records if record["impl"] == impl]
        night, settings = night_of(run, impl, records), run.header.settings or Settings()
        gating = set(settings.fail_on)
        again = {r["case_id"]: r for r in records if r["measure"] == CONFIRMATION}
        # Only the two sides of one run were measured again together.
        before_again = self._again if self.nights and self.nights[-1].run == run.id else {}
        present = {(r["measure"], r["case_id"]): r for r in records}
        judged = {
            key: record
            for key, record in present.items()
            if key[0] in (ACCURACY, LATENCY) and record["status"] in JUDGED
        }
        faults_began = self._faults_began()
        self._last = []
        for key, record in judged.items():
            track, second = self._tracks[key], again.get(key[1]) if key[0] == LATENCY else None
            old = set() if self._every_fault_gates else track.classes or set()
            began = next((faults_began[f] for f in _faults(record) if f in faults_began), None)
            verdict = track.step(
                record, night, second, before_again.get(key[1]), key in accepted, began
            )
            faulty = record["status"] == FAULT and bool(
                (fault_classes(record, False) - old) & gating
            )
            self._last.append((record, verdict, faulty or verdict.verdict == SLOWER))
        for key in self._judged.keys() - judged.keys():
            if _is_chosen(self._judged[key], settings):
                gone = self._judged.pop(key)
                reason = present.get(key, {}).get("reason", "this run has no verdict on it")
                if removed := (key[0], gone["op"]) in present:
                    reason = "the function is no longer there"
                refused = present.get(key, {}).get("status") == UNSUPPORTED
                # A change that takes a working call away has made it wrong.
                worked = gone["status"] == PASS and self.nights[-1].run == run.id
                self._last.append((gone, Verdict(MISSING, reason), worked and (removed or refused)))
        self._note(night, judged)
        self._judged.update(judged)
        self._again = again
        self.nights.append(night)

    def _faults_began(self) -> dict[tuple[str, str], Night]:
        """For each op and kind of fault in the last run, the latest night on which it began."""
        dated = [(v.since, r) for r, v, _ in self._last if v.since and r["status"] != PASS]
        dated.sort(key=lambda entry: entry[0].started)
        return {fault: since for since, record in dated for fault in _faults(record)}

    def _note(self, night: Night, judged: Mapping[Key, Seen]) -> None:
        where = {"run": night.run, "started": night.started, "commit": night.commit}
        logs, counts = collections.defaultdict(list), collections.Counter[tuple[str, bool]]()
        for key, record in judged.items():
            counts[record["op"], record["status"] == PASS] += 1
            if key[0] == LATENCY and is_timed(record):
                first_us = self._first_us.setdefault(key, record["time_us"])
                logs[record["op"]].append(math.log(record["time_us"] / first_us))
        for op in sorted({op for op, _ in counts}):
            relative = math.exp(statistics.fmean(logs[op])) if logs[op] else math.nan
            figures = {"passing": counts[op, True], "failing": counts[op, False]}
            self.history.append({**where, "op": op, **figures, "relative_time": relative})

        began = collections.defaultdict(list)
        for record, verdict, _ in self._last if self.nights else ():
            if verdict.since is night or verdict.verdict == "fixed":
                name = NEWLY_FAILING if verdict.verdict == NEW else verdict.verdict
                began[name, record["op"]].append(verdict)
        for (name, op), verdicts in began.items():
            ratios = [v.now / v.before for v in verdicts if v.now and v.before]
            ratio = statistics.median(ratios) if name in (SLOWER, FASTER) else math.nan
            facts = {"commit_before": self.nights[-1].commit, "verdict": name, "op": op}
            changes = version_changes(self.nights[-1], night)
            self.steps.append(
                {**where, **facts, "cases": len(verdicts), "time_factor": ratio, "with": changes}
            )

    def suspects(self) -> list[Seen]:
        """The records whose time has changed, by one measurement."""
        changed = (r for r, verdict, _ in self._last if verdict.verdict in (SLOWER, FASTER))
        return [record for record in changed if record["case_id"] not in self._again]

    def rows(self) -> list[dict[str, Any]]:
        """The last run's verdicts, the gravest first."""
        rows = []
        for record, verdict, gates in self._last:
            name, timed = verdict.verdict, record["measure"] == LATENCY
            if name == NEW and record["status"] != PASS and len(self.nights) > 1:
                name = NEWLY_FAILING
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
        return sorted(
            rows, key=lambda r: (not r["gates"], VERDICTS.index(r["verdict"]), r["case_id"])
        )


def _faults(record: Seen) -> list[tuple[str, str]]:
    return [(record["op"], fault["kind"]) for fault in record.get("faults", ())]


def _is_chosen(record: Seen, settings: Settings) -> bool:
    """A case that `--op` or `--dtype` left out is not missing."""
    ops, dtypes = settings.op, settings.dtype
    return (not ops or record["op"] in ops) and (not dtypes or dtype_of(record) in dtypes)

"""What a series keeps of each night, for the history on the page."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import Any

from ...model.faults import Status
from ...model.record import Measure
from .times import FASTER, SLOWER, is_timed
from .track import FIXED, NEW, NEWLY_FAILING, Judged, Night, version_changes

_PLOTTED_CASES = 7


class History:
    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []  # a row for each change, in the run where it began
        self._by_op: list[dict[str, Any]] = []
        self._first: dict[tuple[str, str], float] = {}
        self._times: dict[str, list[tuple[dict[str, Any], float]]] = collections.defaultdict(list)
        self._changed: dict[str, tuple[bool, float]] = {}  # whether it gates, and its size

    def note(
        self, night: Night, before: Night | None, last: Sequence[Judged], drift: float
    ) -> None:
        where = {"run": night.run, "started": night.started, "commit": night.commit}
        by_op = collections.defaultdict(list)
        for each in last:
            by_op[each.record["op"]].append(each.record)
        for op, records in sorted(by_op.items()):
            passing = sum(record["status"] == Status.PASS for record in records)
            row = {**where, "op": op, "passing": passing, "failing": len(records) - passing}
            logs = []
            for record in (r for r in records if r["measure"] == Measure.LATENCY and is_timed(r)):
                time, key = (
                    math.log(record["time_us"]),
                    (record["case_id"], record.get("method", "")),
                )
                logs.append(time - self._first.setdefault(key, time))
                self._times[record["case_id"]].append((row, math.exp(logs[-1])))
            row["relative_time"] = math.exp(statistics.fmean(logs)) if logs else math.nan
            row |= {"case_id": "", "machine": math.exp(drift)}
            self._by_op.append(row)
        self._changed = {case: (False, size) for case, (_, size) in self._changed.items()}
        for record, verdict, gates in last:
            if verdict.verdict in (SLOWER, FASTER) and verdict.now and verdict.before:
                self._changed[record["case_id"]] = (
                    gates,
                    abs(math.log(verdict.now / verdict.before)),
                )
        if before:
            self._note_steps(night, before, last, where)

    def _note_steps(
        self, night: Night, before: Night, last: Sequence[Judged], where: dict[str, str]
    ) -> None:
        began = collections.defaultdict(list)
        for record, verdict, _ in last:
            if verdict.since is night or verdict.verdict == FIXED:
                name = NEWLY_FAILING if verdict.verdict == NEW else verdict.verdict
                began[name, record["op"]].append(verdict)
        for (name, op), verdicts in began.items():
            ratios = [v.now / v.before for v in verdicts if v.now and v.before]
            ratio = statistics.median(ratios) if ratios and name in (SLOWER, FASTER) else math.nan
            facts = {"commit_before": before.commit, "verdict": name, "op": op}
            changes = version_changes(before, night)
            self.steps.append(
                {**where, **facts, "cases": len(verdicts), "time_factor": ratio, "with": changes}
            )

    def points(self) -> list[dict[str, Any]]:
        """Of the cases whose time has changed most; if none has, of each op."""
        worst = sorted(self._changed, key=self._changed.__getitem__)[::-1][:_PLOTTED_CASES]
        return [
            {**row, "case_id": case, "relative_time": time}
            for case in worst
            for row, time in self._times[case]
        ] or self._by_op

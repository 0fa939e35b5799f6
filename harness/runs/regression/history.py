"""The history on the report's page, for one implementation on one device.

A *night* is one nightly run. A *step* is a change, such as "slower", on the night that it began. A
case *gates* if it makes the run fail. A *culprit* is the commit that bisection blames.
"""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import Any

from ...model.faults import Status
from ...model.record import Measure, Record
from .culprits import NOT_BISECTED, KnownCulprits
from .times import is_timed, time_us
from .verdicts import TIME_CHANGED, AssessedCase, CaseVerdict, Night, version_changes

_PLOTTED_CASES = 7

Row = dict[str, Any]


class History:
    """The points of the history plot, and the steps: a row for each change, where it began."""

    def __init__(self) -> None:
        self.steps: list[Row] = []
        self._op_rows: list[Row] = []  # one for each night and op
        self._first_log_times: dict[tuple[str, str], float] = {}  # by case id and timing method
        # For each case id, its time on each night over its first, with that night's row of its op.
        self._case_times: dict[str, list[tuple[Row, float]]] = collections.defaultdict(list)
        # For each case whose time has changed, whether it gates tonight, and the change's size.
        self._changed: dict[str, tuple[bool, float]] = {}
        self._case_culprits: dict[tuple[str, str], Row] = {}  # by the run id and the case id

    def add(
        self, night: Night, previous: Night | None, cases: Sequence[AssessedCase], drift: float
    ) -> None:
        """Add a night. `drift` is the log of how much slower the machine is than at first."""
        # `NOT_BISECTED` has the columns that name a culprit, each of them empty.
        origin = {
            **NOT_BISECTED,
            "run": night.run,
            "started": night.started,
            "commit": night.commit,
        }
        by_op = collections.defaultdict(list)
        for case in cases:
            by_op[case.record.op].append(case.record)
        for op, records in sorted(by_op.items()):
            self._add_op({**origin, "op": op}, records, drift)
        self._changed = {case_id: (False, size) for case_id, (_, size) in self._changed.items()}
        for record, assessment, gates in cases:
            if assessment.verdict in TIME_CHANGED and assessment.now and assessment.before:
                self._changed[record.case_id] = (gates, assessment.size)
        if previous:
            self._add_steps(night, previous, cases, origin)

    def _add_op(self, row: Row, records: Sequence[Record], drift: float) -> None:
        """Add an op's row for one night: pass counts, and time relative to the first timing."""
        passing = sum(record.status == Status.PASS for record in records)
        row |= {"passing": passing, "failing": len(records) - passing}
        log_ratios = []
        for record in records:
            if record.measure == Measure.LATENCY and is_timed(record):
                log_time = math.log(time_us(record))
                first = self._first_log_times.setdefault((record.case_id, record.method), log_time)
                log_ratios.append(log_time - first)
                self._case_times[record.case_id].append((row, math.exp(log_time - first)))
        row["relative_time"] = math.exp(statistics.fmean(log_ratios)) if log_ratios else math.nan
        row |= {"case_id": "", "machine": math.exp(drift)}
        self._op_rows.append(row)

    def _add_steps(
        self, night: Night, previous: Night, cases: Sequence[AssessedCase], origin: Row
    ) -> None:
        """Record the changes that began on this night, one row per verdict and op."""
        begun = collections.defaultdict(list)
        for record, assessment, _ in cases:
            verdict = assessment.verdict
            if assessment.since is night or verdict == CaseVerdict.FIXED:
                verdict = CaseVerdict.NEWLY_FAILING if verdict == CaseVerdict.NEW else verdict
                begun[verdict, record.op].append(assessment)
        for (verdict, op), assessments in begun.items():
            ratios = [a.now / a.before for a in assessments if a.now and a.before]
            has_factor = ratios and verdict in TIME_CHANGED
            self.steps.append(
                {
                    **origin,
                    "commit_before": previous.commit,
                    "verdict": str(verdict),
                    "op": op,
                    "cases": len(assessments),
                    "time_factor": statistics.median(ratios) if has_factor else math.nan,
                    "with": version_changes(previous, night),  # of the driver, torch or Triton
                }
            )

    def add_culprits(self, cases: Sequence[AssessedCase], known: KnownCulprits) -> None:
        """Name the bisected commits in the steps and the points at which these cases changed."""
        found = collections.defaultdict(list)
        for case in cases:
            culprit, since = known.of(case), case.assessment.since
            if culprit and culprit.commit and since:
                found[since.run, case.record.op, str(culprit.verdict)].append(culprit.columns)
                self._case_culprits[since.run, case.record.case_id] = culprit.columns
        for step in self.steps:
            if columns := found.get((step["run"], step["op"], step["verdict"])):
                step |= {n: ", ".join(dict.fromkeys(c[n] for c in columns)) for n in NOT_BISECTED}

    def points(self) -> list[Row]:
        """Return the points of the cases whose time changed most or, if none did, of each op."""
        worst = sorted(self._changed, key=self._changed.__getitem__)[::-1][:_PLOTTED_CASES]
        points = [
            {**row, "case_id": case_id, "relative_time": time}
            | self._case_culprits.get((row["run"], case_id), {})
            for case_id in worst
            for row, time in self._case_times[case_id]
        ]
        bisected = {
            (step["run"], step["op"]): step for step in self.steps if step["bisected_commit"]
        }
        return points or [
            row | {name: bisected.get((row["run"], row["op"]), row)[name] for name in NOT_BISECTED}
            for row in self._op_rows
        ]

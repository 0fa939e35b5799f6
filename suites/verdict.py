"""The verdict on a pytest session. Under xdist it covers the runs of all the processes together."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.runs.results.case_counts import (
    CaseCounts,
    no_kernel_lines,
    ops_without_a_kernel,
    total_case_counts,
)
from harness.runs.results.verdict import doubts_about
from harness.store.folder import Run

from .speed_table import speed_lines


class SessionVerdict:
    """A session's closing lines, and its `doubts`: the reasons why it is inconclusive, if it is."""

    def __init__(self, summaries: Sequence[dict[str, Any]]) -> None:
        """Take the result of `Engine.process_summary` from each process."""
        self._summaries = summaries
        self._runs = [Run.open(Path(summary["folder"])) for summary in summaries]
        self._records = [record for run in self._runs for record in run.records([])]
        # A process that was handed only cases to skip leaves a run that is not complete.
        self.doubts = doubts_about(max(self._runs, key=lambda run: run.complete), self._records)

    def lines(self) -> list[str]:
        """Return the lines of the session's summary for pytest's terminal report."""
        header = self._runs[0].header
        methods = {run.header.timing_method for run in self._runs} - {None}
        fixed = set.intersection(*(set(summary["now_passing"]) for summary in self._summaries))
        counts = [CaseCounts(**summary["case_counts"]) for summary in self._summaries]
        return [
            f"{header.vendor}, {header.evidence}: {header.device}",
            *header.notes,
            *(f"timing: {method}" for method in methods),
            *(f"this known failure now passes: {entry}" for entry in sorted(fixed)),
            *no_kernel_lines(ops_without_a_kernel(self._records)),
            *(f"Inconclusive: {doubt}." for doubt in self.doubts),
            *(f"run: {run.folder}" for run in self._runs),
            str(total_case_counts(counts)),
            *speed_lines(self._records),
        ]

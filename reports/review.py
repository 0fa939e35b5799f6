"""A review: the verdicts of one run against earlier runs, as a headline and as sections.

Each case gets a verdict, such as "same", "slower" or "newly failing". A night is one nightly run. A
culprit is the result of bisecting the commits between two nights for a change, and its `subject` is
the first line of the commit's message. An anchor is an HTML id to link to.
"""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from .faults import FaultAnchors
from .grid import ID, anchor, link_column
from .kernels import bytes_text, without_empty_columns
from .page import MAX_ROWS, Section
from .verdict import Verdict, counted

_NUMBERS = ["before_us", "now_us", "before_error_over_bound", "now_error_over_bound"]
_BYTES = ["before_extra_bytes", "now_extra_bytes"]
# The first bad commit or night, the last good one, any change of driver, torch or Triton between
# them, and the reason for the verdict.
_EXPLANATIONS = ["since", "last_good", "with", "reason"]
_COLUMNS = [
    *("bisected_commit", "bisected_subject"),
    *("verdict", "gates", "measure", "op", "dtype", "case_id"),
    *_NUMBERS,
    *_EXPLANATIONS,
    *("first_night", "what_changed", *_BYTES),
]
_FAILURE_WORDS = {"slower": "slower", "more memory": "heavier on memory", "missing": "missing"}


def _failure_word(verdict: str) -> str:
    """Return the word by which a summary counts a case that gates with this verdict."""
    return _FAILURE_WORDS.get(verdict, "wrong")


def times_of(row: Mapping[str, Any]) -> str:
    """Return a row's two times as "50 to 60 us", or "" if it has no earlier time."""
    return f"{row['before_us']:.4g} to {row['now_us']:.4g} us" if row["before_us"] else ""


def bisected_to(row: Mapping[str, Any]) -> str:
    """Return "bisected to 1a2b3c4 (its subject)", or "" if the row's change has no known commit."""
    commit = _commit_of(row)
    return f"bisected to {commit}" if commit else ""


def _commit_of(row: Mapping[str, Any]) -> str:
    """Return the bisected commit as "1a2b3c4 (its subject)", or "" if there is none."""
    commit, subject = row["bisected_commit"], row["bisected_subject"]
    return f"{commit} ({subject})" if commit else ""


def _first_three(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (" and others" if len(names) > 3 else "")


def _table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Return rows of verdicts as a table, adding `time_factor`: the time now over that before."""
    table = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_NUMBERS + _BYTES, float))
    table.insert(_COLUMNS.index("now_us") + 1, "time_factor", table["now_us"] / table["before_us"])
    return table


@dataclass(frozen=True)
class Review:
    """What changed in one implementation's run, compared with its history or with a baseline.

    Attributes:
        title: What was judged, as `verdict.title_of` words it.
        vendor, impl, run: The vendor, the implementation's name and the run's id.
        earlier_runs: How many runs this one was compared with.
        version_changes: What changed in the driver, torch or Triton since the previous run.
        lines: Paragraphs that introduce the table of verdicts.
        rows: A verdict for each case and measure, the worst first, with the keys of `_COLUMNS`.
            For example: `{"verdict": "slower", "gates": True, "before_us": 50, "now_us": 60, ...}`.
        history: The points of the history plot: one for each run, and each case or op.
        steps: A row for each change, with the run where it began.
        doubts: Reasons why the run proves too little.
        notes: Further sentences, which do not change the exit status.
        culprits: The results of bisection, in this run or earlier, for the changes not yet fixed.
    """

    title: str
    vendor: str
    impl: str
    run: str
    earlier_runs: int
    version_changes: str
    lines: Sequence[str]
    rows: Sequence[Mapping[str, Any]]
    history: Sequence[Mapping[str, Any]] = ()
    steps: Sequence[Mapping[str, Any]] = ()
    doubts: Sequence[str] = ()
    notes: Sequence[str] = ()
    culprits: Sequence[Mapping[str, Any]] = ()

    @functools.cached_property
    def cases(self) -> list[Mapping[str, Any]]:
        """The rows, counting a case once if its check and its timing have the same verdict."""
        distinct: dict[tuple[object, ...], Mapping[str, Any]] = {}
        for row in self.rows:
            distinct.setdefault((row["case_id"], row["verdict"], row["gates"]), row)
        return list(distinct.values())

    @property
    def failing(self) -> list[Mapping[str, Any]]:
        return [row for row in self.cases if row["gates"]]

    @property
    def changed(self) -> list[Mapping[str, Any]]:
        """The cases that gate, or whose verdict is anything but `same` or `new`."""
        return [row for row in self.cases if row["gates"] or row["verdict"] not in ("same", "new")]

    @property
    def counts(self) -> dict[str, int]:
        """The number of cases with each verdict."""
        return dict(collections.Counter(row["verdict"] for row in self.cases))

    def table(self) -> pd.DataFrame:
        return _table(self.rows)

    @property
    def history_anchor(self) -> str:
        return anchor(self.run, self.impl) if self.history else ""

    def _anchor(self, row: Mapping[str, Any]) -> str:
        return anchor(self.run, self.impl, "verdict", row["measure"], row["case_id"])

    def anchor_of_first(self, verdict: str, op: str) -> str:
        """Return the anchor of the worst case of `op` that has this verdict now, or ""."""
        rows = (row for row in self.changed if (row["verdict"], row["op"]) == (verdict, op))
        return next(map(self._anchor, rows), "")

    def _summary(self) -> str:
        """Return the headline, such as "2 cases slower, since 1a2b3c4"."""
        counts_by_word = collections.Counter(_failure_word(row["verdict"]) for row in self.failing)
        if counts_by_word:
            summary = " and ".join(
                f"{counted(count, 'case')} {word}" for word, count in counts_by_word.items()
            )
            if commits := list(dict.fromkeys(filter(None, map(_commit_of, self.failing)))):
                summary += f", bisected to {_first_three(commits)}"
            others = (row for row in self.failing if not row["bisected_commit"])
            since = list(dict.fromkeys(row["since"] for row in others if row["since"]))
            if since and self.history and self.earlier_runs:
                summary += f"{'; the rest' if commits else ','} since {_first_three(since)}"
        elif newly_failing := self.counts.get("newly failing"):
            summary = f"{newly_failing:,} newly failing, all known failures or outside --fail-on"
        else:
            summary = (
                "nothing became wrong or slower" if self.earlier_runs else "no fault that gates"
            )
        not_gating = collections.Counter(row["verdict"] for row in self.cases if not row["gates"])
        notable = ("error grown", "missing", "unsure")
        if remarks := [
            f"{not_gating[verdict]:,} {verdict}" for verdict in notable if not_gating[verdict]
        ]:
            summary += f" ({', '.join(remarks)})"
        return summary + ("" if self.earlier_runs else "; there is no history yet")

    @functools.cached_property
    def verdict(self) -> Verdict:
        """Return the review's verdict, with its worst failing case and its notes."""
        notes = list(self.notes)
        if self.version_changes:
            notes.append(f"Changed: {self.version_changes}")
        worst = link = ""
        if self.failing:
            row = self.failing[0]
            worst, link = f"{row['case_id']}, {_describe_change(row)}", self._anchor(row)
        return Verdict(
            self.title, self._summary(), len(self.failing), self.doubts, worst, link, notes
        )

    def changes(self, fault_anchors: FaultAnchors) -> pd.DataFrame:
        """Return the changed cases as a table with links, leaving out the empty columns.

        A slower case links to the history plot. Any other links to its fault, if `fault_anchors`
        has one under the run, the implementation and the case id.
        """
        table = _table(self.changed)
        # A night's own commit beside a bisected change would be taken for its cause.
        table.loc[table["bisected_commit"] != "", ["since", "last_good"]] = ""
        leading = ["bisected_commit", "bisected_subject", "verdict", "time_factor", "what_changed"]
        shown = table[[*leading, "case_id", *_NUMBERS, *_BYTES, *_EXPLANATIONS]]
        links = [
            self.history_anchor
            if row["verdict"] == "slower"
            else fault_anchors.get((self.run, self.impl, row["case_id"]), "")
            for row in self.changed
        ]
        hidden = {ID: list(map(self._anchor, self.changed)), link_column("verdict"): links}
        return without_empty_columns(shown).assign(**hidden)

    def sections(self, fault_anchors: FaultAnchors) -> Iterator[Section]:
        """Yield the commits that bisection found, if any, and then the changed cases."""
        if self.culprits:
            lines = list(map(culprit_line, self.culprits))
            yield Section(f"Commits: {self.title}", lines, label="Commits", in_markdown=True)
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in self.counts.items())
        lines = [*self.lines, f"Cases: {counts or 'none'}."]
        yield Section(
            f"Verdicts: {self.title}",
            lines,
            self.changes(fault_anchors),
            label="Verdicts",
            in_markdown=True,
            max_rows=MAX_ROWS,
        )


def _describe_change(row: Mapping[str, Any]) -> str:
    """Return what changed in a failing row, such as "20% slower"."""
    if row["verdict"] == "slower" and row["before_us"]:
        slowdown = f"{row['now_us'] / row['before_us'] - 1:.0%} slower"
        return ": ".join(filter(None, [slowdown, row["what_changed"]]))
    if row["verdict"] == "more memory":
        before, now = (bytes_text(row[name]) for name in _BYTES)
        return f"extra memory {before} to {now}"
    return row["reason"][:120]


def culprit_line(culprit: Mapping[str, Any]) -> str:
    """Return a sentence that says which commit bisection found, or why it found none.

    `or_skipped` lists the commits beside it that could not be judged, and may be the cause instead.
    """
    cases = counted(len(culprit["cases"]), "case")
    word = _failure_word(culprit["verdict"])
    if not culprit["commit"]:
        return f"No commit was found for {cases} {word}: {culprit['reason']}."
    skipped = ", ".join(commit[:10] for commit in culprit["or_skipped"])
    doubt = (
        f"; the cause may also be one of these commits, which could not be judged: {skipped}"
        if skipped
        else ""
    )
    change = f" What changed: {culprit['what_changed']}." if culprit["what_changed"] else ""
    return f"{culprit['commit'][:10]} ({culprit['subject']}) made {cases} {word}{doubt}.{change}"

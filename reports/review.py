"""The verdicts of one run against earlier ones, as a headline and sections."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from .faults import Targets
from .grid import ID, anchor, link_of
from .page import MOST_ROWS, Section
from .verdict import Verdict, counted

_FIGURES = ["before_us", "now_us", "before_error_over_bound", "now_error_over_bound"]
_COLUMNS = [
    *("verdict", "gates", "measure", "op", "dtype", "case_id"),
    *_FIGURES,
    *("since", "last_good", "with", "reason"),
]
_GATING = {"slower": "slower", "missing": "missing"}  # the others are wrong


def times_of(row: Mapping[str, Any]) -> str:
    return f"{row['before_us']:.4g} to {row['now_us']:.4g} us" if row["before_us"] else ""


def _table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_FIGURES, float))
    table.insert(8, "time_factor", table["now_us"] / table["before_us"])
    return table


@dataclass(frozen=True)
class Review:
    title: str
    vendor: str
    impl: str
    run: str
    earlier_runs: int
    version_changes: str  # of the driver, torch or Triton, since the run before
    lines: Sequence[str]
    rows: Sequence[Mapping[str, Any]]  # a verdict for each case, the gravest first
    history: Sequence[Mapping[str, Any]] = ()  # a row for each run, and case or op
    steps: Sequence[Mapping[str, Any]] = ()  # a row for each change, in the run where it began
    doubts: Sequence[str] = ()
    notes: Sequence[str] = ()
    culprits: Sequence[Mapping[str, Any]] = ()

    @functools.cached_property
    def cases(self) -> list[Mapping[str, Any]]:
        """The rows, with one for a case that was checked and timed to the same verdict."""
        once: dict[tuple[object, ...], Mapping[str, Any]] = {}
        for row in self.rows:
            once.setdefault((row["case_id"], row["verdict"], row["gates"]), row)
        return list(once.values())

    @property
    def failing(self) -> list[Mapping[str, Any]]:
        return [row for row in self.cases if row["gates"]]

    @property
    def changed(self) -> list[Mapping[str, Any]]:
        """The cases that a reader should see."""
        return [row for row in self.cases if row["gates"] or row["verdict"] not in ("same", "new")]

    @property
    def counts(self) -> dict[str, int]:
        return dict(collections.Counter(row["verdict"] for row in self.cases))

    def table(self) -> pd.DataFrame:
        return _table(self.rows)

    @property
    def history_anchor(self) -> str:
        return anchor(self.run, self.impl) if self.history else ""

    def _anchor(self, row: Mapping[str, Any]) -> str:
        return anchor(self.run, self.impl, "verdict", row["measure"], row["case_id"])

    def first_of(self, verdict: str, op: str) -> str:
        """The anchor of the gravest such case, if there still is one."""
        rows = (row for row in self.changed if (row["verdict"], row["op"]) == (verdict, op))
        return next(map(self._anchor, rows), "")

    def _summary(self) -> str:
        kinds = collections.Counter(_GATING.get(row["verdict"], "wrong") for row in self.failing)
        if kinds:
            said = " and ".join(f"{counted(count, 'case')} {word}" for word, count in kinds.items())
            since = list(dict.fromkeys(row["since"] for row in self.failing if row["since"]))
            if since and self.history and self.earlier_runs:
                said += f", since {', '.join(since[:3])}" + " and others" * (len(since) > 3)
        elif excused := self.counts.get("newly failing"):
            said = f"{excused:,} newly failing, all known failures or outside --fail-on"
        else:
            said = "nothing became wrong or slower" if self.earlier_runs else "no fault that gates"
        rest = collections.Counter(row["verdict"] for row in self.cases if not row["gates"])
        if others := [f"{rest[n]:,} {n}" for n in ("error grown", "missing", "unsure") if rest[n]]:
            said += f" ({', '.join(others)})"
        return said + ("" if self.earlier_runs else "; there is no history yet")

    @functools.cached_property
    def verdict(self) -> Verdict:
        notes = [
            *self.notes,
            *([f"Changed: {self.version_changes}"] if self.version_changes else []),
        ]
        if found := list(dict.fromkeys(filter(None, map(_commit, self.culprits)))):
            notes.append(f"Bisected to {' and '.join(found)}")
        worst = link = ""
        for row in self.failing[:1]:
            worst, link = f"{row['case_id']}, {_change(row)}", self._anchor(row)
        return Verdict(
            self.title, self._summary(), len(self.failing), self.doubts, worst, link, notes
        )

    def changes(self, targets: Targets) -> pd.DataFrame:
        """`changed`, without the columns that none of them fills."""
        table = _table(self.changed)
        shown = table[["verdict", "time_factor", "case_id", *_FIGURES, *_COLUMNS[-4:]]]
        links = [
            self.history_anchor
            if row["verdict"] == "slower"
            else targets.get((self.run, self.impl, row["case_id"]), "")
            for row in self.changed
        ]
        hidden = {ID: list(map(self._anchor, self.changed)), link_of("verdict"): links}
        return shown.loc[:, (shown.notna() & (shown != "")).any()].assign(**hidden)

    def sections(self, targets: Targets) -> Iterator[Section]:
        if self.culprits:
            lines = list(map(culprit_line, self.culprits))
            rows = [(_commit(c), c["verdict"], case) for c in self.culprits for case in c["cases"]]
            table = pd.DataFrame(rows, columns=["commit", "verdict", "case_id"])
            table[link_of("verdict")] = (
                table["case_id"]
                .map({row["case_id"]: self._anchor(row) for row in self.changed})
                .fillna("")
            )
            yield Section(f"Commits: {self.title}", lines, table, in_brief=True)
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in self.counts.items())
        lines = [*self.lines, f"Cases: {counts or 'none'}."]
        yield Section(
            f"Verdicts: {self.title}",
            lines,
            self.changes(targets),
            in_brief=True,
            most_rows=MOST_ROWS,
        )


def _change(row: Mapping[str, Any]) -> str:
    if row["verdict"] == "slower" and row["before_us"]:
        return f"{row['now_us'] / row['before_us'] - 1:.0%} slower"
    return row["reason"][:120]


def _commit(culprit: Mapping[str, Any]) -> str:
    return f"{culprit['commit'][:10]} ({culprit['subject']})" if culprit["commit"] else ""


def culprit_line(culprit: Mapping[str, Any]) -> str:
    cases = counted(len(culprit["cases"]), "case")
    word = _GATING.get(culprit["verdict"], "wrong")
    if not culprit["commit"]:
        return f"No commit was found for {cases} {word}: {culprit['reason']}."
    skipped = ", ".join(commit[:10] for commit in culprit["or_skipped"])
    doubt = f"; or one before it that could not be judged did: {skipped}" if skipped else ""
    return f"{_commit(culprit)} made {cases} {word}{doubt}."

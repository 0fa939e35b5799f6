"""The verdicts of one run against earlier ones, as a headline and sections."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from .page import Section

_FIGURES = ["before_us", "now_us", "before_error_over_bound", "now_error_over_bound"]
_COLUMNS = [
    *("verdict", "gates", "measure", "op", "dtype", "case_id"),
    *_FIGURES,
    *("since", "last_good", "with", "reason"),
]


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
    history: Sequence[Mapping[str, Any]] = ()  # a row for each run and op
    steps: Sequence[Mapping[str, Any]] = ()  # a row for each change, in the run where it began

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

    def headline(self) -> str:
        slower = sum(row["verdict"] == "slower" for row in self.failing)
        counts = {"wrong": len(self.failing) - slower, "slower": slower}
        if found := [f"{n:,} case{'s' if n > 1 else ''} {word}" for word, n in counts.items() if n]:
            since = list(dict.fromkeys(row["since"] for row in self.failing if row["since"]))
            said = " and ".join(found)
            if since and self.history and self.earlier_runs:
                said += f", since {', '.join(since[:3])}" + (
                    " and others" if len(since) > 3 else ""
                )
        elif excused := self.counts.get("newly failing"):
            said = f"{excused:,} newly failing, all known failures or outside --fail-on"
        else:
            said = "nothing became wrong or slower" if self.earlier_runs else "no fault that gates"
        notable = ("error grown", "missing", "unsure")
        if others := [f"{self.counts[name]:,} {name}" for name in notable if name in self.counts]:
            said += f" ({', '.join(others)})"
        said += "" if self.earlier_runs else "; there is no history yet"
        changed = f" Changed: {self.version_changes}." if self.version_changes else ""
        return f"{self.title}: {said}.{changed}"

    def changes(self) -> pd.DataFrame:
        """`changed`, without the columns that none of them fills."""
        table = _table(self.changed)
        shown = table[["verdict", "case_id", "time_factor", *_FIGURES, *_COLUMNS[-4:]]]
        return shown.loc[:, (shown.notna() & (shown != "")).any()]

    def sections(self) -> Iterator[Section]:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in self.counts.items())
        yield Section(f"Verdicts: {self.title}", [*self.lines, f"Cases: {counts}."], self.changes())

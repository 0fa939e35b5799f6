"""What reports are made from, and the tables that they show."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .grid import link_of
from .groups import MOST_OPS

FAILING = ("fault", "known_failure")
_CASE = [
    "vendor",
    "device",
    "impl",
    "op",
    "dtype",
    "shape",
    "arguments",
    "layouts",
    "values",
    "seed",
]
_VERDICT = ["evidence", "status", "kind"]
_ORIGIN = ["detail", "case_id", "run"]
_VERSION = ["source_hash", "earlier_version"]
_RENAMED = {
    "error_ratio": "error_over_bound",
    "aten_error_ratio": "aten_error_over_bound",
    "gbps": "bandwidth_gb_per_s",
    "copy_gbps": "copy_bandwidth_gb_per_s",
    "speedup": "speedup_over_aten",
    "dropped": "dropped_samples",
}
CHANGING = ["changing_host_us", "aten_changing_host_us", "first_call_us", "builds"]
_FIGURES = {
    "accuracy": ["error_ratio", "aten_error_ratio", "max_abs_error", "dispatches"],
    "latency": [
        *("time_us", "time_low_us", "time_high_us", "host_us", "aten_time_us", "aten_host_us"),
        *("speedup", "bytes_moved", "gbps", "copy_gbps", "share_of_copy", "dropped", "flags"),
        *("method", "count", "flops", "tflops", "share_of_roofline", *CHANGING),
    ],
    "compile": [
        "kernel",
        "architecture",
        "registers",
        "spill_bytes",
        "shared_bytes",
        "buffer_bytes",
        "programs_per_core",
    ],
}
MEASURES = tuple(_FIGURES)


@dataclass(frozen=True)
class Source:
    """A run that a side draws on."""

    run: str
    folder: Path
    started: str
    device: str
    evidence: str
    versions: str = ""
    source_hashes: Mapping[str, str] = field(default_factory=dict)
    reference: bool = False  # shipped with the package
    earlier_version: bool = False  # of the code, than the side's newest run
    nightly: bool = False
    complete: bool = True
    notes: tuple[str, ...] = ()
    findings: tuple[Mapping[str, Any], ...] = ()
    profile: str = ""  # empty if the user chose the cases
    flags: tuple[str, ...] = ()  # those that name its implementation and specs

    def __str__(self) -> str:
        facts = [f"{self.evidence}: {self.device}", self.versions, f"{self.started} UTC"]
        if self.profile:
            facts.insert(1, f"{self.profile} profile")
        if not self.complete:
            facts.append("INCOMPLETE")
        if self.earlier_version:
            facts.append("of an EARLIER VERSION of the code")
        kind = "reference run" if self.reference else "run"
        return f"{kind} {self.run} ({'; '.join(filter(None, facts))})"


@dataclass(frozen=True)
class Subject:
    """One implementation on a side."""

    impl: str
    title: str
    newest_run: str
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Side:
    """The results of one device or run: a row for each record."""

    label: str
    table: pd.DataFrame
    sources: tuple[Source, ...]
    subjects: tuple[Subject, ...] = ()
    missing_dtypes: tuple[str, ...] = ()  # those that its device does not have

    @property
    def title(self) -> str:
        cards = {s.device for s in self.sources if s.evidence in ("measured", "imported")}
        return f"{self.label}, {min(cards)}" if any(cards) else self.label

    @property
    def has_many_ops(self) -> bool:
        return self.table["op"][self.table["status"] != "not_provided"].nunique() > MOST_OPS

    def dtype_lacked_for(self, case_id: str) -> str:
        """Return the dtype that keeps the device from running the case, if there is one."""
        return next(
            (name for name in self.missing_dtypes if re.search(rf"\b{name}\b", case_id)), ""
        )

    def marked(self) -> "Side":
        """With what an earlier version of the code gave under a name of its own."""
        impl = self.table["impl"]
        impl = impl.mask(self.table["earlier_version"], impl + " (earlier version)")
        return replace(self, table=self.table.assign(impl=impl))

    def rows(self, measure: str) -> pd.DataFrame:
        return self.table[
            (self.table["measure"] == measure) & (self.table["status"] != "not_provided")
        ]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for source in self.sources for note in source.notes))


def counted_as(rows: pd.DataFrame) -> pd.Series:
    """The statuses, with passes that compared no value apart from the others."""
    statuses = rows["status"]
    for flag in ("both_raise", "empty"):
        statuses = statuses.mask((statuses == "pass") & (rows["flags"] == flag), flag)
    return statuses


def geomean(values: pd.Series) -> float:
    numbers = values.to_numpy(float)
    numbers = numbers[numbers > 0]
    return float(np.exp(np.log(numbers).mean())) if len(numbers) else np.nan


def case_table(sides: Sequence[Side], measure: str) -> pd.DataFrame:
    """One row a case, with units in the column names."""
    rows = pd.concat(side.table.assign(notes=" ".join(side.notes)) for side in sides)
    columns = [*_CASE, *_VERDICT, *_FIGURES[measure], *_ORIGIN, "notes", *_VERSION]
    table = rows[rows["measure"] == measure][columns].rename(columns=_RENAMED)
    return table.sort_values(["impl", "op", "case_id"], kind="stable")


def verdict_matrix(side: Side) -> pd.DataFrame:
    """Op by dtype: how many of the judged cases pass. The column `link` leads to faults."""

    rows, key = side.rows("accuracy"), ["impl", "op", "dtype"]
    statuses = counted_as(rows)
    tallies = {"passed": statuses == "pass", "failed": statuses.isin(FAILING), "status": statuses}
    cells = (
        rows[[*key, "link"]].assign(**tallies).sort_values("link", ascending=False, kind="stable")
    )
    cells = cells.groupby(key).agg(
        {"passed": "sum", "failed": "sum", "status": "first", "link": "first"}
    )
    cells["text"] = [
        f"{failed} of {passed + failed} fail"
        if failed
        else f"{passed} pass"
        if passed
        else status.replace("_", " ")
        for passed, failed, status, _ in cells.to_numpy()
    ]
    matrix, links = (
        cells[name].unstack(fill_value="").rename(columns={"": "all dtypes"})
        for name in ("text", "link")
    )
    order = sorted(matrix.columns, key=lambda dtype: ("float" not in dtype, dtype))
    return matrix[order].join(links.rename(columns=link_of)).reset_index()


def coverage(side: Side) -> pd.DataFrame:
    """For each implementation, how many of the ops came to what."""
    rows = side.table[side.table["measure"] == "accuracy"]
    statuses = counted_as(rows)
    facts = {
        "ops_judged": statuses.isin(["pass", *FAILING]),
        "failing": statuses.isin(FAILING),
        "not_provided": statuses == "not_provided",
    }
    ops = rows[["impl", "op"]].assign(**facts).groupby(["impl", "op"]).any()
    ops["not_checked"] = ~ops["ops_judged"] & ~ops["not_provided"]
    return ops.groupby("impl").sum().reset_index()


def error_summary(side: Side) -> pd.DataFrame:
    rows = side.rows("accuracy").dropna(subset=["error_ratio"])
    worst = rows.groupby(["impl", "op", "dtype"])[["error_ratio", "aten_error_ratio"]].max()
    return worst.rename(columns=_RENAMED).reset_index()


def speed_summary(side: Side) -> pd.DataFrame:
    return (
        side.rows("latency")
        .dropna(subset=["speedup"])
        .groupby(["impl", "op", "evidence"])
        .agg(
            cases=("speedup", "size"),
            share_of_copy=("share_of_copy", geomean),
            worst_share_of_copy=("share_of_copy", "min"),
            speedup_over_aten=("speedup", geomean),
            worst_speedup=("speedup", "min"),
        )
        .reset_index()
    )


def speed_matrix(side: Side) -> pd.DataFrame:
    """Op by dtype."""
    rows = side.rows("latency").dropna(subset=["speedup"])
    means = rows.groupby(["impl", "op", "dtype"])[["speedup", "share_of_copy"]].agg(geomean)
    shares = means["share_of_copy"].map(lambda share: f", {share:.0%}" if share > 0 else "")
    return (means["speedup"].map("{:.2f}x".format) + shares).unstack(fill_value="").reset_index()


def _weighed(latency: pd.DataFrame) -> pd.DataFrame:
    """Only a time that is right and believed counts, on either side."""
    rows = latency.dropna(subset=["count"])
    believed = rows["speedup"].notna() | (rows["evidence"] == "emulated")
    timed = (rows["status"] == "pass") & believed & rows["aten_time_us"].notna()
    weight = rows["count"].where(timed, 0) / 1e3
    return rows.assign(
        calls=rows["count"].where(timed, 0),
        calls_left_out=rows["count"].where(~timed, 0),
        aten_ms=weight * rows["aten_time_us"].fillna(0),
        ms=weight * rows["time_us"].fillna(0),
    )


_WEIGHED = ["calls", "calls_left_out", "aten_ms", "ms"]


def workload(latency: pd.DataFrame) -> pd.DataFrame:
    """For each implementation, the time of a step: each case's time by its count."""
    return _weighed(latency).groupby(["impl", "evidence"])[_WEIGHED].sum().reset_index()


def workload_by_op(latency: pd.DataFrame) -> pd.DataFrame:
    return _weighed(latency).groupby(["impl", "op"])[_WEIGHED].sum().reset_index()

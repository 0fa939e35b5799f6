"""The input of every report, which is a `Side`, and the tables that are derived from it.

A record's `measure` is "accuracy", "latency" or "compile". Its status is `not_provided` if the
implementation lacks the op. The workload is the user's list of cases, each with the `count` of its
calls in one step of a model.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .grid import parts_column
from .groups import MAX_OPS

FAILING = ("fault", "known_failure")
# The broad classes of input on which kernels go wrong. The column `sorts` has each case's.
BROAD_INPUT_CLASSES = ("strided inputs", "sizes past a tile", "unusual values")
STRIDED, LARGE, UNUSUAL = BROAD_INPUT_CLASSES

# The columns of the CSV files, in groups.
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
# The names that the CSV files and the pages use for some fields of a record.
_RENAMED = {
    "error_ratio": "error_over_bound",
    "aten_error_ratio": "aten_error_over_bound",
    "gbps": "bandwidth_gb_per_s",
    "copy_gbps": "copy_bandwidth_gb_per_s",
    "speedup": "speedup_over_aten",
    "dropped": "dropped_samples",
}
# The columns of the benchmark in which every call has a new shape.
CHANGING_SHAPE_COLUMNS = ["changing_host_us", "aten_changing_host_us", "first_call_us", "builds"]
# The columns that explain a time, as a page shows them. `limit` is what bounds the call's speed,
# and `graph_time_us` is its time in a CUDA graph.
EXPLAINING_COLUMNS = [
    *("limit", "launches", "extra_bytes", "aten_extra_bytes"),
    *("graph_time_us", "aten_graph_time_us"),
]
_MEASURED = {
    "accuracy": ["error_ratio", "aten_error_ratio", "max_abs_error", "dispatches"],
    "latency": [
        *("time_us", "time_low_us", "time_high_us", "host_us", "aten_time_us", "aten_host_us"),
        *("speedup", "bytes_moved", "gbps", "copy_gbps", "share_of_copy", "dropped", "flags"),
        *("method", "count", "flops", "tflops", "share_of_roofline", *CHANGING_SHAPE_COLUMNS),
        *(*EXPLAINING_COLUMNS, "limit_evidence", "graph_note", "profile_note"),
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
MEASURES = tuple(_MEASURED)


@dataclass(frozen=True)
class Source:
    """A run from which some of a side's results come.

    Attributes:
        run, folder, started: The run's id, its folder, and its start time in UTC.
        device: The device's name.
        evidence: "measured", "emulated", "compiled" or "imported".
        versions: The versions of torch, Triton and the driver, as text.
        source_hashes: The hash of each implementation's code.
        reference: Whether this is a reference run that is shipped with the package.
        earlier_version: Whether it ran older code than the side's newest run.
        nightly: Whether `harness nightly` made it.
        complete: Whether it ran to its end.
        notes: Remarks that the run recorded.
        findings: Its bug reports, with the keys of the JSON output. `sorts` adds the classes of
            their input, such as strided.
        left_out: The aten ops that each implementation registers and that have no case, by reason.
        profile: How many cases it tried ("quick", "default" or "long"), or "" if a user chose them.
        flags: The `--impl` and `--spec` flags that would repeat it.
    """

    run: str
    folder: Path
    started: str
    device: str
    evidence: str
    versions: str = ""
    source_hashes: Mapping[str, str] = field(default_factory=dict)
    reference: bool = False
    earlier_version: bool = False
    nightly: bool = False
    complete: bool = True
    notes: tuple[str, ...] = ()
    findings: tuple[Mapping[str, Any], ...] = ()
    profile: str = ""
    flags: tuple[str, ...] = ()
    left_out: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)

    def __str__(self) -> str:
        facts = [f"{self.evidence}: {self.device}", self.versions, f"{self.started} UTC"]
        if self.profile:
            facts.insert(1, f"{self.profile} profile")
        if not self.complete:
            facts.append("INCOMPLETE")
        if self.earlier_version:
            facts.append("of an EARLIER VERSION of the code")
        noun = "reference run" if self.reference else "run"
        return f"{noun} {self.run} ({'; '.join(filter(None, facts))})"


@dataclass(frozen=True)
class SideImplementation:
    """One implementation on a side, with its verdict's title and any reasons to doubt a pass."""

    impl: str
    title: str
    newest_run: str
    doubts: tuple[str, ...] = ()
    is_base: bool = False  # whether it is the older commit in a run with `--against`


@dataclass(frozen=True)
class Side:
    """The current results of one device or one run. A comparison has two sides, hence the name.

    Attributes:
        label: The name by which the user chose it, such as "cuda" or a run's id.
        table: A row for each record, with the columns of the CSV files, and the record itself in
            `record`. For example, `impl="ops", op="prod", measure="accuracy", status="pass"`.
        sources: The runs that the rows come from, oldest first.
        implementations: The implementations that the rows are of.
        missing_dtypes: The dtypes that the device does not have.
        invariants: Whether each invariant holds for each op, with the keys of the JSON output.
    """

    label: str
    table: pd.DataFrame
    sources: tuple[Source, ...]
    implementations: tuple[SideImplementation, ...] = ()
    missing_dtypes: tuple[str, ...] = ()
    invariants: tuple[Mapping[str, Any], ...] = ()

    @property
    def title(self) -> str:
        """The label, and the device's name if a real device ran the cases."""
        devices = {
            source.device for source in self.sources if source.evidence in ("measured", "imported")
        }
        return f"{self.label}, {min(devices)}" if any(devices) else self.label

    @property
    def has_many_ops(self) -> bool:
        """Whether it has so many ops that findings are shown by cause, and each op gets a page."""
        return self.table["op"][self.table["status"] != "not_provided"].nunique() > MAX_OPS

    def missing_dtype_for(self, case_id: str) -> str:
        """Return a dtype that the case needs and the device lacks, or "" if there is none."""
        return next(
            (name for name in self.missing_dtypes if re.search(rf"\b{name}\b", case_id)), ""
        )

    def with_earlier_versions_named(self) -> "Side":
        """Return a copy in which results of older code have "(earlier version)" after `impl`."""
        impl = self.table["impl"]
        impl = impl.mask(self.table["earlier_version"], impl + " (earlier version)")
        return replace(self, table=self.table.assign(impl=impl))

    def rows(self, measure: str) -> pd.DataFrame:
        """Return the rows of one measure, without those whose status is `not_provided`."""
        return self.table[
            (self.table["measure"] == measure) & (self.table["status"] != "not_provided")
        ]

    def counted_cases(self) -> pd.DataFrame:
        """Return the accuracy rows that count towards how well an op was checked.

        The test of an invariant, such as determinism, counts only if it fails, since its pass
        compares no values with the reference's.
        """
        rows = self.rows("accuracy")
        return rows[(rows["invariant"] == "") | rows["status"].isin((*FAILING, "error"))]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for source in self.sources for note in source.notes))


def has_flag(rows: pd.DataFrame, flag: str) -> pd.Series:
    """Return whether each row has this flag. The column `flags` has spaces between them."""
    return rows["flags"].map(lambda flags: flag in flags.split()).astype(bool)


def detailed_statuses(rows: pd.DataFrame) -> pd.Series:
    """Return each row's status, with `both_raise` or `empty` for a pass that compared no values.

    In the first, the implementation and the reference both raised an exception. In the second, the
    result has no elements.
    """
    statuses = rows["status"]
    for flag in ("both_raise", "empty"):
        statuses = statuses.mask((statuses == "pass") & has_flag(rows, flag), flag)
    return statuses


def geomean(values: pd.Series) -> float:
    """Return the geometric mean of the positive values, or NaN if there are none."""
    numbers = values.to_numpy(float)
    numbers = numbers[numbers > 0]
    return float(np.exp(np.log(numbers).mean())) if len(numbers) else np.nan


def case_table(sides: Sequence[Side], measure: str) -> pd.DataFrame:
    """Return the contents of one measure's CSV file: a row for each case."""
    rows = pd.concat(side.table.assign(notes=" ".join(side.notes)) for side in sides)
    columns = [*_CASE, *_VERDICT, *_MEASURED[measure], *_ORIGIN, "notes", *_VERSION]
    table = rows[rows["measure"] == measure][columns].rename(columns=_RENAMED)
    return table.sort_values(["impl", "op", "case_id"], kind="stable")


def error_summary(side: Side) -> pd.DataFrame:
    """Return the worst error over the bound for each op and dtype, beside aten's."""
    rows = side.rows("accuracy").dropna(subset=["error_ratio"])
    worst = rows.groupby(["impl", "op", "dtype"])[["error_ratio", "aten_error_ratio"]].max()
    return worst.rename(columns=_RENAMED).reset_index()


def speed_summary(side: Side) -> pd.DataFrame:
    """Return each op's mean and worst speedup and share of copy bandwidth."""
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
    """Return the mean speedup and share of copy bandwidth, for each op and dtype."""
    rows = side.rows("latency").dropna(subset=["speedup"])
    means = rows.groupby(["impl", "op", "dtype"])[["speedup", "share_of_copy"]].agg(geomean)
    shares = means["share_of_copy"].map(lambda share: f", {share:.0%}" if share > 0 else "")
    texts = (means["speedup"].map("{:.2f}x".format) + shares).unstack(fill_value="")
    # Hidden columns keep the numbers behind each cell's text, for a download.
    parts = pd.Series(means.to_dict("records"), means.index).unstack(fill_value="")
    return texts.join(parts.rename(columns=parts_column)).reset_index()


def _weighted_by_count(latency: pd.DataFrame) -> pd.DataFrame:
    """Add each case's milliseconds for one step, which is its time multiplied by its count.

    A case that is wrong or has no credible time is left out of the totals, aten's included.
    """
    rows = latency.dropna(subset=["count"])
    # A time that is not credible is stored with no speedup. An emulated time never has one.
    credible = rows["speedup"].notna() | (rows["evidence"] == "emulated")
    timed = (rows["status"] == "pass") & credible & rows["aten_time_us"].notna()
    weight = rows["count"].where(timed, 0) / 1e3
    return rows.assign(
        calls=rows["count"].where(timed, 0),
        calls_left_out=rows["count"].where(~timed, 0),
        aten_ms=weight * rows["aten_time_us"].fillna(0),
        ms=weight * rows["time_us"].fillna(0),
    )


_WORKLOAD_COLUMNS = ["calls", "calls_left_out", "aten_ms", "ms"]


def workload(latency: pd.DataFrame) -> pd.DataFrame:
    """Return the time of one step of the user's workload, for each implementation."""
    return (
        _weighted_by_count(latency)
        .groupby(["impl", "evidence"])[_WORKLOAD_COLUMNS]
        .sum()
        .reset_index()
    )


def workload_by_op(latency: pd.DataFrame) -> pd.DataFrame:
    """Return the time of one step of the user's workload, for each implementation and op."""
    return (
        _weighted_by_count(latency).groupby(["impl", "op"])[_WORKLOAD_COLUMNS].sum().reset_index()
    )

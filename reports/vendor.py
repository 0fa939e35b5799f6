"""What the report shows of one vendor."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from . import faults, tables
from .grid import link_of
from .groups import some_of
from .page import Section
from .plots import Plot, draw
from .spots import Picture
from .tables import FAILING, Side, Subject
from .text import workload_line
from .verdict import Verdict, counted


def verdict(side: Side, subject: Subject, rows: pd.DataFrame) -> Verdict:
    """On `rows`, which are of `subject`."""
    rows = rows[~rows["earlier_version"]]
    # Our own timer judges what it times. Another tool's time says nothing of the result.
    unjudged = (rows["evidence"] == "imported") & (rows["measure"] == "latency")
    rows, timings = rows[~unjudged], int(unjudged.sum())
    statuses, gating = tables.counted_as(rows), rows[rows["gates"]]
    passed, failed, known = (int((statuses == name).sum()) for name in ("pass", *FAILING))
    others = {"known failure": known, "fault outside --fail-on": failed - len(gating)}
    others["not checked"] = int((statuses == "not_checked").sum())
    others["imported timings"] = timings
    besides = ", ".join(f"{name}: {count:,}" for name, count in others.items() if count)
    besides = besides and f" ({besides})"
    if gating.empty:
        said = counted(passed, "judged case") + (" passes" if passed == 1 else " pass")
        said = said if failed or known or passed == 1 else f"all {said}"
        doubts = subject.doubts
        if timings and not (doubts or passed or failed or known):
            doubts = ("Imported timings say nothing of accuracy",)
        return Verdict(subject.title, said + besides, doubts=doubts)
    (op, kind), count = next(iter(gating.value_counts(["op", "kind"]).items()))
    first = gating[(gating["op"] == op) & (gating["kind"] == kind)].iloc[0]
    return Verdict(
        subject.title,
        f"{len(gating):,} of {passed + failed + known:,} judged cases fail{besides}",
        len(gating),
        subject.doubts,
        f"{op}, {kind}, in {counted(count, 'case')}",
        faults.targets(side)[first["run"], first["impl"], first["case_id"]],
    )


def _series(rows: pd.DataFrame, x: str, y: str, **baselines: pd.Series) -> pd.DataFrame:
    """A point for each row, and one for each baseline that stands beside it."""
    base = rows[["op", "dtype", "case_id", "evidence", "device", x]]
    parts = [base.assign(series=rows["impl"], **{y: rows[y]})]
    parts += [base.assign(series=name, **{y: values}) for name, values in baselines.items()]
    return pd.concat(parts).drop_duplicates(["series", "case_id"])


def _error_plot(side: Side) -> Plot:
    rows = side.rows("accuracy").dropna(subset=["error_ratio"])
    sizes = [math.prod(map(int, re.findall(r"(?:^|[x=])(\d+)", shape))) for shape in rows["shape"]]
    rows = rows.assign(elements=sizes, error_over_bound=rows["error_ratio"])
    rows = rows[(rows["elements"] > 0) & rows["dtype"].str.contains("float")]
    points = _series(rows, "elements", "error_over_bound", aten=rows["aten_error_ratio"])
    labels = ("elements", "error / bound (0 and inf drawn at the ends)")
    title = "Error against the bound: above the line is wrong"
    return Plot(
        "error_plot", title, points, "elements", "error_over_bound", *labels, 1.0, clamped=True
    )


def _speed_plots(side: Side) -> Iterator[Plot]:
    rows = side.rows("latency").query("status == 'pass'")
    x, x_label = "bytes_moved", "bytes moved"
    points = _series(rows, x, "time_us", aten=rows["aten_time_us"])
    yield Plot("latency_plot", "Latency against size", points, x, "time_us", x_label, "time (us)")

    emulated = (rows["evidence"] == "emulated").any()
    rows = rows.assign(gb_per_s=rows[x] / rows["time_us"] / 1e3 if emulated else rows["gbps"])
    atens = rows[x] / rows["aten_time_us"] / 1e3
    points = _series(rows, x, "gb_per_s", aten=atens, copy=rows["copy_gbps"]).dropna()
    title = "Bandwidth against size"
    yield Plot(
        "bandwidth_plot", title, points, x, "gb_per_s", x_label, "GB/s", log_y=bool(emulated)
    )

    # Both ran on the same processor, so the ratio is true; the title says what it is worth.
    rows = rows.assign(
        speedup=rows["aten_time_us"] / rows["time_us"] if emulated else rows["speedup"]
    )
    title = "Speedup over aten" + (" on the CPU, which says nothing of a card" if emulated else "")
    yield Plot(
        "speedup_plot",
        title,
        _series(rows, x, "speedup"),
        x,
        "speedup",
        x_label,
        "aten's time / time",
        1.0,
    )


def accuracy_section(side: Side, csv: Path) -> Section:
    rows = side.rows("accuracy")
    rows = rows.assign(status=tables.counted_as(rows))
    left = rows[~rows["status"].isin(["pass", "fault"])].groupby(["status", "reason"]).size()
    lines = [
        f"{status.replace('_', ' ')}: {n}" + (f" x {reason}" if reason else "")
        for (status, reason), n in left.items()
    ]
    for (impl, op), count in (
        rows[rows["flags"] == "no_worse_than_reference"].groupby(["impl", "op"]).size().items()
    ):
        lines.append(f"{op} of {impl} passes {count} case(s) as no worse than its reference.")
    for (impl, op), used in rows.groupby(["impl", "op"])["dispatches"]:
        if names := sorted({name for text in used for name in text.split()}):
            lines.append(f"{op} of {impl} computes with aten: {', '.join(names)}")
    return Section("Accuracy", lines, tables.verdict_matrix(side), links=[csv], in_brief=True)


def speed_sections(side: Side, plots: Sequence[Picture | None] = ()) -> Iterator[Section]:
    rows = side.rows("latency")
    if not (workload := tables.workload(rows)).empty:
        totals = [workload_line(row) for row in workload.to_dict("records")]
        yield Section("Your workload", totals, tables.workload_by_op(rows), in_brief=True)
    lines = [f"Method: {method}." for method in rows["method"].unique() if method]
    if not (summary := tables.speed_summary(side)).empty:
        limit = " The limit is a copy of the tensor, timed in the same rounds."
        lines.append("Geometric means." + (limit if rows["copy_gbps"].notna().any() else ""))
    yield Section("Speed", lines, summary, plots, in_brief=True)
    if not summary.empty:
        lines = ["Geometric means: the speedup over aten, and the share of a copy's bandwidth."]
        yield Section("Speed by dtype", lines, tables.speed_matrix(side))
    if not (changing := rows.dropna(subset=["builds"])).empty:
        lines = ["Small inputs, each of a new shape, in a new process with a warm compile cache."]
        yield Section("Changing shapes", lines, changing[["impl", "op", "dtype", *tables.CHANGING]])


def timed_section(side: Side, csv: Path) -> Section:
    rows = side.rows("latency")
    columns = ["impl", "case_id", "status", "time_us", "aten_time_us", "speedup", "share_of_copy"]
    columns += [name for name in ("tflops", "share_of_roofline") if rows[name].notna().any()]
    columns += ["host_us", "flags"] if rows["count"].isna().all() else ["host_us", "count", "flags"]
    table = rows[columns].assign(**{link_of("status"): rows["link"]})
    return Section("Each timed case", table=table, links=[csv])


def compiled_section(side: Side, csv: Path) -> Section:
    groups = side.rows("compile").groupby(["impl", "op", "architecture", "status"])
    most = {f"most_{n}": (n, "max") for n in ("registers", "spill_bytes", "buffer_bytes")}
    summary = groups.agg(launches=("kernel", "size"), **most).reset_index()
    lines = ["Accepted by the vendor's compiler, and not run."]
    return Section("Compiled", lines, summary, links=[csv])


def linked(side: Side) -> Side:
    """As the sections take it."""
    return dataclasses.replace(side, table=side.table.assign(link=faults.links_of(side))).marked()


def sections(side: Side, csvs: Mapping[str, Path], folder: Path) -> Iterator[Section]:
    """The plots go in `folder`."""
    side = linked(side)
    if not (accuracy := side.rows("accuracy")).empty:
        yield accuracy_section(side, csvs["accuracy"])
    if not side.rows("latency").empty:
        yield from speed_sections(side, [draw(plot, folder) for plot in _speed_plots(side)])
        yield timed_section(side, csvs["latency"])
    if not accuracy.empty and (plot := draw(_error_plot(side), folder)):
        lines = ["The worst error of any element as a share of the bound, beside aten's own."]
        yield Section("Errors", lines, tables.error_summary(side), [plot])
    if not side.rows("compile").empty:
        yield compiled_section(side, csvs["compile"])


def opening_lines(side: Side) -> list[str]:
    absent = side.table[side.table["status"] == "not_provided"].groupby("impl")["op"].unique()
    lines = [*map(str, side.sources), *side.notes]
    return lines + [
        f"Not provided by {impl}: {some_of(list(ops), 40)}." for impl, ops in absent.items()
    ]

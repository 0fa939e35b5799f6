"""What the report shows of one vendor."""

import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from . import tables
from .page import Section
from .plots import Plot, draw
from .tables import FAILING, MEASURES, Side
from .text import folder_name, workload_line, write_csv


def verdict(side: Side) -> tuple[str, bool]:
    statuses = tables.counted_as(side.table)
    passed, failed, known = (int((statuses == name).sum()) for name in ("pass", *FAILING))
    evidence = ", ".join(sorted(side.table["evidence"].unique()))
    if not all(source.complete for source in side.sources):
        return f"The run did not finish: {passed:,} cases passed and {failed:,} failed.", False
    if failed:
        faulty = ", ".join(side.table["impl"][statuses == "fault"].unique())
        judged = passed + failed + known
        return f"{failed:,} of {judged:,} judged cases fail, in {faulty} ({evidence}).", False
    if uncompared := tables.uncompared_ops(side):
        return f"No value was compared for {', '.join(uncompared)} ({evidence}).", False
    if known:
        return f"{passed:,} cases pass, and {known:,} are known failures ({evidence}).", True
    return f"All {passed:,} judged cases pass ({evidence}).", passed > 0


def _series(rows: pd.DataFrame, x: str, y: str, **baselines: pd.Series) -> pd.DataFrame:
    """A point for each row, and one for each baseline that stands beside it."""
    base = rows[["op", "dtype", "case_id", "evidence", x]]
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


def _caption(rows: pd.DataFrame) -> str:
    places = sorted({*zip(rows["evidence"], rows["device"], strict=True)})
    return "; ".join(f"{evidence}: {device}" for evidence, device in places)


def _accuracy(side: Side, csv: Path) -> Section:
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


def _speed(side: Side, csv: Path) -> Iterator[Section]:
    rows = side.rows("latency")
    if not (workload := tables.workload(rows)).empty:
        totals = [workload_line(row) for row in workload.to_dict("records")]
        yield Section("Your workload", totals, tables.workload_by_op(rows), in_brief=True)
    lines = [f"Method: {method}." for method in rows["method"].unique() if method]
    if not (summary := tables.speed_summary(side)).empty:
        lines.append(
            "Geometric means. The limit is a copy of the tensor, timed in the same rounds."
        )
    plots = [draw(plot, _caption(rows), csv.parent) for plot in _speed_plots(side)]
    yield Section("Speed", lines, summary, plots, in_brief=True)
    if not summary.empty:
        lines = ["Geometric means: the speedup over aten, and the share of a copy's bandwidth."]
        yield Section("Speed by dtype", lines, tables.speed_matrix(side))
    columns = ["impl", "case_id", "status", "time_us", "aten_time_us", "speedup", "share_of_copy"]
    columns += [name for name in ("tflops", "share_of_roofline") if rows[name].notna().any()]
    columns += ["host_us", "flags"] if workload.empty else ["host_us", "count", "flags"]
    yield Section("Each timed case", table=rows[columns], links=[csv])


def _compiled(side: Side, csv: Path) -> Section:
    groups = side.rows("compile").groupby(["impl", "op", "architecture", "status"])
    most = {f"most_{n}": (n, "max") for n in ("registers", "spill_bytes", "buffer_bytes")}
    summary = groups.agg(launches=("kernel", "size"), **most).reset_index()
    lines = ["Accepted by the vendor's compiler, and not run."]
    return Section("Compiled", lines, summary, links=[csv])


def sections(side: Side, folder: Path) -> Iterator[Section]:
    csvs = {m: write_csv(tables.case_table(side, m), folder / f"{m}.csv") for m in MEASURES}
    if not (accuracy := side.rows("accuracy")).empty:
        yield _accuracy(side, csvs["accuracy"])
    if not side.rows("latency").empty:
        yield from _speed(side, csvs["latency"])
    if not accuracy.empty and (plot := draw(_error_plot(side), _caption(accuracy), folder)):
        lines = ["The worst error of any element as a share of the bound, beside aten's own."]
        yield Section("Errors", lines, tables.error_summary(side), [plot])
    if not side.rows("compile").empty:
        yield _compiled(side, csvs["compile"])
    if findings := list(_findings(side, folder)):
        yield Section("Faults", findings=findings, in_brief=True)
    if not (failing := side.table[side.table["status"].isin(FAILING)]).empty:
        columns = ["impl", "measure", "case_id", "kind", "detail"]
        yield Section("Each failing case", table=failing[columns])


def opening_lines(side: Side) -> list[str]:
    absent = side.table[side.table["status"] == "not_provided"].groupby("impl")["op"].unique()
    lines = [*map(str, side.sources), *side.notes]
    return lines + [f"Not provided by {impl}: {', '.join(ops)}." for impl, ops in absent.items()]


def _findings(side: Side, folder: Path) -> Iterator[dict[str, Any]]:
    """Each with a copy of its script, so that the report's folder is whole by itself."""
    for source in side.sources:
        for found in source.findings:
            script = source.folder / "repros" / Path(found["repro"]).name
            copy = folder / "repros" / folder_name(f"{source.run}-{script.name}")
            for suffix in (".py", ".data"):
                if (file := script.with_suffix(suffix)).is_file() and not file.is_symlink():
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, copy.with_suffix(suffix))
            yield {**found, "script": copy if copy.exists() else None}

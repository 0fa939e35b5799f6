"""The verdict on one device's results, and the sections and plots that show them.

A `Side` holds those results, in a table with a row for each record. A `Tally` counts the cases of
one implementation, op and dtype. `csvs` has each CSV file by its stem, and an anchor is an HTML id
to link to.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from . import coverage, faults, invariants, kernels, matrix, severity, tables
from .grid import anchor, link_column
from .groups import abbreviated_list
from .hover import PlotImage
from .page import MAX_ROWS, Section
from .plots import Plot, draw
from .tables import FAILING, Side, SideImplementation
from .text import workload_line
from .verdict import Verdict, counted


def verdict(side: Side, implementation: SideImplementation, rows: pd.DataFrame) -> Verdict:
    """Return the verdict on `rows`, which are one implementation's results on `side`.

    Results of an earlier version of its code do not count, and nor do imported timings.
    """
    rows = rows[~rows["earlier_version"]]
    # The harness checks the results that it times, but an imported time proves nothing about them.
    unjudged = (rows["evidence"] == "imported") & (rows["measure"] == "latency")
    rows, imported_timings = rows[~unjudged], int(unjudged.sum())
    statuses, gating = tables.detailed_statuses(rows), rows[rows["gates"]]
    passed, failed, known = (int((statuses == name).sum()) for name in ("pass", *FAILING))
    others = {"known failure": known, "fault outside --fail-on": failed - len(gating)}
    others["not checked"] = int((statuses == "not_checked").sum())
    others["imported timings"] = imported_timings
    other_counts = [f"{name}: {count:,}" for name, count in others.items() if count]
    in_brackets = f" ({', '.join(other_counts)})" if other_counts else ""
    if gating.empty:
        summary = counted(passed, "judged case") + (" passes" if passed == 1 else " pass")
        if not (failed or known or passed == 1):
            summary = f"all {summary}"
        doubts = implementation.doubts
        if imported_timings and not (doubts or passed or failed or known):
            doubts = ("Imported timings say nothing of accuracy",)
        return Verdict(implementation.title, summary + in_brackets, doubts=doubts)
    return Verdict(
        implementation.title,
        f"{len(gating):,} of {passed + failed + known:,} judged cases fail{in_brackets}",
        len(gating),
        implementation.doubts,
        *_worst(side, gating),
    )


def _worst(side: Side, gating: pd.DataFrame) -> tuple[str, str]:
    """Return a description of the worst failure among the `gating` rows, and its anchor.

    That is their worst finding or, if they have none, the largest group of faults in the worst
    class. Known failures do not count.
    """
    failures = collections.defaultdict(list)
    for row in gating[["run", "impl", "op", "case_id", "record"]].to_dict("records"):
        for fault in row["record"]["faults"]:
            if not fault["known"]:
                failures[row["run"], row["impl"], row["op"], fault["kind"]].append((row, fault))
    for finding in severity.ranked_findings(side):
        # `stored_impl` is the name as the run has it, with no "(earlier version)" after it.
        key = (finding["source"].run, finding["stored_impl"], finding["op"], finding["kind"])
        if key in failures and finding["severity"] != "info":
            text = f"{finding['op']}, {finding['kind']}, in {counted(finding['cases'], 'case')}"
            rating = "" if finding["severity"] == severity.NOT_RATED else finding["severity"]
            details = ", ".join(filter(None, (rating, finding["size"])))
            return f"{text} ({details})" if details else text, finding["id"]
    # No finding explains them, as when only a timing or a compile has failed.
    largest_group = min(
        failures.values(), key=lambda x: (severity.rank_of(None, x[0][1]["class"]), -len(x))
    )
    row, fault = largest_group[0]
    link = faults.fault_anchors(side)[row["run"], row["impl"], row["case_id"]]
    return f"{row['op']}, {fault['kind']}, in {counted(len(largest_group), 'case')}", link


def _plot_points(rows: pd.DataFrame, x: str, y: str, **baselines: pd.Series) -> pd.DataFrame:
    """Return a point for each row, and one more for each baseline, such as aten's time."""
    shared_columns = rows[["op", "dtype", "case_id", "evidence", "device", x]]
    parts = [shared_columns.assign(series=rows["impl"], **{y: rows[y]})]
    parts += [
        shared_columns.assign(series=name, **{y: values}) for name, values in baselines.items()
    ]
    return pd.concat(parts).drop_duplicates(["series", "case_id"])


def _error_plot(side: Side) -> Plot:
    """Return the plot of each floating-point case's error over its bound, against its size."""
    rows = side.rows("accuracy").dropna(subset=["error_ratio"])
    # A shape is written as "8x1024" or as "M=67,K=131".
    sizes = [math.prod(map(int, re.findall(r"(?:^|[x=])(\d+)", shape))) for shape in rows["shape"]]
    rows = rows.assign(elements=sizes, error_over_bound=rows["error_ratio"])
    rows = rows[(rows["elements"] > 0) & rows["dtype"].str.contains("float")]
    points = _plot_points(rows, "elements", "error_over_bound", aten=rows["aten_error_ratio"])
    labels = ("product of the case's sizes", "error / bound (0 and inf drawn at the ends)")
    title = "Error against the bound: above the line is wrong"
    return Plot(
        "error_plot", title, points, "elements", "error_over_bound", *labels, 1.0, clipped=True
    )


def _speed_plots(side: Side) -> Iterator[Plot]:
    """Yield the plots of latency, bandwidth and speedup against bytes moved."""
    rows = side.rows("latency").query("status == 'pass'")
    x, x_label = "bytes_moved", "bytes moved"
    points = _plot_points(rows, x, "time_us", aten=rows["aten_time_us"])
    yield Plot("latency_plot", "Latency against size", points, x, "time_us", x_label, "time (us)")

    emulated = (rows["evidence"] == "emulated").any()
    rows = rows.assign(gb_per_s=rows[x] / rows["time_us"] / 1e3 if emulated else rows["gbps"])
    aten_gb_per_s = rows[x] / rows["aten_time_us"] / 1e3
    points = _plot_points(rows, x, "gb_per_s", aten=aten_gb_per_s, copy=rows["copy_gbps"]).dropna()
    title = "Bandwidth against size"
    yield Plot(
        "bandwidth_plot", title, points, x, "gb_per_s", x_label, "GB/s", log_y=bool(emulated)
    )

    # An emulated run has no recorded speedup, so compute one, and say in the title what it is.
    rows = rows.assign(
        speedup=rows["aten_time_us"] / rows["time_us"] if emulated else rows["speedup"]
    )
    title = "Speedup over aten" + (
        " on the CPU, which says nothing about a GPU" if emulated else ""
    )
    yield Plot(
        "speedup_plot",
        title,
        _plot_points(rows, x, "speedup"),
        x,
        "speedup",
        x_label,
        "aten's time / time",
        1.0,
    )


def accuracy_sections(
    side: Side, tallies: Sequence[matrix.Tally], csvs: Mapping[str, Path], doubts_anchor: str
) -> Iterator[Section]:
    """Yield the matrix of passes and failures, why its amber cells are amber, and the invariants.

    The column `dispatches` names the aten ops that the implementation called in a case.
    """
    # This leaves out the tests of invariants, unless they failed.
    rows = side.counted_cases()
    rows = rows.assign(status=tables.detailed_statuses(rows))
    unjudged = rows[~rows["status"].isin(["pass", "fault"])].groupby(["status", "reason"]).size()
    lines = [
        f"{status.replace('_', ' ')}: {count}" + (f" x {reason}" if reason else "")
        for (status, reason), count in unjudged.items()
    ]
    no_worse = rows[tables.has_flag(rows, "no_worse_than_reference")]
    for (impl, op), count in no_worse.groupby(["impl", "op"]).size().items():
        lines.append(f"{op} of {impl} passes {count} case(s) as no worse than its reference.")
    for (impl, op), dispatches in rows.groupby(["impl", "op"])["dispatches"]:
        if names := sorted({name for text in dispatches for name in text.split()}):
            lines.append(f"{op} of {impl} computes with aten: {', '.join(names)}")
    doubts = matrix.doubts_table(tallies)
    cells = matrix.verdict_matrix(side, tallies, dict.fromkeys(doubts["op"], doubts_anchor))
    yield Section("Accuracy", lines, cells, links=[csvs["accuracy"]], in_markdown=True)
    if not doubts.empty:
        yield Section("Passes that prove little", [], doubts, anchor=doubts_anchor)
    yield from invariants.invariants_section(side, [csvs["invariants"]])


def speed_sections(side: Side, plots: Sequence[PlotImage | None] = ()) -> Iterator[Section]:
    """Yield the speed summaries: of the workload, by op, by dtype, and under changing shapes."""
    rows = side.rows("latency")
    if not (workload := tables.workload(rows)).empty:
        totals = [workload_line(row) for row in workload.to_dict("records")]
        yield Section("Your workload", totals, tables.workload_by_op(rows), in_markdown=True)
    lines = [f"Method: {method}." for method in rows["method"].unique() if method]
    if not (summary := tables.speed_summary(side)).empty:
        copy_note = " Shares are of the bandwidth of a copy, timed in the same rounds."
        lines.append("Geometric means." + (copy_note if rows["copy_gbps"].notna().any() else ""))
    yield Section("Speed", lines, summary, plots, in_markdown=True)
    if not summary.empty:
        lines = ["Geometric means: the speedup over aten, and the share of a copy's bandwidth."]
        yield Section("Speed by dtype", lines, tables.speed_matrix(side))
    # Only the benchmark of changing shapes counts `builds`, the kernel variants that it needed.
    if not (changing := rows.dropna(subset=["builds"])).empty:
        lines = ["Small inputs, each of a new shape, in a new process with a warm compile cache."]
        yield Section(
            "Changing shapes",
            lines,
            changing[["impl", "op", "dtype", *tables.CHANGING_SHAPE_COLUMNS]],
        )


def timed_sections(side: Side, csvs: Mapping[str, Path]) -> Iterator[Section]:
    """Yield the table of every timed case, and then what explains their times."""
    rows = side.rows("latency")
    columns = ["impl", "case_id", "status", "time_us", "aten_time_us", "speedup", "share_of_copy"]
    columns += [name for name in ("tflops", "share_of_roofline") if rows[name].notna().any()]
    columns += ["host_us", "flags"] if rows["count"].isna().all() else ["host_us", "count", "flags"]
    table = rows[columns].assign(**{link_column("status"): rows["link"]})
    yield Section("Each timed case", table=table, links=[csvs["latency"]])
    keys = ["impl", "case_id"]
    rows = rows.assign(note=rows["profile_note"] + rows["graph_note"])
    # A `limit` is what holds the speed back, such as "memory".
    explaining = ["limit", "limit_evidence", *tables.EXPLAINING_COLUMNS[1:], "note"]
    if not (explained := kernels.without_empty_columns(rows[explaining])).empty:
        lines = ["A limit is named only where a figure shows it. Graph times are for small cases."]
        table = pd.concat([rows[keys], explained], axis=1)
        yield Section("What limits each case", lines, table, max_rows=MAX_ROWS)
    if not (launched := kernels.kernel_table(rows, keys)).empty:
        table = kernels.without_empty_columns(launched[keys + kernels.SHOWN])
        yield Section(
            "The kernels of each case", [], table, links=[csvs["kernels"]], max_rows=MAX_ROWS
        )


def compiled_section(side: Side, csv: Path) -> Section:
    """Return the table of compiled launches, with the most registers and memory that any uses."""
    groups = side.rows("compile").groupby(["impl", "op", "architecture", "status"])
    # `buffer_bytes` is the on-chip memory that one program takes on Ascend.
    maxima = {
        f"most_{name}": (name, "max") for name in ("registers", "spill_bytes", "buffer_bytes")
    }
    summary = groups.agg(launches=("kernel", "size"), **maxima).reset_index()
    lines = ["Accepted by the vendor's compiler, and not run."]
    return Section("Compiled", lines, summary, links=[csv])


def with_links(side: Side) -> Side:
    """Return `side` as the sections here need it: with links to faults, and old results named.

    The table gets a column `link`, with the anchor that explains each failing row. Results of older
    code get "(earlier version)" after the implementation's name.
    """
    table = side.table.assign(link=faults.row_links(side))
    return dataclasses.replace(side, table=table).with_earlier_versions_named()


def sections(
    side: Side, tallies: Sequence[matrix.Tally], csvs: Mapping[str, Path], folder: Path
) -> Iterator[Section]:
    """Yield all sections for one device, and write their plots to `folder`."""
    side = with_links(side)
    if not (accuracy := side.rows("accuracy")).empty:
        yield from accuracy_sections(side, tallies, csvs, anchor(side.title, folder.name, "doubts"))
        yield from coverage.unchecked_section(side, [csvs["not_checked"]])
        yield from coverage.left_out_section(side, [csvs["not_checked"]])
    if not side.rows("latency").empty:
        yield from speed_sections(side, [draw(plot, folder) for plot in _speed_plots(side)])
        yield from timed_sections(side, csvs)
    if not accuracy.empty and (plot := draw(_error_plot(side), folder)):
        lines = ["The worst error of any element as a share of the bound, beside aten's own."]
        yield Section("Errors", lines, tables.error_summary(side), [plot])
    if not side.rows("compile").empty:
        yield compiled_section(side, csvs["compile"])


def opening_lines(side: Side) -> list[str]:
    """Return the lines that name a side's runs, and the ops that an implementation lacks."""
    absent = side.table[side.table["status"] == "not_provided"].groupby("impl")["op"].unique()
    lines = [*map(str, side.sources), *side.notes]
    return lines + [
        f"Not provided by {impl}: {abbreviated_list(list(ops), 40)}."
        for impl, ops in absent.items()
    ]

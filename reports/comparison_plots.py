"""The plots of a comparison: errors, shares of copy bandwidth, latency ratios and speedups.

A comparison has two sides, "baseline" and "target", each with the results of one device or run.
"""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from .comparison import Comparison
from .groups import MAX_OPS
from .hover import PlotImage
from .scatter import Scatter, draw_scatter
from .style import LOG_RANGE
from .text import title_of, write_csv

_BYTES_MOVED = "bytes_moved"
# All the files that `comparison_plots` may write.
PLOT_FILES = [
    f"{name}_plot.{suffix}"
    for name in ("error", "share", "ratio", "speedup")
    for suffix in ("png", "csv")
]


def comparison_plots(comparison: Comparison, out: Path) -> Iterator[PlotImage]:
    """Draw each plot that has points into `out`, beside a CSV of those points."""
    for name, title, rows, x, y in _plot_tables(comparison):
        rows = rows.dropna(subset=[x, y])
        if x == _BYTES_MOVED:
            rows = rows[rows[x] > 0]
        if not rows.empty:
            yield _draw(comparison, title, rows, x, y, out / f"{name}_plot.png")


def _plot_tables(comparison: Comparison) -> Iterator[tuple[str, str, pd.DataFrame, str, str]]:
    """Yield the name, the title, the rows and the x and y columns of each plot."""
    errors = comparison.cases[comparison.cases["dtype"].str.contains("float")]
    title = "Error against the bound: above the line, the target's error is larger"
    yield "error", title, errors, "baseline_error_over_bound", "target_error_over_bound"

    table = comparison.latency
    if not comparison.is_timed("target"):
        return
    table = table.assign(
        bytes_moved=table["baseline_bytes_moved"].fillna(table["target_bytes_moved"])
    )
    shares = pd.concat(
        table.assign(side=role, share_of_copy=table[f"{role}_share_of_copy"])
        for role in comparison.sides
    )
    yield "share", "Share of each device's copy bandwidth", shares, _BYTES_MOVED, "share_of_copy"
    title = "Latency ratio: above the line, the target is slower"
    yield "ratio", title, table, _BYTES_MOVED, "latency_ratio"
    title = "Speedup over aten on the same device"
    yield "speedup", title, table, "baseline_speedup", "target_speedup"


def _caption(comparison: Comparison, rows: pd.DataFrame) -> str:
    """Name the sides that have points in `rows`, and how each was run, such as "measured"."""
    names = []
    for role in ("target", "baseline"):
        side_rows = rows[rows["side"] == role] if "side" in rows else rows
        if evidence := sorted(set(side_rows[f"{role}_evidence"])):
            names.append(f"{comparison.sides[role].label} ({', '.join(evidence)})")
    return " against ".join(names)


def _draw(
    comparison: Comparison, title: str, rows: pd.DataFrame, x: str, y: str, path: Path
) -> PlotImage:
    """Draw column `y` against column `x`. With many ops, draw only each op's worst case."""
    series = "side" if "side" in rows else "dtype"
    has_many_ops = rows["op"].nunique() > MAX_OPS
    if has_many_ops:
        lower_is_worse = y.endswith(("copy", "speedup"))
        rows = rows.sort_values(y, ascending=lower_is_worse).drop_duplicates(["op", series])
    columns = list(dict.fromkeys(["op", "dtype", "case_id", series, x, y]))
    write_csv(rows[columns], path.with_suffix(".csv"))

    rows = rows.assign(text=rows["case_id"] + rows[y].map(": {:.4g}".format))
    if has_many_ops:
        rows = rows.assign(op="the worst of each op")
    clipped = rows.assign(
        **{name: rows[name].clip(*LOG_RANGE) for name in (x, y) if name != _BYTES_MOVED}
    )
    points = {
        key: list(zip(group[x], group[y], group["text"], strict=True))
        for key, group in clipped.groupby(["op", series])
    }
    title = f"{title}\n{_caption(comparison, rows)}"
    # The last field makes the plot's dashed line y = x. Against bytes moved, it is y = 1.
    return draw_scatter(Scatter(title, (title_of(x), title_of(y)), points, x != _BYTES_MOVED), path)

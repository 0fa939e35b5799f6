"""A review's history: a plot over the nights, and a table of the runs where each change began.

A `Review` compares one run with earlier ones. A night is one nightly run. A step is a change, such
as a slowdown, with the run in which it began. A step is "bisected" if a search of the commits
between two nights has found the one that caused it.
"""

import dataclasses
import math
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from .grid import COLOURS_BY_VALUE, RED, colour_column, link_column
from .hover import plot_image
from .kernels import without_empty_columns
from .page import Section
from .plots import hover_points_in
from .review import Review
from .style import COLOURS, STYLE
from .text import write_csv

_MAX_MARKED_STEPS = 8  # Only the latest changes get a line in the plot.
_MAX_LINES = 12  # With more ops, only those that have changed most are drawn.
_LEGEND_LINE_INCHES = 0.18


class _FigureFormat(NamedTuple):
    width: float  # in inches, as is `height`, which leaves out the legend
    height: float
    dpi: int
    max_tick_intervals: int  # on the x axis
    legend_columns: int
    label_chars: int
    title_chars: int


# By the suffix of the image's name. A phone shows the narrow one at about its drawn size.
_FORMATS = {
    "": _FigureFormat(11, 3.9, 110, 8, 2, 75, 140),
    "_narrow": _FigureFormat(3.7, 3.4, 200, 2, 1, 44, 44),
}


def _wrapped(label: str, width: int) -> str:
    return textwrap.fill(label, width, max_lines=3, placeholder="...")


def history_section(review: Review, folder: Path, name: str) -> Section:
    """Write the plot and its CSV files to `folder`, and return the section that shows them.

    The plot is of relative times, or of the number of failing cases if nothing was timed.
    """
    # A point has one run's `relative_time` (over the first night's) and its count of `failing`
    # cases.
    points, steps = pd.DataFrame(review.history), pd.DataFrame(review.steps)
    write_csv(points, folder / f"{name}_plot.csv")
    runs = points.sort_values(["started", "run"]).drop_duplicates("run")["run"]
    points["night"] = points["run"].map({run: night for night, run in enumerate(runs)})
    # The plot has a line for each case or, where the points have no case id, for each op.
    points["line"] = points["case_id"].where(points["case_id"] != "", points["op"])
    y = "relative_time" if points["relative_time"].notna().any() else "failing"
    ranges = points.groupby("line", sort=False)[y].agg(["min", "max", "last"])
    ranges = ranges.assign(spread=ranges["max"] - ranges["min"])
    shown = ranges.sort_values(["spread", "last"], ascending=False).index[:_MAX_LINES]
    points = points[points["line"].isin(shown)]
    commit_or_run = points["commit"].where(points["commit"] != "", points["run"])
    bisected = points["bisected_commit"]
    commit_text = ("bisected to " + bisected).where(bisected != "", commit_or_run)
    origin = " on " + points["started"] + ", " + commit_text
    texts = points["line"] + origin + points[y].map(": {:.4g}".format)
    images = []
    for suffix, layout in _FORMATS.items():
        with matplotlib.rc_context(STYLE):
            figure = _figure(review, points, steps, y, layout)
            figure.savefig(path := folder / f"{name}_plot{suffix}.png", dpi=layout.dpi)
        hover_points = hover_points_in(figure.axes[0], points["night"], points[y], texts)
        images.append(plot_image(path, hover_points))
    wide, narrow = images
    lines = ["Nothing has changed." if steps.empty else "Each change, in the run where it began."]
    if len(shown) < len(ranges):
        lines.append(f"The plot has the {len(shown)} ops that have changed most.")
    section = Section(
        f"History of {review.title}",
        lines,
        plots=[wide._replace(narrow=narrow)],
        anchor=review.history_anchor,
        label="History",
    )
    if steps.empty:
        return section
    links = [write_csv(steps, folder / f"{name}_steps.csv")]
    return dataclasses.replace(section, table=_steps_table(review, steps), links=links)


def _steps_table(review: Review, steps: pd.DataFrame) -> pd.DataFrame:
    """Return the steps, the newest first.

    A bisected step shows only the commit that caused it, and not those of the nights around it.
    The column `with` names any change of the driver, torch or Triton on the same night.
    """
    new_names = {"commit": "since", "commit_before": "last_good"}
    leading = ["bisected_commit", "bisected_subject", "verdict", "op", "cases", "time_factor"]
    table = steps[[*leading, "started", *new_names, "with"]].rename(columns=new_names)
    table.loc[table["bisected_commit"] != "", list(new_names.values())] = ""
    table = without_empty_columns(table)
    links = [
        review.anchor_of_first(*key) for key in zip(steps["verdict"], steps["op"], strict=True)
    ]
    # A regression with no link has ended since, so it is not shown in red.
    usual = (COLOURS_BY_VALUE["verdict"].get(verdict, "") for verdict in steps["verdict"])
    colours = [c if link or c != RED else "" for c, link in zip(usual, links, strict=True)]
    return table.assign(**{link_column("verdict"): links, colour_column("verdict"): colours})[::-1]


def _step_labels(steps: pd.DataFrame) -> dict[str, str]:
    """Return a label for each run with a step: the bisected commits, or else the run's commit."""
    labels = {}
    for run, rows in steps.groupby("run", sort=False) if len(steps) else ():
        commits = dict.fromkeys(filter(None, rows["bisected_commit"]))
        nightly_commit = rows["commit"].iloc[0]
        labels[run] = ", ".join(commits) or (f"night of {nightly_commit}" if nightly_commit else "")
    return labels


def _figure(
    review: Review, points: pd.DataFrame, steps: pd.DataFrame, y: str, layout: _FigureFormat
) -> Figure:
    """Draw column `y` over the nights, with a dotted line at each commit that changed something.

    Beside relative times it draws the column `machine`: how much the machine itself has slowed.
    """
    runs = points.drop_duplicates("run").set_index("night").sort_index()
    labels = {line: _wrapped(line, layout.label_chars) for line in points["line"].unique()}
    legend_lines = sum(label.count("\n") + 1 for label in labels.values()) + 1
    height = layout.height + _LEGEND_LINE_INCHES * math.ceil(legend_lines / layout.legend_columns)
    figure = Figure(figsize=(layout.width, height), layout="constrained")
    panel, marker = figure.subplots(), "." if len(runs) < 60 else ""
    for index, (line, rows) in enumerate(points.groupby("line", sort=False)):
        line_style: Any = {"color": COLOURS[index % len(COLOURS)], "marker": marker}
        panel.plot(rows["night"], rows[y], label=labels[line], linewidth=1.2, **line_style)
    if y == "relative_time":
        panel.plot(runs["machine"], label="the machine", color="#777777", linestyle="--")
    night_of_run = dict(zip(runs["run"], runs.index, strict=True))
    commit_of_step = {run: x for run, x in _step_labels(steps).items() if run in night_of_run}
    for run, commit in list(commit_of_step.items())[-_MAX_MARKED_STEPS:]:
        panel.axvline(night_of_run[run], color="#999999", linewidth=0.8, linestyle=":")
        text_style: Any = {
            "rotation": 90,
            "va": "top",
            "ha": "right",
            "fontsize": 8,
            "color": "#333333",
            "bbox": {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1},
        }
        panel.text(
            night_of_run[run], 0.99, commit, transform=panel.get_xaxis_transform(), **text_style
        )
    dates = dict(runs["started"].str[:10].items())
    panel.xaxis.set_major_locator(ticker.MaxNLocator(layout.max_tick_intervals, integer=True))
    panel.xaxis.set_major_formatter(lambda night, _: dates.get(round(night), ""))
    mean_note = "" if points["case_id"].any() else " (geometric mean)"
    label = "failing cases" if y == "failing" else f"time relative to the first night{mean_note}"
    label = textwrap.fill(label, 32 if layout.legend_columns == 1 else 60)
    panel.set(ylabel=label, xlabel="nightly run")
    figure.suptitle(textwrap.fill(review.title, layout.title_chars), x=0.01, ha="left", fontsize=10)
    panel.grid(alpha=0.25, axis="y")
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=layout.legend_columns, frameon=False)
    return figure

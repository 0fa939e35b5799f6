"""A review's history: a plot over the nights, and a table of the runs where each change began."""

from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from .grid import link_column
from .hover import plot_image
from .page import Section
from .plots import hover_points_in
from .review import Review
from .style import COLOURS, STYLE
from .text import write_csv

_MAX_MARKED_STEPS = 8  # Only the latest changes get a line in the plot.


def history_section(review: Review, folder: Path, name: str) -> Section:
    """Write the plot and its CSV files to `folder`, and return the section that shows them.

    The plot is of relative times, or of the number of failing cases if nothing was timed.
    """
    points, steps = pd.DataFrame(review.history), pd.DataFrame(review.steps)
    write_csv(points, folder / f"{name}_plot.csv")
    runs = points.sort_values(["started", "run"]).drop_duplicates("run")["run"]
    points["night"] = points["run"].map({run: night for night, run in enumerate(runs)})
    points["line"] = points["case_id"].where(points["case_id"] != "", points["op"])
    y = "relative_time" if points["relative_time"].notna().any() else "failing"
    with matplotlib.rc_context(STYLE):
        figure = _figure(review, points, steps, y)
        figure.savefig(path := folder / f"{name}_plot.png", dpi=110)
    commit_or_run = points["commit"].where(points["commit"] != "", points["run"])
    nights = " on " + points["started"] + ", " + commit_or_run
    texts = points["line"] + nights + points[y].map(": {:.4g}".format)
    plots = [plot_image(path, hover_points_in(figure.axes[0], points["night"], points[y], texts))]
    title = f"History of {review.title}"
    if steps.empty:
        return Section(title, ["Nothing has changed."], plots=plots, anchor=review.history_anchor)
    columns = [
        "started",
        "commit",
        "commit_before",
        "verdict",
        "op",
        "cases",
        "time_factor",
        "with",
    ]
    lines = ["Each change, in the run where it began."]
    links = [write_csv(steps, folder / f"{name}_steps.csv")]
    keys = zip(steps["verdict"], steps["op"], strict=True)
    table = steps[columns].assign(
        **{link_column("verdict"): [review.anchor_of_first(*key) for key in keys]}
    )
    return Section(title, lines, table[::-1], plots, links=links, anchor=review.history_anchor)


def _figure(review: Review, points: pd.DataFrame, steps: pd.DataFrame, y: str) -> Figure:
    """Draw column `y` over the nights, with a dotted line at each commit that changed something."""
    runs = points.drop_duplicates("run").set_index("night").sort_index()
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    panel, marker = figure.subplots(), "." if len(runs) < 60 else ""
    for index, (line, rows) in enumerate(points.groupby("line", sort=False)):
        line_style: Any = {"color": COLOURS[index % len(COLOURS)], "marker": marker}
        panel.plot(rows["night"], rows[y], label=line[:70], linewidth=1.2, **line_style)
    if y == "relative_time":
        panel.plot(runs["machine"], label="the machine", color="#777777", linestyle="--")
    night_of_run = dict(zip(runs["run"], runs.index, strict=True))
    commit_of_step = {
        step["run"]: step["commit"]
        for step in steps.to_dict("records")
        if step["run"] in night_of_run
    }
    for run, commit in list(commit_of_step.items())[-_MAX_MARKED_STEPS:]:
        panel.axvline(night_of_run[run], color="#999999", linewidth=0.8, linestyle=":")
        text_style: Any = {
            "rotation": 90,
            "va": "top",
            "ha": "right",
            "fontsize": 8,
            "color": "#555555",
        }
        panel.text(
            night_of_run[run], 0.99, commit, transform=panel.get_xaxis_transform(), **text_style
        )
    dates = dict(runs["started"].str[:10].items())
    panel.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True))
    panel.xaxis.set_major_formatter(lambda night, _: dates.get(round(night), ""))
    mean_note = "" if points["case_id"].any() else " (geometric mean)"
    label = "failing cases" if y == "failing" else f"time relative to the first night{mean_note}"
    panel.set(ylabel=label, xlabel="nightly run")
    panel.set_title(review.title, loc="left")
    panel.grid(alpha=0.25, axis="y")
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure

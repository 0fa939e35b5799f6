"""A review's history: a plot by night, and the runs in which each change began."""

from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from .page import Section
from .review import Review
from .style import COLOURS, STYLE
from .text import write_csv

_MARKED_STEPS = 8


def history_section(review: Review, folder: Path, name: str) -> Section:
    points, steps = pd.DataFrame(review.history), pd.DataFrame(review.steps)
    write_csv(points, folder / f"{name}_plot.csv")
    with matplotlib.rc_context(STYLE):
        _figure(review, points, steps).savefig(plot := folder / f"{name}_plot.png", dpi=110)
    if steps.empty:
        return Section(f"History of {review.impl}", ["Nothing has changed."], plots=[plot])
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
    return Section(f"History of {review.impl}", lines, steps[columns][::-1], [plot], links=links)


def _figure(review: Review, points: pd.DataFrame, steps: pd.DataFrame) -> Figure:
    runs = points.drop_duplicates("run").reset_index()
    place = {run: index for index, run in enumerate(runs["run"])}
    timed = points["relative_time"].notna().any()
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panel = figure.subplots()
    for index, (op, rows) in enumerate(points.groupby("op")):
        look: Any = {
            "color": COLOURS[index % len(COLOURS)],
            "marker": "." if len(runs) < 60 else "",
        }
        values = rows["relative_time" if timed else "failing"]
        panel.plot(rows["run"].map(place), values, label=op, linewidth=1.2, **look)
    marked = (
        steps.drop_duplicates("run").tail(_MARKED_STEPS).to_dict("records") if len(steps) else []
    )
    for step in marked:
        panel.axvline(at := place[step["run"]], color="#999999", linewidth=0.8, linestyle=":")
        text: Any = {"rotation": 90, "va": "top", "ha": "right", "fontsize": 8, "color": "#555555"}
        panel.text(at, 0.99, step["commit"], transform=panel.get_xaxis_transform(), **text)
    dates = dict(enumerate(runs["started"].str[:10]))
    panel.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True))
    panel.xaxis.set_major_formatter(lambda at, _: dates.get(round(at), ""))
    label = "time over the first night's (geometric mean)" if timed else "failing cases"
    panel.set(ylabel=label, xlabel="nightly run")
    panel.set_title(review.title, loc="left")
    panel.grid(alpha=0.25, axis="y")
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure

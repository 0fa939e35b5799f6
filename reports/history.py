"""A review's history: a plot by night, and the runs in which each change began."""

from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from .grid import link_of
from .page import Section
from .plots import spots_in
from .review import Review
from .spots import picture
from .style import COLOURS, STYLE
from .text import write_csv

_MARKED_STEPS = 8


def history_section(review: Review, folder: Path, name: str) -> Section:
    points, steps = pd.DataFrame(review.history), pd.DataFrame(review.steps)
    write_csv(points, folder / f"{name}_plot.csv")
    runs = points.sort_values(["started", "run"]).drop_duplicates("run")["run"]
    points["night"] = points["run"].map({run: night for night, run in enumerate(runs)})
    points["line"] = points["case_id"].where(points["case_id"] != "", points["op"])
    y = "relative_time" if points["relative_time"].notna().any() else "failing"
    with matplotlib.rc_context(STYLE):
        figure = _figure(review, points, steps, y)
        figure.savefig(path := folder / f"{name}_plot.png", dpi=110)
    nights = (
        " on " + points["started"] + ", " + points["commit"].where(lambda c: c != "", points["run"])
    )
    texts = points["line"] + nights + points[y].map(": {:.4g}".format)
    plots = [picture(path, spots_in(figure.axes[0], points["night"], points[y], texts))]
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
    table = steps[columns].assign(**{link_of("verdict"): [review.first_of(*key) for key in keys]})
    return Section(title, lines, table[::-1], plots, (), links, review.history_anchor)


def _figure(review: Review, points: pd.DataFrame, steps: pd.DataFrame, y: str) -> Figure:
    runs = points.drop_duplicates("run").set_index("night").sort_index()
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    panel, marker = figure.subplots(), "." if len(runs) < 60 else ""
    for index, (line, rows) in enumerate(points.groupby("line", sort=False)):
        look: Any = {"color": COLOURS[index % len(COLOURS)], "marker": marker}
        panel.plot(rows["night"], rows[y], label=line[:70], linewidth=1.2, **look)
    if y == "relative_time":
        panel.plot(runs["machine"], label="the machine", color="#777777", linestyle="--")
    place = dict(zip(runs["run"], runs.index, strict=True))
    began = {
        step["run"]: step["commit"] for step in steps.to_dict("records") if step["run"] in place
    }
    for run, commit in list(began.items())[-_MARKED_STEPS:]:
        panel.axvline(place[run], color="#999999", linewidth=0.8, linestyle=":")
        text: Any = {"rotation": 90, "va": "top", "ha": "right", "fontsize": 8, "color": "#555555"}
        panel.text(place[run], 0.99, commit, transform=panel.get_xaxis_transform(), **text)
    dates = dict(runs["started"].str[:10].items())
    panel.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True))
    panel.xaxis.set_major_formatter(lambda at, _: dates.get(round(at), ""))
    mean = "" if points["case_id"].any() else " (geometric mean)"
    label = "failing cases" if y == "failing" else f"time over the first night's{mean}"
    panel.set(ylabel=label, xlabel="nightly run")
    panel.set_title(review.title, loc="left")
    panel.grid(alpha=0.25, axis="y")
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure

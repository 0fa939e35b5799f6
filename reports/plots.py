"""One device's plots. Each has a panel for each op, and a CSV of its points beside it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .hover import HoverPoint, PlotImage, plot_image
from .style import COLOURS, LOG_RANGE, MARKERS, STYLE
from .text import write_csv
from .ticks import label_axes

_MAX_COLUMNS = 4
_BASELINE_COLOURS = {"aten": "#777777", "copy": "#222222"}  # not implementations


@dataclass(frozen=True)
class Plot:
    """What to draw.

    Attributes:
        name: The name of the image and the CSV file, without a suffix.
        points: A row for each point, with the columns op, series, dtype, case_id, evidence, device,
            and the two that `x` and `y` name. The series decides the colour, the dtype the marker.
        dashed_y: A y value at which to draw a dashed line.
        clipped: Whether y is clipped to `LOG_RANGE`.
    """

    name: str
    title: str
    points: pd.DataFrame
    x: str
    y: str
    x_label: str
    y_label: str
    dashed_y: float | None = None
    log_y: bool = True
    clipped: bool = False


def draw(plot: Plot, folder: Path) -> PlotImage | None:
    """Write the plot's image and CSV file to `folder`. Return None if it has no points."""
    points = plot.points.dropna(subset=[plot.x, plot.y])
    if points.empty:
        return None
    write_csv(points, folder / f"{plot.name}.csv")
    origins = sorted({*zip(points["evidence"], points["device"], strict=True)})
    subtitle = "; ".join(f"{evidence}: {device}" for evidence, device in origins)
    with matplotlib.rc_context(STYLE):
        figure = _figure(plot, points)
        top = 1 - 0.08 / figure.get_figheight()
        figure.suptitle(f"{plot.title}\n{subtitle}", x=0.01, y=top, ha="left", fontsize=11)
        figure.savefig(
            path := folder / f"{plot.name}.png", dpi=110, pil_kwargs={"compress_level": 3}
        )
    hover_points: list[HoverPoint] = []
    for panel, (_, op_points) in zip(figure.axes, points.groupby("op"), strict=False):
        values = op_points[plot.y].clip(*LOG_RANGE) if plot.clipped else op_points[plot.y]
        texts = (
            op_points["case_id"]
            + op_points["series"].map(" ({}): ".format)
            + op_points[plot.y].map("{:.4g}".format)
        )
        hover_points += hover_points_in(panel, op_points[plot.x], values, texts)
    return plot_image(path, hover_points)


def hover_points_in(
    panel: Axes, xs: Iterable[float], ys: Iterable[float], texts: Iterable[str]
) -> Iterator[HoverPoint]:
    """Yield where each point lies in the image. The figure must have been drawn already."""
    to_figure = panel.transData + panel.figure.transFigure.inverted()
    for (x, y), text in zip(to_figure.transform([*zip(xs, ys, strict=True)]), texts, strict=True):
        if 0 <= x <= 1 and 0 <= y <= 1:
            yield x, 1 - y, text


def _figure(plot: Plot, points: pd.DataFrame) -> Figure:
    """Draw a panel for each op, with the legend between them and the title."""
    ops, series, dtypes = (sorted(points[name].unique()) for name in ("op", "series", "dtype"))
    impls = [name for name in series if name not in _BASELINE_COLOURS]
    colours = {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(impls)} | _BASELINE_COLOURS
    markers = {dtype: MARKERS[i % len(MARKERS)] for i, dtype in enumerate(dtypes)}
    rows = math.ceil(len(ops) / _MAX_COLUMNS)
    columns = math.ceil(len(ops) / rows)
    labels = [*series, *dtypes]
    width = max(3.1 * columns, 9)
    legend_columns = max(1, int(width / (0.6 + 0.075 * max(map(len, labels)))))
    header = 0.85 + 0.2 * math.ceil(len(labels) / legend_columns)  # in inches
    height = 2.7 * rows + header
    figure = Figure(figsize=(width, height))
    # The margins are fixed, because computing them would double matplotlib's time.
    margins = {
        "left": 0.9 / width,
        "right": 0.99,
        "top": 1 - header / height,
        "bottom": 0.5 / height,
    }
    spacing = {**margins, "wspace": 0.1, "hspace": 0.42}
    panels = figure.subplots(rows, columns, squeeze=False, sharey=True, gridspec_kw=spacing).ravel()
    for panel, op in zip(panels, ops, strict=False):
        for (name, dtype), group in points[points["op"] == op].groupby(["series", "dtype"]):
            values = group[plot.y].clip(*LOG_RANGE) if plot.clipped else group[plot.y]
            colour, is_baseline = colours[name], name in _BASELINE_COLOURS
            panel.scatter(
                group[plot.x],
                values,
                20,
                edgecolors=colour,
                marker=markers[dtype],
                alpha=0.7,
                facecolors="none" if is_baseline else colour,
                zorder=2 if is_baseline else 3,
            )
        if plot.dashed_y is not None:
            panel.axhline(plot.dashed_y, color="#222222", linewidth=0.8, linestyle="--")
        panel.set_title(op, y=1)
        panel.set_xlabel(plot.x_label)
        label_axes(panel, plot.log_y)
    if not plot.log_y:
        panels[0].set_ylim(bottom=0)
    figure.supylabel(plot.y_label, fontsize=9, x=0.005)

    handles = [Line2D([], [], ls="", marker="s", color=colours[name]) for name in series]
    handles += [
        Line2D([], [], ls="", marker=markers[dtype], color="#555555", mfc="none")
        for dtype in dtypes
    ]
    corner = (0.005, 1 - 0.5 / height)
    figure.legend(
        handles,
        labels,
        loc="upper left",
        bbox_to_anchor=corner,
        frameon=False,
        ncols=legend_columns,
    )
    for panel in panels[len(ops) :]:
        panel.axis("off")
    return figure

"""Plots: a panel for each op, and beside each picture a CSV of the points in it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .spots import Picture, Spot, picture
from .style import COLOURS, MARKERS, STYLE
from .text import write_csv
from .ticks import label_axes

_BASELINES = {"aten": "#777777", "copy": "#222222"}
_LOG_RANGE = (1e-4, 1e4)  # for errors: zeros and infinities are drawn at its ends


@dataclass(frozen=True)
class Plot:
    """`points` has op, series, dtype, case_id, evidence, device, and those named by `x` and `y`."""

    name: str
    title: str
    points: pd.DataFrame
    x: str
    y: str
    x_label: str
    y_label: str
    level: float | None = None  # drawn as a line
    log_y: bool = True
    clamped: bool = False


def draw(plot: Plot, folder: Path) -> Picture | None:
    points = plot.points.dropna(subset=[plot.x, plot.y])
    if points.empty:
        return None
    write_csv(points, folder / f"{plot.name}.csv")
    places = sorted({*zip(points["evidence"], points["device"], strict=True)})
    subtitle = "; ".join(f"{evidence}: {device}" for evidence, device in places)
    with matplotlib.rc_context(STYLE):
        figure = _figure(plot, points)
        figure.suptitle(f"{plot.title}\n{subtitle}", x=0.01, ha="left", fontsize=11)
        figure.savefig(
            path := folder / f"{plot.name}.png", dpi=110, pil_kwargs={"compress_level": 3}
        )
    spots: list[Spot] = []
    for panel, (_, own) in zip(figure.axes, points.groupby("op"), strict=False):
        values = own[plot.y].clip(*_LOG_RANGE) if plot.clamped else own[plot.y]
        texts = (
            own["case_id"] + own["series"].map(" ({}): ".format) + own[plot.y].map("{:.4g}".format)
        )
        spots += spots_in(panel, own[plot.x], values, texts)
    return picture(path, spots)


def spots_in(
    panel: Axes, xs: Iterable[float], ys: Iterable[float], texts: Iterable[str]
) -> Iterator[Spot]:
    """Once the figure has been drawn."""
    to_figure = panel.transData + panel.figure.transFigure.inverted()
    for (x, y), text in zip(to_figure.transform([*zip(xs, ys, strict=True)]), texts, strict=True):
        if 0 <= x <= 1 and 0 <= y <= 1:
            yield x, 1 - y, text


def _figure(plot: Plot, points: pd.DataFrame) -> Figure:
    ops, series, dtypes = (sorted(points[name].unique()) for name in ("op", "series", "dtype"))
    own = [name for name in series if name not in _BASELINES]
    colours = {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(own)} | _BASELINES
    markers = {dtype: MARKERS[i % len(MARKERS)] for i, dtype in enumerate(dtypes)}
    columns = min(4, len(ops) + 1)
    rows = math.ceil((len(ops) + 1) / columns)
    width, height = max(3.1 * columns, 9), 2.7 * rows + 0.8
    figure = Figure(figsize=(width, height))
    # Fixed margins: having matplotlib work them out doubles the time.
    margins = {"left": 0.9 / width, "right": 0.99, "top": 1 - 0.85 / height, "bottom": 0.5 / height}
    spacing = {**margins, "wspace": 0.1, "hspace": 0.42}
    panels = figure.subplots(rows, columns, squeeze=False, sharey=True, gridspec_kw=spacing).ravel()
    for panel, op in zip(panels, ops, strict=False):
        for (name, dtype), group in points[points["op"] == op].groupby(["series", "dtype"]):
            values = group[plot.y].clip(*_LOG_RANGE) if plot.clamped else group[plot.y]
            colour, is_baseline = colours[name], name in _BASELINES
            look = {"facecolors": "none" if is_baseline else colour, "zorder": 3 - is_baseline}
            panel.scatter(
                group[plot.x],
                values,
                20,
                edgecolors=colour,
                marker=markers[dtype],
                alpha=0.7,
                **look,
            )
        if plot.level is not None:
            panel.axhline(plot.level, color="#222222", linewidth=0.8, linestyle="--")
        panel.set_title(op, y=1)
        panel.set_xlabel(plot.x_label)
        label_axes(panel, plot.log_y)
    if not plot.log_y:
        panels[0].set_ylim(bottom=0)
    figure.supylabel(plot.y_label, fontsize=9, x=0.005)

    key = panels[len(ops)]
    handles = [key.plot([], [], "s", color=colours[name])[0] for name in series]
    handles += [
        key.plot([], [], markers[dtype], color="#555555", mfc="none")[0] for dtype in dtypes
    ]
    key.legend(
        handles, [*series, *dtypes], loc="center", frameon=False, ncols=1 + (len(handles) > 8)
    )
    for panel in panels[len(ops) :]:
        panel.axis("off")
    return figure

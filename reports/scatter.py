"""Draws a plot with one panel and two logarithmic axes, as a comparison uses."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .hover import PlotImage, plot_image
from .plots import hover_points_in
from .style import COLOURS, MARKERS, STYLE
from .ticks import label_axes


@dataclass(frozen=True)
class Scatter:
    """What to draw.

    Attributes:
        labels: The labels of the x and y axes.
        points: For each op and series, the points as x, y and hover text. Both must be above 0.
        diagonal: Whether the dashed line is y = x. Otherwise it is y = 1.
    """

    title: str
    labels: tuple[str, str]
    points: Mapping[tuple[str, str], Sequence[tuple[float, float, str]]]
    diagonal: bool


def draw_scatter(scatter: Scatter, path: Path) -> PlotImage:
    """Write the image to `path`. The op decides a point's colour, and the series its marker."""
    ops, series = (sorted({key[part] for key in scatter.points}) for part in (0, 1))
    colours = dict(zip(ops, itertools.cycle(COLOURS)))
    markers = dict(zip(series, itertools.cycle(MARKERS)))
    xs, ys, texts = zip(*itertools.chain(*scatter.points.values()), strict=True)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 4.5))
        panel = figure.add_axes((0.09, 0.12, 0.63, 0.75))
        for (op, name), points in scatter.points.items():
            group_xs, group_ys, _ = zip(*points, strict=True)
            panel.plot(
                group_xs, group_ys, markers[name], color=colours[op], markersize=4, alpha=0.7
            )
        label_axes(panel, log_y=True)
        line_style: dict[str, Any] = {"color": "#222222", "linewidth": 0.8, "linestyle": "--"}
        if scatter.diagonal:
            ends = [min(*xs, *ys), max(*xs, *ys)]
            panel.plot(ends, ends, **line_style)
            panel.xaxis.set_major_formatter("{x:,g}")
        else:
            panel.axhline(1, **line_style)
        panel.set(xlabel=scatter.labels[0], ylabel=scatter.labels[1])
        handles = [panel.plot([], [], "s", color=colours[op])[0] for op in ops]
        handles += [panel.plot([], [], markers[name], color="#555555")[0] for name in series]
        figure.legend(handles, [*ops, *series], loc="center right", frameon=False)
        figure.suptitle(scatter.title, x=0.01, ha="left", fontsize=11)
        figure.savefig(path, dpi=110, pil_kwargs={"compress_level": 3})
    return plot_image(path, hover_points_in(panel, xs, ys, texts))

"""A comparison's plots, each of one panel with two logarithmic axes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .plots import spots_in
from .spots import Picture, picture
from .style import COLOURS, MARKERS, STYLE
from .ticks import label_axes


@dataclass(frozen=True)
class Scatter:
    """Each point is two figures above 0, and the text that the page shows for it."""

    title: str
    labels: tuple[str, str]
    points: Mapping[tuple[str, str], Sequence[tuple[float, float, str]]]  # by op and series
    diagonal: bool  # both axes hold one figure, so the line is x = y; otherwise it is y = 1


def draw_scatter(scatter: Scatter, path: Path) -> Picture:
    ops, series = (sorted({key[part] for key in scatter.points}) for part in (0, 1))
    colours = dict(zip(ops, itertools.cycle(COLOURS)))
    markers = dict(zip(series, itertools.cycle(MARKERS)))
    xs, ys, texts = zip(*itertools.chain(*scatter.points.values()), strict=True)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 4.5))
        panel = figure.add_axes((0.09, 0.12, 0.63, 0.75))
        for (op, name), points in scatter.points.items():
            across, up, _ = zip(*points, strict=True)
            panel.plot(across, up, markers[name], color=colours[op], markersize=4, alpha=0.7)
        label_axes(panel, log_y=True)
        line: dict[str, Any] = {"color": "#222222", "linewidth": 0.8, "linestyle": "--"}
        if scatter.diagonal:
            ends = [min(*xs, *ys), max(*xs, *ys)]
            panel.plot(ends, ends, **line)
            panel.xaxis.set_major_formatter("{x:,g}")
        else:
            panel.axhline(1, **line)
        panel.set(xlabel=scatter.labels[0], ylabel=scatter.labels[1])
        handles = [panel.plot([], [], "s", color=colours[op])[0] for op in ops]
        handles += [panel.plot([], [], markers[name], color="#555555")[0] for name in series]
        figure.legend(handles, [*ops, *series], loc="center right", frameon=False)
        figure.suptitle(scatter.title, x=0.01, ha="left", fontsize=11)
        figure.savefig(path, dpi=110, pil_kwargs={"compress_level": 3})
    return picture(path, spots_in(panel, xs, ys, texts))

"""A comparison's plots, of one panel each.

They are drawn with Pillow: matplotlib would take longer than all the rest of a comparison.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from .spots import Picture, picture
from .style import COLOURS

_SIZE = (1000, 490)
_LEFT, _TOP, _RIGHT, _BOTTOM = 90, 70, 720, 430
_CORNERS = (12, 4, 3, 5, 6)  # a marker for each series
_INK, _GRID = "#1c2530", "#e3e7ec"
_font = functools.cache(ImageFont.load_default)


@dataclass(frozen=True)
class Scatter:
    title: str
    labels: tuple[str, str]
    points: Mapping[tuple[str, str], Sequence[tuple[float, float, str]]]  # by op and series
    diagonal: bool  # both axes hold one figure, so the line is x = y; and else y = 1


class _Axis:
    """Logarithmic, from pixel `first` to pixel `last`."""

    def __init__(self, values: Sequence[float], first: int, last: int) -> None:
        low, high = math.log10(min(values)), math.log10(max(values))
        margin = 0.05 * (high - low) + 0.01
        self._low, self._high, self._first, self._last = low - margin, high + margin, first, last

    def pixel(self, value: float) -> float:
        share = (math.log10(value) - self._low) / (self._high - self._low)
        return self._first + share * (self._last - self._first)

    def ticks(self) -> list[float]:
        """The roundest numbers of which the axis holds three."""
        for steps in ((10,), (10, 20, 50), range(10, 100, 10), range(10, 100)):
            powers = range(math.floor(self._low) - 1, math.ceil(self._high))
            every = (step * 10.0**power for power in powers for step in steps)
            ticks = [tick for tick in every if self._low <= math.log10(tick) <= self._high]
            if len(ticks) > 2:
                break
        return ticks[:: len(ticks) // 9 + 1]


def _short(number: float) -> str:
    size, suffix = next(
        (s for s in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if number >= s[0]), (1, "")
    )
    return f"{number / size:g}{suffix}"


def draw_scatter(scatter: Scatter, path: Path) -> Picture:
    """Each point has two figures above 0, and what the page tells of it."""
    pen = ImageDraw.Draw(image := Image.new("RGB", _SIZE, "white"), "RGBA")
    write = functools.partial(pen.text, fill=_INK, font=_font(14))
    every = [point for own in scatter.points.values() for point in own]
    xs, ys = [x for x, _, _ in every], [y for _, y, _ in every]
    across = _Axis(xs + ys if scatter.diagonal else xs, _LEFT, _RIGHT)
    up = _Axis(xs + ys if scatter.diagonal else [*ys, 1], _BOTTOM, _TOP)
    for tick in across.ticks():
        pen.line([(at := across.pixel(tick), _TOP), (at, _BOTTOM)], _GRID)
        write((at, _BOTTOM + 6), _short(tick), anchor="ma")
    for tick in up.ticks():
        pen.line([(_LEFT, at := up.pixel(tick)), (_RIGHT, at)], _GRID)
        write((_LEFT - 6, at), _short(tick), anchor="rm")
    pen.line([(_LEFT, _TOP), (_LEFT, _BOTTOM), (_RIGHT, _BOTTOM)], _INK)
    ends = (_BOTTOM, _TOP) if scatter.diagonal else (up.pixel(1),) * 2
    pen.line([(_LEFT, ends[0]), (_RIGHT, ends[1])], "#777777")
    write((10, 6), scatter.title, font=_font(16))
    write(((_LEFT + _RIGHT) / 2, _BOTTOM + 30), scatter.labels[0], anchor="ma")
    write((10, _TOP - 20), scatter.labels[1])

    ops, series = (sorted({key[part] for key in scatter.points}) for part in (0, 1))
    colours = {op: COLOURS[index % len(COLOURS)] for index, op in enumerate(ops)}
    corners = {name: _CORNERS[index % len(_CORNERS)] for index, name in enumerate(series)}
    for (op, name), points in scatter.points.items():
        for spot in {(round(across.pixel(x)), round(up.pixel(y))) for x, y, _ in points}:
            pen.regular_polygon((*spot, 5), corners[name], fill=colours[op] + "b0")
    key = [(op, colour, _CORNERS[0]) for op, colour in colours.items()]
    for line, (name, colour, count) in enumerate(
        key + [(n, "#888888", c) for n, c in corners.items()]
    ):
        pen.regular_polygon((_RIGHT + 30, y := _TOP + 22 * line, 6), count, fill=colour)
        write((_RIGHT + 44, y), " ".join(name.split()), anchor="lm")
    image.save(path, compress_level=3)
    spots = ((across.pixel(x) / _SIZE[0], up.pixel(y) / _SIZE[1], text) for x, y, text in every)
    return picture(path, spots)

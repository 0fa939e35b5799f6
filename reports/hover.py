"""Where each point of a plot lies in its image, so that the page can name its case on hover."""

import collections
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# x and y as fractions of the image's size, from its top left, and the text to show there.
HoverPoint = tuple[float, float, str]


class PlotImage(NamedTuple):
    path: Path
    hover_points: list[HoverPoint]
    narrow: "PlotImage | None" = None  # the same plot, drawn for a phone


def plot_image(path: Path, points: Iterable[HoverPoint]) -> PlotImage:
    """Return the image with its hover points, merging those that lie within a few pixels."""
    texts_by_position = collections.defaultdict(list)
    for x, y, text in points:
        texts_by_position[round(x * 400) / 400, round(y * 250) / 250].append(text)
    merged = []
    for (x, y), (first, *others) in texts_by_position.items():
        merged.append((x, y, f"{first}, and {len(others)} more here" if others else first))
    return PlotImage(path, merged)

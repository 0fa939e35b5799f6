"""Where each point of a plot lies, so that the page can tell its case."""

import collections
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

Spot = tuple[float, float, str]  # as shares of the width and the height, from the top left


class Picture(NamedTuple):
    path: Path
    spots: list[Spot]


def picture(path: Path, spots: Iterable[Spot]) -> Picture:
    """Points that lie on each other are told as one."""
    texts = collections.defaultdict(list)
    for x, y, text in spots:
        texts[round(x * 400) / 400, round(y * 250) / 250].append(text)
    more = {at: f", and {len(own) - 1} more here" * (len(own) > 1) for at, own in texts.items()}
    return Picture(path, [(*at, own[0] + more[at]) for at, own in texts.items()])

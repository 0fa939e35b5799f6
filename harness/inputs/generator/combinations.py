"""Choosing a few combinations of an op's arguments, when there are too many to try them all."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

from ..parameters import Choice

_MAX_COMBINATIONS = 32
_CANDIDATES = 20  # the random combinations from which each next one is picked


def argument_combinations(choices: Sequence[Choice]) -> list[dict[str, Any]]:
    """Return up to 32 combinations of the arguments' values, each as a value for every name.

    If there are more, they are picked so that each value of one argument meets each value of
    another, as far as 32 allow. Taking every n-th would leave the last arguments constant.

    A value is given as its label, which is the form in which a case holds it.
    """
    counts = [len(choice.labels) for choice in choices]
    if math.prod(counts) <= _MAX_COMBINATIONS:
        picked = list(itertools.product(*map(range, counts)))
    else:
        picked = _covering_pairs(counts)
    return [
        {choice.name: choice.labels[index] for choice, index in zip(choices, indices, strict=True)}
        for indices in picked
    ]


def _covering_pairs(counts: Sequence[int]) -> list[tuple[int, ...]]:
    """Return tuples of an index below each count, picked to hold the most pairs not yet seen."""
    draw = random.Random(0).random  # Python never changes this stream, so case ids stay the same

    def pairs(indices: tuple[int, ...]) -> set[Any]:
        return set(itertools.combinations(enumerate(indices), 2))

    picked = [(0,) * len(counts)]
    seen = pairs(picked[0])
    while len(picked) < _MAX_COMBINATIONS:
        candidates = [tuple(int(draw() * count) for count in counts) for _ in range(_CANDIDATES)]
        best = max(candidates, key=lambda each: (len(pairs(each) - seen), each not in picked))
        picked.append(best)
        seen |= pairs(best)
    return picked

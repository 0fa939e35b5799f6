"""A median with a confidence interval that assumes nothing of the samples' distribution."""

import math
import statistics
from collections.abc import Sequence


def median_interval(samples: Sequence[float]) -> tuple[float, float, float]:
    """The median, and the order statistics that hold it with 95% confidence (from 6 samples)."""
    ordered, count = sorted(samples), len(samples)
    outside, chance = 0, 2.0**-count
    while (chance := chance + math.comb(count, outside + 1) * 2.0**-count) <= 0.025:
        outside += 1
    return statistics.median(ordered), ordered[outside], ordered[-1 - outside]


def is_tight(samples: Sequence[float], tolerance: float) -> bool:
    if len(samples) < 7:
        return False
    median, low, high = median_interval(samples)
    return max(high - median, median - low) <= tolerance * median

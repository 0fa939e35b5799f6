"""A median with a confidence interval that assumes nothing of the samples' distribution."""

import math
import statistics
from collections.abc import Sequence


def median_interval(samples: Sequence[float]) -> tuple[float, float, float]:
    """Return the median, and the low and high ends of its 95% confidence interval.

    The ends are order statistics, which reach that confidence from 6 samples on.
    """
    ordered, count = sorted(samples), len(samples)
    # Leave out samples at each end, while the chance that the median lies beyond is at most 2.5%.
    outside, chance = 0, 2.0**-count
    while (chance := chance + math.comb(count, outside + 1) / 2**count) <= 0.025:
        outside += 1
    return statistics.median(ordered), ordered[outside], ordered[-1 - outside]


def is_tight(samples: Sequence[float], tolerance: float) -> bool:
    """Return whether both ends of the median's interval are within `tolerance` times the median.

    With fewer than 7 samples the answer is False.
    """
    if len(samples) < 7:
        return False
    median, low, high = median_interval(samples)
    return max(high - median, median - low) <= tolerance * median

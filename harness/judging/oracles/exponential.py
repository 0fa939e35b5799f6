"""The exponential distribution. Repro scripts carry a copy, so it needs only torch and `draws`.

Its draws are tested as they are, on their own device, so a sample can have billions of them.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from .draws import FULL_BITS, PIECE, Draws, KnownDistribution, judge_precision, unlikely
from .randomness import Complaint

_MAX_DRAW = 800  # times the mean: more than -log(u) can be, even for the smallest u of float64


class ExponentialDistribution(KnownDistribution):
    """Draws with a mean of `1 / rate`, rounded to the nearest value of the result's dtype."""

    def __init__(self, rate: float) -> None:
        self.rate, self.mean = rate, 1 / rate

    def __repr__(self) -> str:
        return f'ExponentialDistribution(float("{self.rate}"))'

    def cdf(self, values: torch.Tensor) -> torch.Tensor:
        return -torch.expm1(-self.rate * values)

    def quantile(self, probabilities: torch.Tensor) -> torch.Tensor:
        return -torch.log1p(-probabilities) / self.rate

    def describe(self, value: float) -> str:
        return f"{value:.5g}"

    def sample(self, results: Mapping[str, Any]) -> Draws:
        """Return the draws in one call's result, with any fault that shows without statistics."""
        draws = next(iter(results.values())).detach().reshape(-1)
        if self.rate == math.inf or not len(draws):
            nonzero = any((piece != 0).any() for piece in draws.split(4 * PIECE))
            complaint = ("distribution", "a draw that is not 0 at rate inf", "zeros")
            return Draws(draws[:0], 0, 0, impossible=complaint if nonzero else None)
        info = torch.finfo(draws.dtype)
        underflow = -math.expm1(-self.rate * info.tiny * info.eps)
        # A draw's entropy follows from its likeliest value, which is near the mean or else 0.
        entropy_bits = min(FULL_BITS, -math.log2(max(info.eps / math.e, underflow)))
        impossible = self._judge_range(draws, underflow) or judge_precision(draws)
        # The two numbers are the random bits in one draw, and in the whole result.
        return Draws(draws, entropy_bits, entropy_bits * len(draws), impossible=impossible)

    def _judge_range(self, draws: torch.Tensor, underflow: float) -> Complaint | None:
        """Complain of draws that are negative, not finite or huge, or too often 0.

        `underflow` is the probability that a correct draw rounds to 0. A complaint is the kind of
        fault, what happened, and what was expected.
        """
        pieces, size = draws.split(4 * PIECE), len(draws)
        if bad := sum(int((~piece.isfinite() | piece.signbit()).sum()) for piece in pieces):
            return "zero_draw", f"{bad} of {size} draws are negative, -0.0 or not finite", "none"
        zeros = sum(int((piece == 0).sum()) for piece in pieces)
        if zeros and unlikely(zeros, size, 0, 4 * underflow):
            return "zero_draw", f"{zeros} of {size} draws are 0", "positive draws"
        if (largest := max(piece.max().item() for piece in pieces)) * self.rate > _MAX_DRAW:
            return "distribution", f"a draw of {largest:.4g}", f"draws of about {self.mean:.4g}"
        return None

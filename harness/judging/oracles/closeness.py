"""A second opinion on a result that is outside its bound: could another algorithm have given it?

The bound follows the reference's own steps. A chunked scan takes other steps, and rounds other
intermediate values, so it can be far outside that bound and still be as good as its inputs allow.
Backward error analysis gives a measure that needs no algorithm: a result is good if the reference
would be as far off after one more rounding of its inputs. Rounding errors are also spread over the
whole result, and do not follow it, whereas a bug hits a few elements hard or scales them all.

A unit roundoff is half a dtype's `eps`. The "slope" is the part of the error that is proportional
to the result, as a wrong scale factor gives.

Repro scripts carry a copy of this module, so it needs only torch and `bound`.
"""

import enum
import functools
import math
from dataclasses import dataclass

import torch

from .bound import Expected, describe_bias, error_ratios

# The limits on errors in units of their expected size: for their RMS, and for the worst element.
_MAX_RMS = 1.2
_MAX_ELEMENT = 8.0
# The next three limits are in unit roundoffs, relative to the RMS of the result.
_RIGHT_ERROR = 3.0  # the largest RMS error of a result that is graded RIGHT
_RIGHT_SLOPE = 0.5  # the largest slope of such a result; truncation gives 0.7
_MAX_SLOPE = 3.0  # the largest slope of an IMPRECISE result; in bfloat16, a 2% error is 5.1
_MIN_SLOPE_LIMIT = 2.0**-10  # a float32 result is held far closer than this by the other limits
_STANDARD_ERRORS = 5.0  # a slope counts if it is this far from zero
# What a formula may lose where its terms cancel, in unit roundoffs of a typical element.
_REGROUPING = 4.0  # of float32; a gradient that loses this much is still right
_CANCELLATION_IN_HALF = 1.0
_CANCELLATION_IN_FLOAT = 64.0
_CANCELLATION_IN_GRADIENT = 4.0  # times as much; a gradient is often a difference of long sums
# Other gradients excuse a large error only if most elements have one. Otherwise they count as at
# most this many times as large as the gradient itself.
_OTHER_GRADIENTS = 4.0
_TYPICAL_RANGE = 16  # elements up to this many times the median count as typical
_FEW_ELEMENTS = 16  # fewer sums than this may all cancel by chance, so their RMS says nothing
_FEW_ROWS = 8  # fewer rows than this may all share one rounded factor
_FAR_TOO_LARGE = 4.0  # past this `imprecise_ratio`, a better estimate of the spread cannot help
_FLOAT32_ROUNDOFF = 2.0**-24


class Grade(enum.IntEnum):
    """How good a result is, the best first."""

    RIGHT = enum.auto()
    IMPRECISE = enum.auto()
    WRONG = enum.auto()


@dataclass(frozen=True)
class Leeway:
    """How far another algorithm may be from one expected result.

    Attributes:
        spread: The RMS change of each element if the inputs are rounded once more.
        roundoff: The relative size of that rounding in the narrowest input, as 2^-8 for bfloat16.
        result_roundoff: The unit roundoff of the result's own dtype.
        has_sums: Whether the reference adds up many terms anywhere.
        other_gradients: For a gradient, the size of a typical element of the call's other
            gradients, since it may be computed as a difference of those. None for other results.
        underflow: The relative error of a whole input or result that is too small for float16.
    """

    spread: torch.Tensor
    roundoff: float
    result_roundoff: float
    has_sums: bool
    other_gradients: float | None = None
    underflow: float = 0.0


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)


def typical_size(values: torch.Tensor) -> float:
    """Return the RMS of the non-zero values, where a few large ones count for little."""
    sizes = _finite(values.double()).abs()
    sizes = sizes[sizes > 0]
    return rms_of(sizes.clamp(max=_TYPICAL_RANGE * sizes.median())) if sizes.numel() else 0.0


def relative_error(actual: torch.Tensor, expected: Expected) -> float | None:
    """Return the largest error as a share of the expected values' RMS.

    Return None for integers, indices and unordered results, and if the share is not finite.
    """
    # A result with a `table` holds indices, as that of argmax does.
    if expected.table is not None or expected.unordered or not actual.is_floating_point():
        return None
    errors = _finite(actual.double() - expected.values).abs() * expected.allowed.isfinite()
    rms = rms_of(_finite(expected.values.double()))
    share = float(errors.max()) / rms if rms else math.inf
    return float(f"{share:.3g}") if math.isfinite(share) else None


def is_scaled(actual: torch.Tensor, values: torch.Tensor) -> bool:
    """Return whether a result is its expected `values` times a constant other than 1."""
    if not actual.is_floating_point() or not values.numel():
        return False
    errors, values = _finite(actual.to(values.device).double() - values), _finite(values)
    slope = (errors * values).sum() / values.square().sum()
    return bool(slope.abs() > 0.01) and rms_of(errors - slope * values) < 0.25 * rms_of(errors)


def rms_of(values: torch.Tensor) -> float:
    largest = float(values.abs().max())
    if not 0 < largest < math.inf:
        return largest
    return largest * float((values / largest).square().mean().sqrt())


class Closeness:
    """The errors of one result, measured against its leeway.

    Example:
        closeness = Closeness(actual, expected, leeway)
        if closeness.grade is Grade.IMPRECISE: ...
    """

    def __init__(self, actual: torch.Tensor, expected: Expected, leeway: Leeway) -> None:
        self._leeway, self._shape = leeway, actual.shape
        differences = actual.double() - expected.values
        is_judged = expected.allowed.isfinite() & expected.values.isfinite()
        is_judged &= differences.isfinite()
        # A NaN or an infinity in the wrong place is never a matter of precision.
        has_wrong_non_finite = bool((error_ratios(actual, expected)[~is_judged] > 1).any())
        self._is_plainly_wrong = has_wrong_non_finite or not is_judged.any()
        self._errors, self._values = differences[is_judged], expected.values[is_judged]
        spread = leeway.spread.nan_to_num(math.inf, math.inf).maximum(expected.allowed / 6)
        self._spread = spread[is_judged]
        # An element with a wide bound, as one that depends on a tie, must not decide an RMS. Its
        # error counts only if it is far above its spread.
        has_narrow_bound = expected.allowed[is_judged] < _finite(expected.values).abs().max()
        self._counted_errors = self._errors * (
            has_narrow_bound | (self._errors.abs() > 6 * self._spread)
        )
        self._typical = typical_size(self._values)
        self._may_all_cancel = leeway.has_sums and len(self._values) < _FEW_ELEMENTS
        # Without a sum, the only rounding that can be biased is that of the result itself.
        self._truncates = not leeway.has_sums and bool(describe_bias(actual, expected))

    @functools.cached_property
    def grade(self) -> Grade:
        """RIGHT within rounding, IMPRECISE if only digits are lost, and otherwise WRONG."""
        if self._is_plainly_wrong or self._truncates or self.imprecise_ratio > 1:
            return Grade.WRONG
        return Grade.RIGHT if self.right_ratio <= 1 else Grade.IMPRECISE

    @property
    def is_final(self) -> bool:
        """Whether a better estimate of the leeway would be unlikely to change the grade."""
        if self._is_plainly_wrong:
            return True
        return self.grade is not Grade.WRONG or self.imprecise_ratio > _FAR_TOO_LARGE

    @functools.cached_property
    def right_ratio(self) -> float:
        """The error as a share of the most that a right result may have.

        The worst of three measures counts: each error against its expected noise, the errors' size
        against the result's, and their slope.
        """
        roundoff = self._leeway.roundoff
        regrouping = _REGROUPING * min(roundoff, _FLOAT32_ROUNDOFF) * self._typical
        scale = self._spread
        if self._leeway.other_gradients is not None:  # but a gradient of exactly 0 must stay 0
            scale = scale.maximum((self._values != 0) * regrouping)
        most = _RIGHT_ERROR * roundoff * (_FEW_ELEMENTS if self._may_all_cancel else 1)
        ratios = [self._noise_ratio(scale), self._size_ratio(most)]
        has_many_rows = math.prod(self._shape[:-1]) >= _FEW_ROWS
        slope_limit = _RIGHT_SLOPE if has_many_rows and roundoff > _FLOAT32_ROUNDOFF else _MAX_SLOPE
        return max(*ratios, self._slope_ratio(scale, slope_limit))

    @functools.cached_property
    def imprecise_ratio(self) -> float:
        """The error as a share of the most that an imprecise result may have."""
        leeway = self._leeway
        scale = self._spread.clamp(min=self._cancellation())
        ratio = max(self._noise_ratio(scale), self._slope_ratio(scale, _MAX_SLOPE))
        # A right gradient may be far smaller than its terms, as that of a saturated sigmoid is.
        if self._may_all_cancel or leeway.other_gradients is not None:
            return ratio
        half_the_digits = max(math.sqrt(leeway.roundoff), _MAX_SLOPE * leeway.underflow)
        return max(ratio, self._size_ratio(half_the_digits))

    def _cancellation(self) -> float:
        """Return the RMS error that a formula may give any element, because its terms cancel.

        It is a share of a typical element. For a gradient it may be that share of the call's other
        gradients instead, within the limit that `_OTHER_GRADIENTS` sets.
        """
        others = self._leeway.other_gradients
        roundoff = self._leeway.result_roundoff if others is None else self._leeway.roundoff
        is_half = roundoff > _FLOAT32_ROUNDOFF
        share = roundoff * (_CANCELLATION_IN_HALF if is_half else _CANCELLATION_IN_FLOAT)
        if others is None:
            return share * self._typical
        share *= _CANCELLATION_IN_GRADIENT
        if not self._typical:  # it should be 0, so no part of it can have been lost
            return share * others
        sizes = self._errors.abs()
        common_error = float(sizes.kthvalue(math.ceil(0.75 * len(sizes))).values)
        most = _OTHER_GRADIENTS * max(share * self._typical, common_error)
        most = max(most, _CANCELLATION_IN_FLOAT * _FLOAT32_ROUNDOFF * others)
        return max(share * self._typical, min(share * others, most))

    def _noise_ratio(self, scale: torch.Tensor) -> float:
        """Compare the errors with noise whose RMS is `scale`. Above 1, they are too large."""
        sizes = (self._errors / scale).nan_to_num(0.0, math.inf, math.inf).abs()
        # The RMS of a few errors varies more than that of many.
        max_rms = _MAX_RMS * (1 + 2 / math.sqrt(len(sizes.unique())))
        return max(rms_of(sizes) / max_rms, float(sizes.max()) / _MAX_ELEMENT)

    def _size_ratio(self, share: float) -> float:
        """Return the errors' size relative to the result's, divided by the allowed `share`.

        The larger of two measures counts: RMS against RMS, and half of largest against largest.
        """
        if not (largest := float(self._values.abs().max())):
            return math.inf
        of_rms = rms_of(self._counted_errors) / rms_of(self._values)
        return max(of_rms, float(self._counted_errors.abs().max()) / largest / 2) / share

    def _slope_ratio(self, scale: torch.Tensor, roundoffs: float) -> float:
        """Return the error that is proportional to the result, as a share of its limit.

        That is the slope of a regression of the errors on the values. Its limit is `roundoffs` unit
        roundoffs, or more if the rest of the error could give such a slope by chance.
        """
        errors, values = (_finite(x / scale) for x in (self._errors, self._values))
        if not (norm := float(values.norm())) or len(values) < 2:
            return 0.0
        slope = float(errors @ (values / norm)) / norm
        standard_error = rms_of(errors - slope * values) / norm
        roundoff = max(self._leeway.roundoff, self._leeway.underflow)
        limit = max(roundoffs * roundoff, _STANDARD_ERRORS * standard_error)
        if len(values) < _FEW_ELEMENTS:  # the slope of a few errors is just their size
            limit = max(limit, _MAX_ELEMENT / norm)
        return abs(slope) / max(limit, _MIN_SLOPE_LIMIT * roundoffs / _MAX_SLOPE)

"""How far a reference's shadows are from its exact values, and the bound that follows."""

import functools
import math

import torch

from . import steps
from .bound import MIN_BIAS_SAMPLE, bias_sample, bias_stride, signed_errors, ulp
from .noise import finite

RMS_MULTIPLE = 6.0  # the bound, in RMS errors
MIN_BIAS_LIMIT = 0.25  # in ulps


def distances(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Return each element's absolute difference. It is infinite where only one side is NaN."""
    differences = (one - other).abs_()
    if math.isfinite(differences.sum()):
        return differences
    same = (one == other) | (one.isnan() & other.isnan())
    return differences.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0.0)


class ErrorStatistics:
    """Accumulates how far the shadows of one tensor are from its exact values."""

    def __init__(self, exact: torch.Tensor, dtype: torch.dtype) -> None:
        self.exact = exact if exact.is_floating_point() else exact.long()
        self.dtype = dtype
        self._wide = exact.double()
        # Errors are squared relative to the value, or the squares would leave float64's range.
        self._scale = finite(self._wide).abs_().clamp_(min=1e-140)
        self._squares = torch.zeros_like(self._wide)
        self._largest = torch.zeros_like(self._wide)
        is_half = dtype.is_floating_point and dtype.itemsize == 2
        self._tests_bias = is_half and exact.numel() >= MIN_BIAS_SAMPLE
        self._bias_samples: list[torch.Tensor] = []  # evenly spaced values of each shadow

    def add(self, shadow: torch.Tensor) -> None:
        """Add one shadow's errors to the statistics.

        Where only one of the shadow and the exact value is finite, the bound becomes infinite.
        """
        errors = distances(shadow, self._wide)
        torch.maximum(self._largest, errors, out=self._largest)
        self._squares.addcmul_(errors.div_(self._scale), errors)
        if self._tests_bias:
            self._bias_samples.append(shadow.reshape(-1)[:: bias_stride(shadow)].clone())

    def rms(self, count: int) -> torch.Tensor:
        """Return each element's RMS error, given that `count` shadows have been added."""
        return (self._squares / count).sqrt_().mul_(self._scale)

    def allowed(self, count: int, rounded: bool) -> torch.Tensor:
        """Return each element's bound after `count` shadows.

        For floats it is `RMS_MULTIPLE` times the RMS error, and at least a little above the largest
        error. For integers and float8 it is the largest error. `rounded` says that the values
        depend on a step that rounds, so their RMS error is taken to be at least half an ulp.
        """
        if not steps.is_float(self.dtype):
            return self._largest
        rms = self.rms(count)
        if rounded:
            dtype = self.dtype if self.dtype.itemsize < 8 else torch.float64
            # A GPU may flush subnormal numbers to zero, except in float16.
            flushed = 0.0 if dtype == torch.float16 else torch.finfo(dtype).tiny / RMS_MULTIPLE
            rms = rms.maximum(ulp(self._wide, dtype).mul_(0.5).clamp_(min=flushed))
        if not math.isfinite(rms.sum()):
            rms = rms.where(rms.isfinite(), self._largest)
        return rms.mul_(RMS_MULTIPLE).maximum(self._largest * 1.25)

    @functools.cached_property
    def _bias_indices(self) -> torch.Tensor:
        """Return the flat indices at which bias is tested, all multiples of `bias_stride`."""
        return bias_sample(self.exact, self.dtype)

    def bias_limit(self) -> float:
        """Return the mean error in ulps above which a result is biased, or inf if not tested."""
        if not (self._bias_samples and len(self._bias_indices)):
            return math.inf
        exact = self.exact.take(self._bias_indices)
        shadows = torch.stack(self._bias_samples)[:, self._bias_indices // bias_stride(self.exact)]
        biases = signed_errors(shadows, exact, self.dtype).mean(-1)
        rms = math.sqrt(biases.square().mean())
        return max(MIN_BIAS_LIMIT, RMS_MULTIPLE * rms)

"""Single steps of aten whose usual formula has several roundings, which may cancel or add up."""

from collections.abc import Sequence
from typing import Any

import torch

from .noise import finite
from .trace import Step


def spread_of(step: Step, args: Sequence[Any], result: torch.Tensor, dtype: torch.dtype) -> Any:
    """When `dtype` does the arithmetic. None for a step that is as good as one rounding."""
    info = torch.finfo(dtype)
    if step.name in ("linspace", "arange", "range"):  # a start, and a multiple of the step
        return finite(result).abs().max() * info.eps / 2
    if step.name == "logspace":  # a power of those
        return finite(result * finite(result.abs().log()).abs().max()).abs() * info.eps / 2
    if "_polynomial_" not in step.name and step.name not in ("igamma", "igammac"):
        return None
    a, b = (torch.as_tensor(x, dtype=torch.float64, device=result.device) for x in args[:2])
    if "igamma" in step.name:  # exp(a log x - x - lgamma a) times a series, or 1 less that
        exponent = finite(a * b.log()).abs() + finite(b).abs() + finite(a.lgamma()).abs()
        return finite(result * exponent + result.clamp(max=1e-2) * 1e2) * info.eps / 2
    # A recurrence: each degree rounds terms that are made of the two polynomials before it.
    earlier = (step.op.overloadpacket(a, b - back).abs() for back in (1, 2))
    size = result.abs() + next(earlier) * (1 + a.abs()) + next(earlier)
    degree = finite(b).abs() + 1
    overflows = ~(size * degree < info.max) & a.isfinite() & b.isfinite()
    return finite(size * degree * info.eps / 2).masked_fill(overflows, torch.inf)

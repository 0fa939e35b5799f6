"""The exact distributions of aten's common random ops.

Each draw is mapped through its own cumulative distribution function (CDF). Where the CDF jumps, as
at each value of a discrete distribution, a random point of that step is taken. Correct draws then
are independent and uniform, even if each element has its own parameters or depends on the elements
before it.

Each function that returns `_CdfSteps` takes a distribution's parameters and then the op's results.
A `Complaint` is a fault as three texts: its kind, what happened, and what was expected.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ...judging.oracles.bound import ulp
from ...judging.oracles.draws import (
    FULL_BITS,
    RESOLUTION,
    Draws,
    KnownDistribution,
    judge_precision,
)
from ...judging.oracles.exponential import ExponentialDistribution
from ...judging.oracles.randomness import Complaint
from ...model.faults import Kind
from . import schemas

_MAX_DEVIATIONS = 9.0  # a normal draw further than this from the mean is impossible
# If no value is likelier than this, equal draws are so rare that many of them show a bug.
_FINE_STEP = 2 * 2.0**-FULL_BITS
_KNOWN = re.compile("uniform|rand|normal|exponential|bernoulli|(native_)?dropout|multinomial")


class _CdfSteps(NamedTuple):
    """The step of the CDF at each draw."""

    below: torch.Tensor  # the probability of a smaller draw
    at_most: torch.Tensor  # the probability of a draw that is no larger
    tolerance: float = RESOLUTION  # how far rounding may move a cumulative probability
    impossible: Complaint | None = None  # a draw that no correct sampler gives


class _MappedToUniform(KnownDistribution):
    """The distribution whose CDF is `steps(*parameters, *results)`."""

    def __init__(self, steps: Callable[..., _CdfSteps], *parameters: Any) -> None:
        self._steps = functools.partial(steps, *parameters)
        # The seed is one that no sampler is given, or these numbers would depend on its draws.
        self._generator = torch.Generator().manual_seed(0x5EED_CDF0)

    def sample(self, results: Mapping[str, Any]) -> Draws:
        """Return a call's results as values that are uniform on [0, 1] if the op is correct."""
        steps = self._steps(*(x.detach().cpu() for x in results.values()))
        values, heights = steps.below.reshape(-1), (steps.at_most - steps.below).reshape(-1)
        # This is -log2 of the chance that another call gives the same results.
        total_bits = -float((heights + steps.tolerance).clamp(max=1).log2().sum())
        if (heights < _FINE_STEP).all():
            return Draws(values, FULL_BITS, total_bits, steps.tolerance, steps.impossible)
        # With coarse steps, equal draws prove nothing. Passing 0 as `Draws.bits` says so.
        fractions = torch.rand(len(values), dtype=torch.float64, generator=self._generator)
        return Draws(values + heights * fractions, 0, total_bits, steps.tolerance, steps.impossible)


def _float64(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64)


def _complaint(
    wrong: torch.Tensor, x: torch.Tensor, expected: str, kind: str = Kind.DISTRIBUTION
) -> Complaint | None:
    """Describe the first element of `x` that is `wrong`, if any is."""
    if not wrong.any():
        return None
    return kind, f"{x[wrong][0].item():.6g} ({int(wrong.sum())} of {wrong.numel()} draws)", expected


def _continuous(
    cdf: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, impossible: Complaint | None
) -> _CdfSteps:
    """Return the steps that rounding to the dtype of `x` makes in a continuous CDF.

    If the steps are fine, it is also a fault that float64 draws all fit in float32.
    """
    # A float64 gets a whole ulp to each side. Adding half an ulp would change nothing, and the CDF
    # of a constant (`std=0`) would then show no step.
    half_step = ulp(x.double(), x.dtype).clamp(min=1e-290) / (1 if x.dtype == torch.float64 else 2)
    below, at_most = cdf(x.double() - half_step), cdf(x.double() + half_step)
    highest = float((at_most - below).nan_to_num().max()) if x.numel() else 0
    if highest < _FINE_STEP:
        impossible = impossible or judge_precision(x.reshape(-1))
    # A half-precision sampler may start from a uniform of its own precision, and may truncate.
    tolerance = 2 * highest + max(RESOLUTION, torch.finfo(x.dtype).eps)
    return _CdfSteps(below, at_most, tolerance, impossible)


def _uniform(low: float, high: float, x: torch.Tensor) -> _CdfSteps:
    """Return the CDF steps of draws `x` that should be uniform on [low, high)."""
    start, end = _float64([low, high]).to(x.dtype)
    inside = (x >= start) & ((x < end) | (x == start))
    impossible = _complaint(~inside, x, f"draws in [{low:g}, {high:g})")
    return _continuous(lambda v: ((v - low) / max(high - low, 1e-300)).clamp(0, 1), x, impossible)


def _normal(mean: Any, std: Any, x: torch.Tensor) -> _CdfSteps:
    """Return the CDF steps of draws `x` that should be normal."""
    mean, std = _float64(mean), _float64(std).clamp(min=1e-300)
    inside = (x.double() - mean).abs() <= _MAX_DEVIATIONS * std + ulp(x.double(), x.dtype)
    impossible = _complaint(~inside, x, f"draws within {_MAX_DEVIATIONS:g} standard deviations")
    return _continuous(lambda v: torch.special.ndtr((v - mean) / std), x, impossible)


def _bernoulli(p: Any, x: torch.Tensor) -> _CdfSteps:
    """Return the CDF steps of draws `x` that should be 1 with probability `p`, and else 0."""
    p = _float64(p)
    below, at_most = torch.where(x == 1, 1 - p, 0.0), torch.where(x == 1, 1.0, 1 - p)
    tolerance = max(RESOLUTION, torch.finfo(x.dtype).eps if x.is_floating_point() else 0)
    wrong = ((x != 0) & (x != 1)) | (below == at_most)
    return _CdfSteps(below, at_most, tolerance, _complaint(wrong, x, "0 or 1, as p allows"))


def _dropout(
    x: torch.Tensor, p: float, y: torch.Tensor, mask: torch.Tensor | None = None
) -> _CdfSteps:
    """Return dropout's kept mask as Bernoulli CDF steps, and a complaint if a value is wrong.

    `x` is the input and `y` is the result. `mask` is the second result of `native_dropout`. Without
    it, an element counts as kept if it is not 0 in `y`.
    """
    kept = y != 0 if mask is None else mask.bool()
    scaled = x.double() * kept / (1 - p)
    wrong = ~((y.double() - scaled).abs() <= 3 * ulp(scaled, y.dtype))
    expected = f"the input times {1 / (1 - p):.6g} where it is kept, and else 0"
    below, at_most, tolerance, _ = _bernoulli(1 - p, kept)
    if mask is None:  # where the input is 0, the result does not show what was drawn
        below, at_most = below.masked_fill(x == 0, 0.0), at_most.masked_fill(x == 0, 1.0)
    tolerance = max(tolerance, torch.finfo(y.dtype).eps)
    return _CdfSteps(below, at_most, tolerance, _complaint(wrong, y, expected, Kind.WRONG_VALUE))


def _integers(low: int, high: int, result: torch.Tensor) -> _CdfSteps:
    """Return the CDF steps of draws that should be uniform integers in [low, high)."""
    x, count = result.double(), high - low
    valid = (x >= low) & (x < high) & (x == x.round())
    impossible = _complaint(~valid, x, f"integers in [{low}, {high})")
    return _CdfSteps((x - low) / count, (x - low + 1) / count, impossible=impossible)


def _permutation(result: torch.Tensor) -> _CdfSteps:
    """Return the steps for `randperm`, from each element's rank among those before it.

    In a random permutation, those ranks are uniform and independent.
    """
    x = result.double()
    indices, ordered = torch.arange(len(x), dtype=torch.float64), x.sort().values
    impossible = _complaint(ordered != indices, ordered, "each of 0 to n - 1 once")
    ranks = torch.zeros_like(x)
    # As in a merge sort, each element of a right half counts the smaller ones in the left half.
    for width in (2**level for level in range(max(len(x) - 1, 0).bit_length())):
        halves = torch.cat([x, x.new_full((-len(x) % (2 * width),), math.inf)]).view(-1, 2, width)
        left, right = halves[:, 0].sort().values.contiguous(), halves[:, 1].contiguous()
        smaller = torch.searchsorted(left, right)
        ranks += torch.stack([torch.zeros_like(smaller), smaller], 1).view(-1)[: len(x)]
    return _CdfSteps(ranks / (indices + 1), (ranks + 1) / (indices + 1), impossible=impossible)


def _multinomial(weights: torch.Tensor, replacement: bool, result: torch.Tensor) -> _CdfSteps:
    """Return the CDF's step at each pick. Without replacement, earlier picks have a weight of 0.

    Alternate picks order the categories by weight and not by index, which reveals a bias towards
    unlikely categories.
    """
    # This is how far rounding in a correct sampler may move a probability.
    tolerance = max(RESOLUTION, 4 * torch.finfo(weights.dtype).eps)
    result, weights = torch.atleast_2d(result, weights.double().clone())
    picks = result.clamp(0, weights.shape[1] - 1)
    order = weights.argsort(dim=1, stable=True)
    ranks = order.argsort(dim=1)
    steps_by_pick = []
    for pick in [picks] if replacement else picks.split(1, 1):
        fractions = weights / weights.sum(1, keepdim=True)
        by_weight = fractions.gather(1, order).cumsum(1).gather(1, ranks.gather(1, pick))
        steps_by_pick.append(
            torch.stack([fractions.gather(1, pick), fractions.cumsum(1).gather(1, pick), by_weight])
        )
        weights.scatter_(1, pick, 0.0)
    probability, by_index, by_weight = torch.cat(steps_by_pick, 2)
    at_most = by_weight.where(torch.arange(picks.numel()).view(picks.shape) % 2 == 1, by_index)
    wrong = (picks != result) | ~(probability > 0)
    impossible = _complaint(wrong, result, "a category that has weight left")
    return _CdfSteps(at_most - probability, at_most, tolerance, impossible)


def has_known_distribution(base_name: str) -> bool:
    """Return whether `distribution_of` usually knows the ops that have this base name."""
    return bool(_KNOWN.match(base_name))


def distribution_of(name: str, arguments: Mapping[str, Any]) -> KnownDistribution | None:
    """Return the distribution of the overload `name` on these arguments, or None if unknown."""
    base_name = schemas.base_name(name).removesuffix("_like").removesuffix("_functional")
    get = arguments.get
    if base_name == "exponential":
        return ExponentialDistribution(float(get("lambd", 1.0)))
    if base_name in ("uniform", "rand"):
        return _MappedToUniform(_uniform, get("from", 0.0), get("to", 1.0))
    if base_name in ("normal", "randn"):
        return _MappedToUniform(_normal, get("mean", 0.0), get("std", 1.0))
    if base_name == "bernoulli":
        in_place = schemas.is_in_place(schemas.overload(name))
        return _MappedToUniform(_bernoulli, get("p", 0.5 if in_place else get("self")))
    if (
        base_name in ("dropout", "native_dropout")
        and get("train") is not False
        and 0 < arguments["p"] < 1
    ):
        return _MappedToUniform(_dropout, get("input", get("self")), arguments["p"])
    if base_name == "randint" and type(arguments["high"]) is int:
        return _MappedToUniform(_integers, get("low", 0), arguments["high"])
    if base_name == "multinomial":
        return _MappedToUniform(_multinomial, arguments["self"], get("replacement", False))
    return _MappedToUniform(_permutation) if base_name == "randperm" else None

"""The laws of aten's common random ops."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...judging.oracles.bound import ulp
from ...judging.oracles.draws import RESOLUTION, Complaint
from ...judging.oracles.laws import Chances, Law
from ...model.faults import Kind
from . import schemas

_DEVIATIONS = 9.0


def _wide(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64)


def _stray(
    wrong: torch.Tensor, x: torch.Tensor, expected: str, kind: str = Kind.DISTRIBUTION
) -> Complaint | None:
    if not wrong.any():
        return None
    return kind, f"{x[wrong][0].item():.6g} ({int(wrong.sum())} of {wrong.numel()} draws)", expected


def _continuous(
    cdf: Callable[[torch.Tensor], torch.Tensor],
    possible: Callable[[torch.Tensor], torch.Tensor],
    expected: str,
    results: list[torch.Tensor],
) -> Chances:
    """A half-precision sampler may start from a uniform of its own precision, and truncate."""
    x = results[0]
    half_step = ulp(x.double(), x.dtype) / 2
    below, at_most = cdf(x.double() - half_step), cdf(x.double() + half_step)
    slack = 2 * float((at_most - below).nan_to_num().max()) if x.numel() else 0
    slack += max(RESOLUTION, torch.finfo(x.dtype).eps)
    return Chances(below, at_most, slack, _stray(~possible(x), x, expected))


def _uniform(low: float, high: float) -> Law:
    def cdf(x: torch.Tensor) -> torch.Tensor:
        return ((x - low) / max(high - low, 1e-300)).clamp(0, 1)

    def possible(x: torch.Tensor) -> torch.Tensor:
        ends = _wide([low, high]).to(x.dtype)
        return (x >= ends[0]) & ((x < ends[1]) | (x == ends[0]))

    return functools.partial(_continuous, cdf, possible, f"draws in [{low:g}, {high:g})")


def _normal(mean: Any, std: Any) -> Law:
    mean, std = _wide(mean), _wide(std).clamp(min=1e-300)

    def possible(x: torch.Tensor) -> torch.Tensor:
        return (x.double() - mean).abs() <= _DEVIATIONS * std + ulp(x.double(), x.dtype)

    expected = f"draws within {_DEVIATIONS:g} deviations"
    return functools.partial(
        _continuous, lambda x: torch.special.ndtr((x - mean) / std), possible, expected
    )


def _exponential(rate: float) -> Law:
    def possible(x: torch.Tensor) -> torch.Tensor:
        return x.isfinite() & (x >= 0)

    return functools.partial(
        _continuous, lambda x: -(-rate * x.clamp(min=0)).expm1(), possible, "positive draws"
    )


def _bernoulli(p: Any, results: list[torch.Tensor]) -> Chances:
    x, p = results[0], _wide(p)
    below, at_most = torch.where(x == 1, 1 - p, 0.0), torch.where(x == 1, 1.0, 1 - p)
    slack = torch.finfo(x.dtype).eps if x.is_floating_point() else 0
    wrong = ((x != 0) & (x != 1)) | (below == at_most)
    return Chances(below, at_most, max(slack, RESOLUTION), _stray(wrong, x, "0 or 1, as p allows"))


def _dropout(x: torch.Tensor, p: float, results: list[torch.Tensor]) -> Chances:
    y, told = results[0], len(results) > 1 or x != 0
    kept = results[1].bool() if len(results) > 1 else y != 0
    right = x.double() * kept / (1 - p)
    wrong = ~((y.double() - right).abs() <= 3 * ulp(right, y.dtype))
    below, at_most, slack, _ = _bernoulli(1 - p, [kept])
    stray = _stray(
        wrong,
        y,
        f"the input times {1 / (1 - p):.6g} where it is kept, and else 0",
        Kind.WRONG_VALUE,
    )
    return Chances(
        below * told,
        at_most.where(torch.as_tensor(told), 1.0),
        max(slack, torch.finfo(y.dtype).eps),
        stray,
    )


def _integers(low: int, high: int, results: list[torch.Tensor]) -> Chances:
    x, count = results[0].double(), high - low
    stray = _stray(~((x >= low) & (x < high) & (x == x.round())), x, f"integers in [{low}, {high})")
    return Chances((x - low) / count, (x - low + 1) / count, impossible=stray)


def _permutation(results: list[torch.Tensor]) -> Chances:
    """Each element's rank among those before it is uniform, and independent of the others'."""
    x = results[0].double()
    places = torch.arange(len(x), dtype=torch.float64)
    stray = _stray(x.sort().values != places, x.sort().values, "each of 0 to n - 1 once")
    ranks = torch.zeros_like(x)
    for width in (2**level for level in range(max(len(x) - 1, 0).bit_length())):
        pairs = torch.cat([x, x.new_full((-len(x) % (2 * width),), math.inf)]).view(-1, 2, width)
        smaller = torch.searchsorted(
            pairs[:, 0].sort().values.contiguous(), pairs[:, 1].contiguous()
        )
        ranks += torch.stack([torch.zeros_like(smaller), smaller], 1).view(-1)[: len(x)]
    return Chances(ranks / (places + 1), (ranks + 1) / (places + 1), impossible=stray)


def _multinomial(weights: torch.Tensor, replacement: bool, results: list[torch.Tensor]) -> Chances:
    """Without replacement, each draw follows what the earlier ones have left.

    By turns the categories are in their own order and in that of their weights, in which a leaning
    to the light ones shows.
    """
    slack = max(RESOLUTION, 4 * torch.finfo(weights.dtype).eps)
    picks, weights = torch.atleast_2d(results[0], weights.double().clone())
    outside, picks = (picks < 0) | (picks >= weights.shape[1]), picks.clamp(0, weights.shape[1] - 1)
    below, lighter, chance = [], [], []
    order = weights.argsort(dim=1, stable=True)
    ranks = order.argsort(dim=1)
    for turn in [picks] if replacement else picks.split(1, 1):
        shares = weights / weights.sum(1, keepdim=True)
        chance.append(shares.gather(1, turn))
        below.append(shares.cumsum(1).gather(1, turn) - chance[-1])
        by_weight = shares.gather(1, order).cumsum(1)
        lighter.append(by_weight.gather(1, ranks.gather(1, turn)) - chance[-1])
        weights.scatter_(1, turn, 0.0)
    odd = torch.arange(picks.numel()).view(picks.shape) % 2 == 1
    low, own = torch.cat(lighter, 1).where(odd, torch.cat(below, 1)), torch.cat(chance, 1)
    stray = _stray(
        outside | ~(own > 0), torch.atleast_2d(results[0]), "a category that has weight left"
    )
    return Chances(low, low + own, slack, stray)


def has_law(stem: str) -> bool:
    return bool(
        re.match("uniform|rand|normal|exponential|bernoulli|(native_)?dropout|multinomial", stem)
    )


def law_of(name: str, named: Mapping[str, Any]) -> Law | None:
    """None for an op that is judged against draws of its reference."""
    stem, get = schemas.stem(name).removesuffix("_like").removesuffix("_functional"), named.get
    if stem in ("uniform", "rand"):
        return _uniform(get("from", 0.0), get("to", 1.0))
    if stem in ("normal", "randn"):
        return _normal(get("mean", 0.0), get("std", 1.0))
    if stem == "exponential":
        return _exponential(get("lambd", 1.0))
    if stem == "bernoulli":
        return functools.partial(
            _bernoulli,
            get("p", 0.5 if schemas.changes_first(schemas.overload(name)) else get("self")),
        )
    if stem in ("dropout", "native_dropout") and get("train") is not False and 0 < named["p"] < 1:
        return functools.partial(_dropout, get("input", get("self")), named["p"])
    if stem == "randint" and type(named["high"]) is int:
        return functools.partial(_integers, get("low", 0), named["high"])
    if stem == "multinomial":
        return functools.partial(_multinomial, named["self"], get("replacement", False))
    return _permutation if stem == "randperm" else None

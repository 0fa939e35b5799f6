"""The oracle of a sampler that fills its argument with exponential draws."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...inputs.bits import holds
from ...model.case import EXTREMES, HUGE, Case
from ...model.faults import Fault, Kind
from . import draws
from .bound import RESULT
from .oracle import Distribution, Results, Sampler, Tally

_PART = 2**28


class ExponentialDraws(Distribution):
    def __init__(self, rate: float, case: Case) -> None:
        self._rate, self._case, self._seed = rate, case, case.seed + 1234

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        """With `poison`, the calls are those of `examine`, which judges their values itself."""
        tallies = []
        for x in (results[RESULT] for results in calls):
            complaints = () if poison else draws.judge_draws(x, self._rate)
            faults = [*_unwritten(x, poison), *(Fault(*complaint) for complaint in complaints)]
            tallies.append(Tally(compared=x.numel(), faults={f.kind: f for f in faults[::-1]}))
        return tallies

    def examine(self, sampler: Sampler) -> Iterator[Fault]:
        def draw() -> torch.Tensor:
            return sampler.draw()[RESULT]

        if self._case.scenario == EXTREMES:
            complaints = list(draws.judge_range(draw(), self._rate))
        else:
            generators, replays = (sampler.default, sampler.own), self._case.numel < HUGE
            complaints = draws.judge_sampler(draw, self._rate, *generators, self._seed, replays)
        return (Fault(*complaint) for complaint in complaints)

    def script(self) -> tuple[Any, str]:
        return draws, f'judge_sampler(draw, float("{self._rate}"), default, own, {self._seed})'


def _unwritten(x: torch.Tensor, poison: Sequence[int]) -> Iterator[Fault]:
    if (missed := holds(x, *poison).reshape(-1)).any():
        parts = missed.split(_PART)
        count = sum(int(part.sum()) for part in parts)
        first = next(i * _PART + int(p.byte().argmax()) for i, p in enumerate(parts) if p.any())
        said = f"{count} of {x.numel()} elements were never written"
        yield Fault(Kind.UNWRITTEN, said, "a draw in each", f"from element {first} on")

"""Draws against their exact law, whatever it is.

Each draw is mapped through its own distribution function, with a random share of any step there.
Right draws then are independent and uniform, and one set of tests serves every sampler. As in
`draws`, each test errs with a chance below ALPHA.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...inputs.bits import holds, same_bits
from ...model.faults import Fault, Kind
from .draws import ALPHA, RESOLUTION, Complaint, judge_independence, unlikely
from .oracle import Distribution, Results, Sampler, Tally

_WANTED, _MOST_CALLS, _CORRELATED = 2**16, 12, 2**18
_TAILS = [2.0**-k for k in range(5, 21)]
_SHARES = sorted([*_TAILS, *(k / 16 for k in range(1, 16)), *(1 - tail for tail in _TAILS)])


class Chances(NamedTuple):
    """Of a draw below each one that came, and of one not above it."""

    below: torch.Tensor
    at_most: torch.Tensor
    slack: float = RESOLUTION  # by which rounding may move any chance
    impossible: Complaint | None = None


Law = Callable[[list[torch.Tensor]], Chances]


class LawOracle(Distribution):
    def __init__(self, law: Law, seed: int) -> None:
        self._law, self._seed = law, seed + 1234

    def _chances(self, results: Results) -> Chances:
        return self._law([x.detach().cpu() for x in results.values()])

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        tallies = []
        for results in calls:
            first, chances = next(iter(results.values())), self._chances(results)
            complaints = [chances.impossible] if chances.impossible else _uniformity([chances])
            faults = [Fault(*complaint) for complaint in complaints]
            if faults and first.itemsize > 1 and (missed := int(holds(first, *poison).sum())):
                faults = [
                    Fault(
                        Kind.UNWRITTEN, f"{missed} of {first.numel()} elements were never written"
                    )
                ]
            tallies.append(Tally(compared=first.numel(), faults={f.kind: f for f in faults}))
        return tallies

    def examine(self, sampler: Sampler) -> Iterator[Fault]:
        def seeded(seed: int, default_seed: int) -> Results:
            sampler.default.manual_seed(default_seed)
            (sampler.own or sampler.default).manual_seed(seed)
            return sampler.draw()

        def same(a: Results, b: Results) -> bool:
            return all(map(same_bits, a.values(), b.values()))

        first = seeded(self._seed, 1)
        size = (chances := self._chances(first)).below.numel()
        if not size:
            return
        calls = [
            first,
            *(sampler.draw() for _ in range(max(1, min(_WANTED // size, _MOST_CALLS) - 1))),
        ]
        surprise = -(chances.at_most - chances.below + chances.slack).clamp(max=1).log().sum()
        varies = surprise > -math.log(ALPHA)
        if varies and same(*calls[:2]):
            yield Fault(Kind.REPEATS, "two calls give the same draws", "new draws")
        elif not same(seeded(self._seed, 2), first):
            yield Fault(
                Kind.SEEDING, "one seed gives other draws the second time", "the same draws"
            )
        elif varies and same(seeded(self._seed + 1, 1), first):
            yield Fault(Kind.SEEDING, "two seeds give the same draws", "other draws")
        else:
            every = list(map(self._chances, calls))
            complaints = (
                [c.impossible for c in every if c.impossible]
                or _uniformity(every)
                or _independence(every)
            )
            yield from (Fault(*complaint) for complaint in complaints[:1])


def _uniforms(calls: Sequence[Chances]) -> torch.Tensor:
    """A row for each call."""
    below = torch.stack([call.below.reshape(-1) for call in calls])
    at_most = torch.stack([call.at_most.reshape(-1) for call in calls])
    shares = torch.rand(
        below.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    return below + (at_most - below) * shares


def _uniformity(calls: Sequence[Chances]) -> list[Complaint]:
    """In all, in each lane of a counter-based generator, and along the tensor."""
    draws, slack = _uniforms(calls), max(call.slack for call in calls)
    parts = {"": draws, **{f" in lane {lane} of 4": draws[:, lane::4] for lane in range(4)}}
    parts |= {f" in part {at + 1} of 8": part for at, part in enumerate(draws.tensor_split(8, 1))}
    parts[" at the end"] = draws[:, -16:]
    for where, part in ((where, part) for where, part in parts.items() if part.numel()):
        counts = torch.bucketize(
            part.reshape(-1).contiguous(), torch.tensor(_SHARES, dtype=torch.float64)
        ).bincount(minlength=len(_SHARES))
        for share, count in zip(_SHARES, counts.cumsum(0).tolist(), strict=False):
            if unlikely(count, part.numel(), share - slack, share + slack):
                said = f"{count / part.numel():.3%} of {part.numel():,} draws{where}"
                return [
                    (
                        Kind.DISTRIBUTION,
                        f"{said} lie below the {share:.3%} quantile",
                        f"{share:.3%}",
                    )
                ]
    return []


def _independence(calls: Sequence[Chances]) -> list[Complaint]:
    """At every distance, within a call and between calls, by Bernstein's bound."""
    draws, slack = _uniforms(calls), max(call.slack for call in calls)
    if max(float((call.at_most - call.below).max()) for call in calls) < RESOLUTION:
        exponentials = [-(-call.below.reshape(-1)).log1p().float() for call in calls]
        if complaints := list(judge_independence(exponentials, 1.0)):
            return complaints
    centred = (draws := draws[:, : _CORRELATED // len(draws)]).reshape(-1) - 0.5
    size, tail = len(centred), math.log(4 * len(centred) / ALPHA)
    sums = torch.fft.irfft(torch.fft.rfft(centred, 2 * size).abs().square())[1:size]
    pairs = torch.arange(size - 1, 0, -1)
    excess = sums.abs() / ((4 * tail * pairs).sqrt() / 12 + tail / 4 + pairs * slack**2)
    if size < 2 or excess.max() <= 1:
        return []
    lag = int(excess.argmax()) + 1
    said = f"in calls of {draws.shape[1]:,} laid end to end, draws {lag:,} apart are correlated"
    return [(Kind.REPEATS, said, "independent draws")]

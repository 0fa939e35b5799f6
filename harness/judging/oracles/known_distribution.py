"""The oracle of a random op whose exact distribution is known.

`check` gives a `Tally` of the errors in each call. Its `poison` lists the bytes that filled the
result's memory before the call, by which unwritten elements show.
"""

from collections.abc import Iterator, Sequence
from types import ModuleType

import torch

from ...inputs.bits import holds
from ...model.case import EXTREMES, Case
from ...model.faults import Fault, Kind
from . import draws, exponential, randomness
from .bound import RESULT
from .fault_messages import result_fault
from .oracle import RandomOracle, Results, Tally


class KnownDistributionOracle(RandomOracle):
    """Judges a sampler by the tests in `draws`.

    Args:
        distribution: The distribution that the results must follow.
        case: Gives the seed, and says whether the random bits are forced to their extremes.
        max_calls: The most calls whose draws are pooled, when a call has few of them.

    Example:
        KnownDistributionOracle(ExponentialDistribution(rate=2.0), case, max_calls=2)
    """

    def __init__(self, distribution: draws.KnownDistribution, case: Case, max_calls: int) -> None:
        self._distribution, self._max_calls = distribution, max_calls
        self._seed, self._forced_extremes = case.seed + 1234, case.scenario == EXTREMES

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        return [self._check(results, poison) for results in calls]

    def _check(self, results: Results, poison: Sequence[int]) -> Tally:
        """Return the tally of one call's draws, tested for distribution and unwritten memory."""
        first = next(iter(results.values()))
        unwritten = _unwritten_fault(first, poison)
        faults = []
        # A call that comes with poison was made by `examine`, which tests its draws itself. They
        # are tested here too if they seem unwritten, since the poison may be a valid draw (-1 may
        # be, among integers). The elements count as unwritten only if that test fails.
        if unwritten or not poison:
            sample = self._distribution.sample(results)
            faults = [
                result_fault(RESULT, *x) for x in draws.judge_samples([sample], self._distribution)
            ]
        if unwritten and faults:
            faults = [unwritten]
        return Tally(compared=first.numel(), faults={f.kind: f for f in reversed(faults)})

    def examine(self, sampler: randomness.Sampler) -> Iterator[Fault]:
        """Yield the faults in the sampler's draws and seeding.

        If the random bits are forced to their extremes, only an impossible value is a fault.
        """
        if not self._forced_extremes:
            arguments = (self._distribution, self._seed, self._max_calls)
            # Each `x` is a complaint: the kind of fault, what happened, and what was expected.
            yield from (result_fault(RESULT, *x) for x in draws.judge_sampler(sampler, *arguments))
        elif impossible := self._distribution.sample(sampler.draw()).impossible:
            yield result_fault(RESULT, *impossible)

    def script(self) -> tuple[list[ModuleType], str] | None:
        """Return the modules and the expression with which a repro script tests the draws.

        Return None for any distribution but the exponential.
        """
        if not isinstance(self._distribution, exponential.ExponentialDistribution):
            return None
        call = f"judge_sampler(sampler, {self._distribution}, {self._seed}, {self._max_calls})"
        return [randomness, draws, exponential], call


def _unwritten_fault(result: torch.Tensor, poison: Sequence[int]) -> Fault | None:
    """Return a fault if elements of `result` still hold the poison, and else None.

    One-byte dtypes are not tested, since a valid element may equal the poison by chance.
    """
    if result.itemsize == 1 or not poison or not (missed := holds(result, *poison)).any():
        return None
    pieces = missed.reshape(-1).split(draws.PIECE)
    counts = [int(piece.sum()) for piece in pieces]
    index = next(i for i, count in enumerate(counts) if count)
    first = index * draws.PIECE + int(pieces[index].byte().argmax())
    actual = f"{sum(counts)} of {result.numel()} elements were never written"
    return Fault(Kind.UNWRITTEN, actual, "a draw in each", f"from element {first} on")

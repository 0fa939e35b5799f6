"""The checks of seeding and independence that all tests of random ops share.

A statistical test here raises a false alarm with a probability under ALPHA, so that a correct
sampler passes every one of many runs. Repro scripts carry a copy of this module, so it needs
only torch.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

ALPHA = 1e-13

Complaint = tuple[str, str, str]  # the kind of fault, what happened, and what was expected


class Sampler(Protocol):
    """A random implementation that an oracle may call as often as it likes."""

    default_generator: torch.Generator
    generator: torch.Generator | None  # the call's `generator` argument, if it has one

    def draw(self, values: Sequence[torch.Tensor] | None = None) -> Mapping[str, Any]:
        """Call the implementation on the case's inputs or on `values`, and return its results."""


class SeededCalls:
    """Consecutive calls of a sampler from one seed. The constructor makes the first call."""

    def __init__(self, sampler: Sampler, seed: int) -> None:
        self._sampler, self._seed = sampler, seed
        self._generator = sampler.generator or sampler.default_generator
        sampler.default_generator.manual_seed(seed + 1)
        self._generator.manual_seed(seed)
        before = sampler.default_generator.get_state()
        self.results = [sampler.draw()]
        self._default_moved = not torch.equal(sampler.default_generator.get_state(), before)

    def extend_to(self, count: int) -> None:
        """Call the sampler until there are `count` results."""
        while len(self.results) < count:
            self._state_before_last = self._generator.get_state()
            self.results.append(self._sampler.draw())

    def redraw_first(self, values: Sequence[torch.Tensor] | None = None) -> Mapping[str, Any]:
        """Make a call from the first call's seed, on the case's inputs or on `values`."""
        self._generator.manual_seed(self._seed)
        return self._sampler.draw(values)

    def judge_seeding(self, replay: bool, must_vary: bool) -> Iterator[Complaint]:
        """Check that the generator's state, and nothing else, decides the draws.

        `replay` allows up to three more calls: from a restored state, from the first seed, and from
        another seed. `must_vary` says that two calls of a correct sampler give equal results with a
        probability under ALPHA.
        """
        if self._sampler.generator and self._default_moved:
            yield "seeding", "the default generator moved", "only the given one moves"
        if len(self.results) < 2:
            return
        if must_vary and same_results(*self.results[:2]):
            yield "repeats", "two calls give the same draws", "new draws"
        if not replay:
            return
        self._sampler.default_generator.manual_seed(self._seed + 2)
        self._generator.set_state(self._state_before_last)
        if not same_results(self._sampler.draw(), self.results[-1]):
            yield "seeding", "other draws from the same generator state", "the same"
        if not same_results(self.redraw_first(), self.results[0]):
            yield "seeding", "other draws from the same seed", "the same"
        self._generator.manual_seed(self._seed + 3)
        if must_vary and same_results(self._sampler.draw(), self.results[0]):
            yield "seeding", "the same draws from another seed", "other draws"


def same_results(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether `second` equals each result in `first`. NaN counts as equal to NaN."""
    pairs = ((torch.as_tensor(first[name]), torch.as_tensor(second[name])) for name in first)
    return all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)


def correlations(a: torch.Tensor, b: torch.Tensor, gaps: int) -> torch.Tensor:
    """Return, at [gap, lag], the sum of `a[call, i] * b[call + gap, i + lag]` over calls and i.

    `a` and `b` have a row of n draws for each call. The result has `gaps` rows of 2n lags, and a
    negative lag counts from the end of the row. Row 0 holds the correlations within a call.
    """
    length = 2 * a.shape[1]
    earlier = torch.fft.rfft(a, length)
    later = earlier if b is a else torch.fft.rfft(b, length)
    products = [(earlier[: len(a) - gap].conj() * later[gap:]).sum(0) for gap in range(gaps)]
    return torch.fft.irfft(torch.stack(products), length)


def worst_correlation(excess: torch.Tensor) -> tuple[int, int, str] | None:
    """Find the largest of the `correlations`, given each as a multiple of its limit.

    Return its gap, its lag and a description, or None if all are within their limits.
    """
    excess[0, 0] = 0  # each draw with itself
    if not excess.max() > 1:
        return None
    gap, lag = divmod(int(excess.argmax()), excess.shape[1])
    distance = min(lag, excess.shape[1] - lag)
    apart = f" {distance:,} apart" if distance else ""
    return gap, lag, f"draws{apart} {'in different calls' if gap else 'within a call'}"

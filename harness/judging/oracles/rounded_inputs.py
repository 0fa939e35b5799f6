"""Replays of a reference whose inputs are rounded once more, which give each result's leeway."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import torch

from ...model.faults import TF32
from .bound import bools_as_bytes
from .closeness import Leeway, rms_of, typical_size
from .error_statistics import ErrorStatistics
from .noise import Noise, finite
from .oracle import Tolerance
from .replay import Replayer
from .steps import TraceAnalysis

_REPLAYS = (6, 32)  # for the first and the final estimate of a leeway
_ROUNDING_RMS = 0.72  # half an ulp, in unit roundoffs and on average
_TF32_ROUNDOFF = 2.0**-10  # it truncates
_UNDERFLOW_ERROR = 2.0**-23  # float16's smallest step, for an operand that is scaled down first


def _roundoff(analysis: TraceAnalysis, tolerance: Tolerance) -> float:
    """Return the relative size of a rounding that another algorithm may add, or 0 if none may."""
    if tolerance.is_strict or tolerance.scale < 1:
        return 0.0
    if analysis.is_double:
        return torch.finfo(torch.float64).eps / 2
    roundoff = torch.finfo(analysis.half_dtype or torch.float32).eps / 2
    # torch multiplies float32 matrices in float32, so tf32 in their place must be declared.
    replaces_float32 = analysis.has_product and not analysis.half_dtype
    uses_tf32 = TF32 in tolerance.precision or (TF32 in tolerance.observed and not replaces_float32)
    return max(roundoff, _TF32_ROUNDOFF) if uses_tf32 else roundoff


class RoundedInputs:
    """Estimates the leeway of each result of one trace, when a result first needs it.

    Args:
        replayer: Replays the trace.
        exact: Its exact results.
        tolerance: What is known about the implementation.
        draws: Values for the trace's random step, which the replays take in turn.
        gradients: For each result that is a gradient, the index of its input.
    """

    def __init__(
        self,
        replayer: Replayer,
        exact: Mapping[str, torch.Tensor],
        tolerance: Tolerance,
        draws: Sequence[torch.Tensor | None],
        gradients: Mapping[str, int],
    ) -> None:
        self._replayer, self._exact = replayer, exact
        self._draws, self._gradients = draws, gradients
        self._roundoff = _roundoff(replayer.analysis, tolerance)
        self._statistics: dict[str, ErrorStatistics] = {}
        self._count = 0

    def leeways(self, name: str) -> Iterator[Leeway]:
        """Yield a first estimate of one result's leeway, and then a better one."""
        has_sums = self._replayer.analysis.has_sums
        for total in _REPLAYS if self._roundoff else ():
            while self._count < total:
                self._replay()
            spread = self._statistics[name].rms(self._count)
            yield Leeway(
                spread, self._roundoff, has_sums, self._other_gradients(name), self._underflow
            )

    @functools.cached_property
    def _inputs(self) -> dict[int, torch.Tensor]:
        """The finite values of each floating-point input, by its slot."""
        trace = self._replayer.trace
        inputs = {slot: trace.initial[slot] for slot in range(trace.input_count)}
        return {slot: finite(x.double()) for slot, x in inputs.items() if x.is_floating_point()}

    @property
    def _least_error(self) -> float:
        """The error of rounding an operand that is too small for float16's normal numbers."""
        analysis = self._replayer.analysis
        return (
            _UNDERFLOW_ERROR if analysis.half_dtype == torch.float16 and analysis.has_sums else 0.0
        )

    @functools.cached_property
    def _underflow(self) -> float:
        """That error as a share of the smallest input's RMS."""
        sizes = (rms_of(x) for x in self._inputs.values() if x.numel())
        return max((self._least_error / size for size in sizes if size), default=0.0)

    def _replay(self) -> None:
        self._count += 1
        draws = self._draws[self._count % len(self._draws)]
        # As in real rounding, x and -x get opposite errors, which therefore cancel in a long sum.
        errors = {
            slot: x.sign() * (x.abs() * _ROUNDING_RMS * self._roundoff).clamp(min=self._least_error)
            for slot, x in self._inputs.items()
        }
        replay = self._replayer.run(Noise(self._count), draws, errors)
        for name, exact in self._exact.items():
            if name not in self._statistics:
                self._statistics[name] = ErrorStatistics(exact, torch.float64)
            self._statistics[name].add(bools_as_bytes(replay.results[name]).double())

    def _other_gradients(self, name: str) -> float | None:
        """Return the size of the terms that a gradient may be a difference of.

        The gradient of a gate, for example, is a running sum of `q * dq - k * dk`. Gradients with
        fewer elements do not count, since they are sums of more terms, and larger for that reason.
        """
        if name not in self._gradients:
            return None
        sizes = [0.0]
        for other, index in self._gradients.items():
            gradient, x = self._exact[other], self._replayer.trace.initial[index]
            if other != name and gradient.numel() >= self._exact[name].numel():
                sizes += [typical_size(gradient), rms_of(finite(gradient * x.double()))]
        return max(sizes)

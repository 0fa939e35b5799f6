"""Replays of a traced reference whose inputs are rounded once more.

They give each result's `Leeway`, which is how far another correct algorithm may be from it. A unit
roundoff is half of a dtype's `eps`.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

import torch

from ...model.faults import TF32
from .bound import bools_as_bytes
from .closeness import Leeway, rms_of, typical_size
from .error_statistics import ErrorStatistics
from .noise import Noise, Rounding, finite
from .oracle import Tolerance
from .replay import Replayer
from .steps import StepKind, TraceAnalysis

_REPLAYS = (6, 32)  # for the first and the final estimate of a leeway
_ROUNDING_RMS = 0.72  # the average size of half an ulp relative to its value, in unit roundoffs
_TF32_ROUNDOFF = 2.0**-10  # a whole ulp, since tf32 truncates
_UNDERFLOW_ERROR = 2.0**-23  # float16's smallest step, for an operand that is scaled down first


def _least_roundoff(analysis: TraceAnalysis, tolerance: Tolerance) -> float:
    """Return the relative rounding that any value may get, whatever its own dtype.

    In `analysis`, `is_double` and `half_dtype` describe the narrowest floating-point input. In
    `tolerance`, `precision` is what the user has declared, and `observed` what kernels were seen to
    use.
    """
    if analysis.is_double:
        return _roundoff_of(torch.float64)
    # torch multiplies float32 matrices in float32, so tf32 in their place must be declared.
    replaces_float32 = analysis.has_product and not analysis.half_dtype
    uses_tf32 = TF32 in tolerance.precision or (TF32 in tolerance.observed and not replaces_float32)
    return _TF32_ROUNDOFF if uses_tf32 else _roundoff_of(torch.float32)


def _roundoff_of(dtype: torch.dtype) -> float:
    """Return a dtype's unit roundoff. A kernel widens float8 to half precision to compute."""
    return torch.finfo(torch.bfloat16 if dtype.itemsize == 1 else dtype).eps / 2


class RoundedInputs:
    """Estimates the leeway of each result of one trace, when a result first needs it.

    Args:
        replayer: Replays the trace.
        exact: Its exact results.
        tolerance: What is known about the implementation.
        draws: Values for the trace's random step, which the replays take in turn. If it has no such
            step, this holds only None.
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
        self._allows_leeway = not tolerance.is_strict and tolerance.scale >= 1
        self._least_roundoff = _least_roundoff(replayer.analysis, tolerance)
        self._statistics: dict[str, ErrorStatistics] = {}
        self._count = 0

    def leeways(self, name: str) -> Iterator[Leeway]:
        """Yield a first estimate of one result's leeway, and then a better one.

        Yield none if the user has asked for a strict or a tightened bound.
        """
        trace, analysis = self._replayer.trace, self._replayer.analysis
        roundoff = self._roundoff(analysis.half_dtype or torch.float64)
        for total in _REPLAYS if self._allows_leeway else ():
            while self._count < total:
                self._replay()
            yield Leeway(
                self._statistics[name].rms(self._count).clamp(min=self._absolute_underflow),
                roundoff,
                self._roundoff(trace.tensors[trace.results[name]].dtype),
                analysis.has_sums,
                self._other_gradients(name),
                self._relative_underflow(name),
            )

    def _roundoff(self, dtype: torch.dtype) -> float:
        return max(_roundoff_of(dtype), self._least_roundoff)

    @property
    def _operand_underflow(self) -> float:
        """The error of rounding an operand that is too small for float16's normal numbers."""
        analysis = self._replayer.analysis
        may_underflow = analysis.half_dtype == torch.float16 and analysis.has_sums
        return _UNDERFLOW_ERROR if may_underflow else 0.0

    @functools.cached_property
    def _inputs(self) -> dict[int, torch.Tensor]:
        """The floating-point inputs, by tensor id."""
        trace = self._replayer.trace
        inputs = {tensor_id: trace.initial[tensor_id] for tensor_id in range(trace.input_count)}
        return {
            tensor_id: x for tensor_id, x in inputs.items() if x.is_floating_point() and x.numel()
        }

    @functools.cached_property
    def _input_sizes(self) -> list[float]:
        """The RMS of each floating-point input."""
        return [rms_of(finite(x.double())) for x in self._inputs.values()]

    @property
    def _absolute_underflow(self) -> float:
        """The error of an operand that underflows, multiplied by the size of the largest input."""
        return self._operand_underflow * max([1.0, *self._input_sizes])

    def _relative_underflow(self, name: str) -> float:
        """Return the error from underflow as a share of the smallest input, or of the result."""
        result_size = rms_of(finite(self._exact[name].double()))
        of_inputs = (self._operand_underflow / size for size in self._input_sizes if size)
        return max([self._absolute_underflow / result_size if result_size else 0.0, *of_inputs])

    @functools.cached_property
    def _roundings(self) -> dict[int, Rounding]:
        """The rounding of each input to its own dtype, by tensor id.

        A backward pass may start from a forward result as it was returned. So the value that the
        reference casts to such a result is rounded too.
        """
        trace, kinds = self._replayer.trace, self._replayer.analysis.kinds
        roundings = {
            tensor_id: Rounding(_ROUNDING_RMS * self._roundoff(x.dtype), self._operand_underflow)
            for tensor_id, x in self._inputs.items()
        }
        forward = (
            tensor_id for name, tensor_id in trace.results.items() if name not in self._gradients
        )
        storages = {trace.tensors[tensor_id].storage for tensor_id in forward if self._gradients}
        for step in (step for step, kind in kinds.items() if kind is StepKind.CAST):
            result, source = trace.first_output(step), step.operands[-1]
            is_from_float = trace.tensors[source].dtype.is_floating_point
            if result.storage in storages and result.dtype.is_floating_point and is_from_float:
                roundings.setdefault(source, Rounding(_ROUNDING_RMS * self._roundoff(result.dtype)))
        return roundings

    def _replay(self) -> None:
        """Replay the trace once more with rounded inputs, and add its errors to the statistics."""
        self._count += 1
        draws = self._draws[self._count % len(self._draws)]
        replay = self._replayer.run(Noise(self._count), draws, self._roundings)
        for name, exact in self._exact.items():
            if name not in self._statistics:
                self._statistics[name] = ErrorStatistics(exact, torch.float64)
            self._statistics[name].add(bools_as_bytes(replay.results[name]).double())

    def _other_gradients(self, name: str) -> float | None:
        """Return the size of the terms that a gradient may be a difference of.

        Return None if the result `name` is not a gradient.

        The gradient of a gate, for example, is a running sum of `q * dq - k * dk`. Only gradients
        with the same rows count, since a weight's gradient sums over all rows and is far larger.
        """
        if name not in self._gradients:
            return None
        sizes, shape = [0.0], self._exact[name].shape
        for other, index in self._gradients.items():
            gradient, x = self._exact[other], self._replayer.trace.initial[index]
            if other != name and gradient.numel() and gradient.shape[:-1] in (shape, shape[:-1]):
                sizes += [typical_size(gradient), rms_of(finite(gradient * x.double()))]
        return max(sizes)

"""An error bound for any reference, estimated from noisy replays of it.

A shadow is a replay of the reference in float64 in which each step adds the rounding error that a
correct kernel may make there. An element may be off by six times the root mean square (RMS) of its
shadows' errors. The bound so follows the reference's own conditioning, and needs no tolerance from
the user.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...model.faults import GRADIENT_OF, Fault
from . import steps
from .bound import MIN_BIAS_SAMPLE, Expected, bias_sample, bools_as_bytes, signed_errors, ulp
from .noise import Noise, finite
from .oracle import HALF_ACCUMULATOR, TF32, Piece, Results, Tolerance
from .replay import Replayer
from .trace import Reference, Step, Trace, record
from .values import ValueOracle

_RMS_MULTIPLE = 6.0  # the bound, in RMS errors
# A few shadows may agree by chance, so more are run before an element is called wrong.
_INITIAL_SHADOWS = 4
_SHADOWS_BEFORE_FAULT = 32
_SHADOWS_IF_MARGINAL = 128
_MARGINAL_RATIO = 1.5  # an error ratio under this may still be cleared by more shadows
# More shadows of a reference with no branches do not move a bound this far, and those of a long
# Python loop take seconds each.
_HOPELESS_RATIO = 100
_LONG_TRACE = 500
_TYPICAL_RANGE = 16  # elements up to this many times the median count as typical
_MIN_BIAS_LIMIT = 0.25  # in ulps
_PRECISION_DESCRIPTIONS = {
    TF32: "tf32, in which `tl.dot` multiplies float32 by default",
    HALF_ACCUMULATOR: "a half-precision accumulator",
}


@dataclass(frozen=True)
class Part:
    """A part of a large call, such as a few batches, that the reference can compute on its own."""

    values: Sequence[torch.Tensor]  # the slices of the inputs
    slices: Mapping[str, tuple[slice, ...]]  # the slice of each result that they give


class _ErrorStatistics:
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
        tests_bias = is_half and exact.numel() >= MIN_BIAS_SAMPLE
        self._bias_indices = bias_sample(exact, dtype) if tests_bias else None
        self._biases: list[torch.Tensor] = []

    def add(self, shadow: torch.Tensor) -> None:
        """Count a shadow. Where it and the exact value differ in being finite, any value passes."""
        errors = (shadow - self._wide).abs_()
        if not errors.sum().isfinite():
            same = (shadow == self._wide) | (shadow.isnan() & self._wide.isnan())
            errors = errors.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0.0)
        torch.maximum(self._largest, errors, out=self._largest)
        self._squares.addcmul_(errors.div_(self._scale), errors)
        if self._bias_indices is not None and len(self._bias_indices):
            signed = signed_errors(shadow, self.exact, self.dtype, self._bias_indices)
            self._biases.append(signed.mean(1))

    def allowed(self, count: int, rounded: bool) -> torch.Tensor:
        """Return each element's bound after `count` shadows.

        If the values are `rounded`, their RMS error is taken to be at least half an ulp.
        """
        if not steps.is_float(self.dtype):
            return self._largest
        rms = (self._squares / count).sqrt_().mul_(self._scale)
        if rounded:
            dtype = self.dtype if self.dtype.itemsize < 8 else torch.float64
            # A GPU may flush subnormal numbers to zero, except in float16.
            flushed = 0.0 if dtype == torch.float16 else torch.finfo(dtype).tiny / _RMS_MULTIPLE
            rms = rms.maximum(ulp(self._wide, dtype).mul_(0.5).clamp_(min=flushed))
        rms = rms.where(rms.isfinite(), self._largest)
        return rms.mul_(_RMS_MULTIPLE).maximum(self._largest * 1.25)

    def bias_limit(self) -> float:
        """Return the mean error in ulps that the shadows' own biases cannot explain."""
        if not self._biases:
            return math.inf
        rms = float(torch.stack(self._biases).square().mean().sqrt())
        return max(_MIN_BIAS_LIMIT, _RMS_MULTIPLE * rms)


class ShadowPiece(Piece):
    """The expected values and bounds of one trace's results.

    Args:
        trace: The reference, recorded on the inputs of this piece.
        tolerance: What the user has declared about the implementation.
        slices: The slice of each whole result that the trace gives. By default it gives all.
        draws: Values for the trace's random step. The replays take them in turn, the exact first.
    """

    def __init__(
        self,
        trace: Trace,
        tolerance: Tolerance,
        slices: Mapping[str, tuple[slice, ...]] | None = None,
        draws: Sequence[torch.Tensor | None] = (None,),
    ) -> None:
        self._trace, self._slices, self._draws = trace, slices or {}, draws
        self._replayer, self._scale = Replayer(trace, tolerance.precision), tolerance.scale
        self.analysis = self._replayer.analysis
        exact = self._replayer.run(draws=draws[0])
        self._results = {
            name: _ErrorStatistics(values, trace.tensors[trace.results[name]].dtype)
            for name, values in exact.results.items()
        }
        self._candidates = {
            step: _ErrorStatistics(values.double(), torch.float64)
            for step, values in exact.candidates.items()
        }
        self._is_long_and_smooth = len(trace.steps) > _LONG_TRACE and not any(
            kind in (steps.StepKind.DISCRETE, steps.StepKind.JUMP) or step.name in steps.CLIPS
            for step, kind in self.analysis.kinds.items()
        )
        self._count = 0
        self._add_shadows(_INITIAL_SHADOWS)

    def refine(self, worst: float) -> bool:
        enough = _SHADOWS_IF_MARGINAL if worst < _MARGINAL_RATIO else _SHADOWS_BEFORE_FAULT
        if self._is_long_and_smooth and _HOPELESS_RATIO < worst < math.inf:
            enough = 2 * _INITIAL_SHADOWS
        if worst <= 1 or self._count >= enough:
            return False
        self._add_shadows(self._count)
        return True

    def _add_shadows(self, count: int) -> None:
        for seed in range(self._count + 1, self._count + count + 1):
            shadow = self._replayer.run(Noise(seed), self._draws[seed % len(self._draws)])
            for name, statistics in self._results.items():
                statistics.add(bools_as_bytes(shadow.results[name]).double())
            for step, statistics in self._candidates.items():
                statistics.add(shadow.candidates[step].double())
        self._count += count
        self.expected = {name: self._expected(name) for name in self._results}

    def _expected(self, name: str) -> Expected:
        slot, statistics, analysis = self._trace.results[name], self._results[name], self.analysis
        is_constant = slot in self._trace.initial and slot >= self._trace.input_count
        rounded = (is_constant or analysis.is_inexact(slot)) and not self._replayer.exact_integers
        fields: dict[str, Any] = {
            "piece": self._slices.get(name, ()),
            "columns": (statistics.exact.dim() - 1,),
            "graded": steps.is_float(statistics.dtype),
            "bias_limit": statistics.bias_limit() * self._scale,
        }
        if (selection := analysis.selections.get(slot)) and statistics.exact.numel():
            fields |= self._index_fields(selection)
        for step in self._candidates:
            if step.outputs[0] == slot and step.argument("sorted") is False:
                fields |= {"unordered": True, "dim": step.argument("dim") % statistics.exact.dim()}
        allowed = statistics.allowed(self._count, rounded)
        if rounded and name.startswith(GRADIENT_OF):
            allowed = allowed.maximum(self._regrouping_error(statistics.exact))
        return Expected(statistics.exact, allowed * self._scale, **fields)

    def _regrouping_error(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return the error of a gradient whose terms are grouped otherwise than in the reference.

        An element is often a product of two sums. If both cancel, the reference gets it far more
        exactly than a parallel scan does, which multiplies the sums' parts. Its error is then one
        rounding at the size of a typical element. A gradient of exactly 0 must stay 0.
        """
        eps = torch.finfo(torch.float64 if self.analysis.is_double else torch.float32).eps
        sizes = finite(gradient).abs()
        if not sizes.any():
            return sizes
        # A few large elements must not loosen the bound of all the others.
        typical = sizes.clamp(max=_TYPICAL_RANGE * sizes[sizes > 0].median()).mean()
        return (sizes > 0) * (_RMS_MULTIPLE * eps * typical)

    def _index_fields(self, selection: Step) -> dict[str, Any]:
        """Return the fields of `Expected` that accept any valid indices from this selection."""
        statistics, dim = self._candidates[selection], selection.argument("dim")
        table, margin = statistics.exact, statistics.allowed(self._count, False) * self._scale
        if dim is None:
            table, margin, dim = table.reshape(-1), margin.reshape(-1), 0
        return {
            "table": table,
            "margin": margin,
            "dim": dim % table.dim(),
            "first_of_ties": steps.picks_first_of_ties(selection),
            "unordered": selection.argument("sorted") is False,
        }


class ShadowOracle(ValueOracle):
    """Judges results by the shadows of their reference.

    Args:
        reference: Runs the reference on a list of tensors.
        parts: Yields the inputs, cut into parts whose shadows fit in memory.
        tolerance: What the user has declared about the implementation.
        run_reference, keep: As for `ValueOracle`.

    Example:
        oracle = ShadowOracle(reference, lambda: [Part(values, {})], Tolerance(), lambda: None)
        (tally,) = oracle.check([{"result": kernel(*values)}])
    """

    follows_reference = True

    def __init__(
        self,
        reference: Reference,
        parts: Callable[[], Iterable[Part]],
        tolerance: Tolerance,
        run_reference: Callable[[], Results | None],
        keep: bool = False,
    ) -> None:
        super().__init__((lambda: None) if tolerance.is_reference else run_reference, keep)
        self._reference, self._parts, self._tolerance = reference, parts, tolerance
        self._possible_precisions: set[str] = set()  # that would change this reference's results
        self._has_half_inputs = False

    def pieces(self) -> Iterator[Piece]:
        for part in self._parts():
            piece = ShadowPiece(record(self._reference, part.values), self._tolerance, part.slices)
            analysis = piece.analysis
            self._has_half_inputs = analysis.half_dtype is not None
            has_product = any(step.name in steps.PRODUCTS for step in analysis.kinds)
            if has_product and not (self._has_half_inputs or analysis.is_double):
                self._possible_precisions.add(TF32)
            if steps.StepKind.SUM in analysis.kinds.values():
                self._possible_precisions.add(HALF_ACCUMULATOR)
            yield piece

    def explain(self, fault: Fault, results: Results) -> Fault:
        """Return the fault with an undeclared precision under which the results pass, if any."""
        suspects = self._possible_precisions - set(self._tolerance.precision)
        if not (self._has_half_inputs or any(map(_fits_half_precision, results.values()))):
            suspects.discard(HALF_ACCUMULATOR)
        for precision, description in _PRECISION_DESCRIPTIONS.items():
            if precision not in suspects:
                continue
            declared = Tolerance(self._tolerance.scale, (*self._tolerance.precision, precision))
            lenient = ShadowOracle(self._reference, self._parts, declared, lambda: None)
            (tally,) = lenient.check([results])
            # An error far smaller than that precision would give has some other cause.
            if not tally.faults and (tally.ratio or 0) > 0.02:
                hint = (
                    f"the error is of the size of {description}; if that is meant, "
                    f'declare the precision "{precision}"'
                )
                return fault.with_hint(hint, precision=precision)
        return fault


def _fits_half_precision(result: Any) -> bool:
    """Return whether float16 or bfloat16 holds every value of a floating-point result exactly."""
    if not (torch.is_tensor(result) and result.is_floating_point()):
        return False
    halves = (torch.float16, torch.bfloat16)
    return any((result.to(half).double() == result.double()).all() for half in halves)

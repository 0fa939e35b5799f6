"""An error bound for any PyTorch reference, estimated from noisy replays of it.

A shadow is a replay of the reference's aten calls in float64, in which each adds the rounding error
that a correct kernel may make there. An element may be off by six times the root mean square (RMS)
of its shadows' errors. The bound is thus wide where the reference is ill-conditioned, and the user
need give no tolerance.

A selection is an aten call that returns indices, such as `topk`, and its candidates are the values
that it chooses from. An error ratio is an error divided by its bound.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...model.faults import HALF_ACCUMULATOR, TF32, Fault
from . import steps, unspecified
from .bound import Expected, as_tensor, bools_as_bytes
from .closeness import Leeway, is_scaled
from .error_statistics import MIN_BIAS_LIMIT, ErrorStatistics, distances
from .noise import Noise, finite
from .oracle import Piece, Results, Tally, Tolerance
from .pairing import in_expected_order
from .replay import Replayer
from .rounded_inputs import RoundedInputs
from .ties import OtherChoices
from .trace import Reference, Step, Trace, record
from .values import ValueOracle

# A few shadows may agree by chance, so more are run before an element is called wrong.
_INITIAL_SHADOWS = 4
_SHADOWS_BEFORE_FAULT = 32
_SHADOWS_IF_MARGINAL = 128
_MARGINAL_RATIO = 1.5  # an error ratio under this may still be cleared by more shadows
# More shadows cannot clear an error ratio this large, unless the reference has a threshold.
_FAR_OUTSIDE_RATIO = 100
_MANY_ELEMENTS = 16  # a result with fewer elements is never excused for overflowing
_TIE_MARGIN = 4  # an untried way to break ties may move a result this many times as far
_HEADROOM = 4  # a partial sum may be this many times as large as the largest result
_PRECISION_DESCRIPTIONS = {
    TF32: "multiplies float32 in tf32, as `tl.dot` does by default",
    HALF_ACCUMULATOR: "adds up in half precision",
}


@dataclass(frozen=True)
class Part:
    """A part of a large call, such as a few batches, that the reference can compute on its own."""

    values: Sequence[torch.Tensor]  # the slices of the inputs
    slices: Mapping[str, tuple[slice, ...]]  # the slice of each result that they give


class ShadowPiece(Piece):
    """The expected values and bounds of one trace's results.

    Args:
        trace: The reference, recorded on the inputs of this piece.
        tolerance: What the user has declared about the implementation.
        slices: The slice of each whole result that the trace gives. By default it gives all.
        draws: Values for the trace's random step. The replays take them in turn, the exact first.
        reference: What was traced. It is run again if its ties may be broken in other ways.
        gradients: For each result that is a gradient, the index of its input.
    """

    def __init__(
        self,
        trace: Trace,
        tolerance: Tolerance,
        slices: Mapping[str, tuple[slice, ...]] | None = None,
        draws: Sequence[torch.Tensor | None] = (None,),
        reference: Reference | None = None,
        gradients: Mapping[str, int] | None = None,
    ) -> None:
        self._reference = reference
        self._trace, self._slices, self._draws = trace, slices or {}, draws
        self._replayer, self._scale = Replayer(trace, tolerance.precision), tolerance.scale
        self.analysis = self._replayer.analysis
        exact = self._replayer.run(draws=draws[0])
        self._results = {
            name: ErrorStatistics(values, trace.tensors[trace.results[name]].dtype)
            for name, values in exact.results.items()
        }
        self._candidates = {
            step: ErrorStatistics(values.double(), torch.float64)
            for step, values in exact.candidates.items()
        }
        # How far each result moves if ties are broken in other ways. None until that is needed.
        self._moved_by_ties: dict[str, torch.Tensor] | None = None
        self._has_untried_ties = False
        self._rounded_inputs = RoundedInputs(
            self._replayer, exact.results, tolerance, draws, gradients or {}
        )
        self._count = 0
        # If only the verdict is wanted, shadows wait until a result needs them. That cannot be done
        # if some values may be unspecified, since only shadows show which must not count as right.
        self._is_provisional = (
            tolerance.verdict_only and not self.analysis.may_leave_values_unspecified
        )
        self._add_shadows(0 if self._is_provisional else _INITIAL_SHADOWS)

    @property
    def is_provisional(self) -> bool:
        """Whether the bound is still tighter than that of the first shadows.

        Shadows that have not run count as exact, and the limit on a bias is the lowest there is.
        """
        return self._is_provisional

    def refine(self, worst: float) -> bool:
        """Widen or re-estimate the bound if the `worst` error ratio is above 1.

        Each call does the first of these that is left: run the initial shadows, double the number
        of shadows up to a limit, or break ties in other ways. Return whether any was done. If there
        were too many ties to try, end the case as not checked.
        """
        if worst <= 1:
            return False
        if self.is_provisional:
            self._is_provisional = self._count < _INITIAL_SHADOWS
            self._add_shadows(_INITIAL_SHADOWS - self._count if self._count else 1)
            return True
        enough = _SHADOWS_IF_MARGINAL if worst < _MARGINAL_RATIO else _SHADOWS_BEFORE_FAULT
        if self.analysis.is_smooth and _FAR_OUTSIDE_RATIO < worst < math.inf:
            enough = _INITIAL_SHADOWS
        if self._count < enough:
            self._add_shadows(self._count)
            return True
        if self._replayer.selections_with_any_tie_order and self._moved_by_ties is None:
            self._break_ties_in_other_ways()
            return True
        if self._has_untried_ties:
            raise unspecified.tie_error(self._replayer.selections_with_any_tie_order[0])
        return False

    def _break_ties_in_other_ways(self) -> None:
        """Find the elements that depend on how a tie is broken, and widen their bounds."""
        trace, selections = self._trace, self._replayer.selections_with_any_tie_order
        if self._reference is None:
            raise unspecified.tie_error(selections[0])
        # There is an entry for each `topk` and `sort`, which are the steps that have `picked`.
        margins = [
            self._candidates[step].allowed(self._count, False) / 2 if step in selections else None
            for step in trace.steps
            if step.picked is not None
        ]
        values = [trace.initial[tensor_id] for tensor_id in range(trace.input_count)]
        choices, moved = OtherChoices(self._reference, values, margins), dict[str, torch.Tensor]()
        for usual, other in choices.results():
            for name in self._results:
                before, after = (as_tensor(side[name]).double() for side in (usual, other))
                if before.shape != after.shape:
                    raise unspecified.tie_error(selections[0])
                change = distances(after, before)
                moved[name] = change.maximum(moved.get(name, change))
        self._moved_by_ties = moved
        self._has_untried_ties = not choices.is_complete and any(x.any() for x in moved.values())
        self._add_shadows(0)

    def leeways(self, name: str) -> Iterator[Leeway]:
        """Yield ever better estimates of how far another algorithm may be from one result.

        There are none unless it is a real floating-point result that is rounded and has a fixed
        order.
        """
        dtype = self._results[name].dtype
        is_plain_float = steps.is_float(dtype) and not dtype.is_complex
        if is_plain_float and self._is_rounded(name) and not self.expected[name].unordered:
            yield from self._rounded_inputs.leeways(name)

    @property
    def leaves_no_headroom(self) -> bool:
        """Whether a float16 result is so large that a correct kernel's partial sum may overflow.

        Its median must be large too, since a single large element says little about the sums.
        """
        largest = torch.finfo(torch.float16).max
        return self.analysis.has_sums and any(
            result.dtype == torch.float16
            and result.exact.numel() >= _MANY_ELEMENTS
            and finite(result.exact).abs().max() > largest / _HEADROOM
            and finite(result.exact).abs().median() > largest / _HEADROOM**3
            for result in self._results.values()
        )

    def _is_rounded(self, name: str) -> bool:
        """Return whether a result depends on any step that rounds.

        A constant that the reference holds counts as rounded. Nothing does if all values are small
        integers, which any order of operations gets exactly.
        """
        tensor_id = self._trace.results[name]
        is_constant = tensor_id in self._trace.initial and tensor_id >= self._trace.input_count
        return (
            is_constant or self.analysis.is_inexact(tensor_id)
        ) and not self._replayer.exact_integers

    def _add_shadows(self, count: int) -> None:
        """Run `count` more shadows, and compute `expected` again from all of them."""
        for seed in range(self._count + 1, self._count + count + 1):
            shadow = self._replayer.run(Noise(seed), self._draws[seed % len(self._draws)])
            for name, statistics in self._results.items():
                statistics.add(bools_as_bytes(shadow.results[name]).double())
            for step, statistics in self._candidates.items():
                statistics.add(shadow.candidates[step].double())
        self._count += count
        self.expected = {name: self._expected(name) for name in self._results}

    def _expected(self, name: str) -> Expected:
        """Return one result's exact values and the error that is allowed in each.

        A selection may give any valid indices, and `topk(sorted=False)` any order. An element that
        changes with how a tie is broken gets a wider bound.
        """
        tensor_id, statistics = self._trace.results[name], self._results[name]
        analysis = self.analysis
        bias_limit = MIN_BIAS_LIMIT if self.is_provisional else statistics.bias_limit()
        count = max(self._count, _INITIAL_SHADOWS)
        fields: dict[str, Any] = {
            "piece": self._slices.get(name, ()),
            "columns": (statistics.exact.dim() - 1,),
            "graded": steps.is_float(statistics.dtype),
            "bias_limit": bias_limit * self._scale,
        }
        if (selection := analysis.selections.get(tensor_id)) and statistics.exact.numel():
            fields |= self._index_fields(selection, count)
        elif tensor_id in analysis.unordered:
            fields |= self._order_fields(statistics.exact.shape, *analysis.unordered[tensor_id])
        allowed = statistics.allowed(count, self._is_rounded(name)) * self._scale
        if (moved := (self._moved_by_ties or {}).get(name)) is not None and "table" not in fields:
            widest = _TIE_MARGIN * float(finite(moved).max()) if moved.numel() else 0.0
            allowed = (allowed + moved) + (moved > allowed) * widest
        return Expected(statistics.exact, allowed, **fields)

    def _order_fields(self, shape: torch.Size, topk: Step, dim: int) -> dict[str, Any]:
        """Return the fields of `Expected` for a result whose order an unsorted `topk` decides.

        If the topk's indices are a result too, the order must be theirs. Otherwise any will do.
        """
        for name, statistics in self._results.items():
            is_from_topk = self.analysis.selections.get(self._trace.results[name]) is topk
            if is_from_topk and statistics.exact.shape == shape:
                return {"paired_with": name, "indices": statistics.exact, "dim": dim}
        return {"unordered": True, "dim": dim}

    def _index_fields(self, selection: Step, count: int) -> dict[str, Any]:
        """Return the fields of `Expected` that accept any valid indices from this selection.

        `table` holds the candidates. An index is right if its candidate is within `margin` of the
        expected index's. `count` is the number of shadows.
        """
        statistics, dim = self._candidates[selection], selection.argument("dim")
        table, margin = statistics.exact, statistics.allowed(count, False) * self._scale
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
        gradients: For each result that is a gradient, the index of its input.
        nan_reach: Returns, by result, the elements to which a NaN in the input may spread.
            Without it, NaN and infinities must be exactly where the reference has them.
        grad_outputs: The name of each differentiable result, with the index of its `grad_output`.

    Example:
        oracle = ShadowOracle(reference, lambda: [Part(values, {})], Tolerance(), lambda: None)
        (tally,) = oracle.check([{"result": kernel(*values)}])
    """

    # A result outside the bound still passes if it is no worse than the reference's own.
    follows_reference = True

    def __init__(
        self,
        reference: Reference,
        parts: Callable[[], Iterable[Part]],
        tolerance: Tolerance,
        run_reference: Callable[[], Results | None],
        keep: bool = False,
        gradients: Mapping[str, int] | None = None,
        nan_reach: Callable[[], Mapping[str, torch.Tensor]] | None = None,
        grad_outputs: Sequence[tuple[str, int]] = (),
    ) -> None:
        super().__init__((lambda: None) if tolerance.is_reference else run_reference, keep)
        self._reference, self._parts, self._tolerance = reference, parts, tolerance
        self.may_skip_reference = tolerance.verdict_only
        self._gradients, self._nan_reach = gradients, nan_reach and functools.cache(nan_reach)
        self._grad_outputs, self._has_paired_results = grad_outputs, False
        self.longest_trace = 0  # the most aten calls that the reference has made for one part

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        """Return a tally for each call, as `ValueOracle` does.

        After an unsorted topk, each element of a `grad_output` belongs to the result that the call
        itself has put in that place. So each call's gradients then get an oracle of their own.
        """
        tallies = super().check(calls, poison)
        if not (self._grad_outputs and self._has_paired_results):
            return tallies
        return [self._in_order_of(results).check([results], poison)[0] for results in calls]

    def _in_order_of(self, results: Results) -> "ShadowOracle":
        """Return the oracle for a call whose unsorted topk has given these results."""

        def parts() -> Iterator[Part]:
            for part, piece in zip(self._parts(), self._cached_pieces(), strict=True):
                values = list(part.values)
                for name, index in self._grad_outputs:
                    values[index] = in_expected_order(values[index], results, piece.expected[name])
                yield Part(values, part.slices)

        common = (self._tolerance, lambda: None, False, self._gradients, self._nan_reach)
        return ShadowOracle(self._reference, parts, *common)

    def may_be_non_finite(self, piece: Piece, name: str) -> torch.Tensor | None:
        """Return a mask of where the result `name` may be NaN or infinite, or None if nowhere.

        These places are in addition to those where the reference's result is not finite.
        """
        if self._nan_reach is None or not isinstance(piece, ShadowPiece):
            return None
        if piece.leaves_no_headroom:
            return torch.tensor(True)
        reach = self._nan_reach().get(name)
        return None if reach is None else reach[piece.expected[name].piece]

    def pieces(self) -> Iterator[Piece]:
        for part in self._parts():
            trace = record(self._reference, part.values)
            self.longest_trace = max(self.longest_trace, len(trace.steps))
            piece = ShadowPiece(
                trace, self._tolerance, part.slices, (None,), self._reference, self._gradients
            )
            self._has_paired_results |= any(each.paired_with for each in piece.expected.values())
            yield piece

    def explain(self, fault: Fault, results: Results) -> Fault:
        """Return the fault, with a hint if an undeclared lower precision accounts for the error.

        Each precision that the kernel was seen to use, such as tf32, is tried in the bound.
        """
        tolerance = self._tolerance
        for precision in tolerance.observed:
            if precision in tolerance.precision:
                continue
            declared = Tolerance(tolerance.scale, (*tolerance.precision, precision), is_strict=True)
            lenient = ShadowOracle(self._reference, self._parts, declared, lambda: None, True)
            (tally,) = lenient.check([results])
            # An error far smaller than that precision would give has some other cause.
            if tally.faults or (tally.ratio or 0) < 0.02:
                continue
            # Nor is a half-precision accumulator blamed for a result that is off by a constant
            # factor.
            bounds = lenient.final() if precision == HALF_ACCUMULATOR else ()
            if not any(is_scaled(as_tensor(results[n])[e.piece], e.values) for n, e in bounds):
                hint = (
                    f"the kernel {_PRECISION_DESCRIPTIONS[precision]}, and the error is of that "
                    f'size; if that is meant, declare the precision "{precision}"'
                )
                return fault.with_hint(hint, precision=precision)
        return fault

"""Judges results that have one right value, by comparing each element with its bound.

An error ratio is an error divided by its bound. A `Piece` has the expected values and bounds of one
slice of the results. A provisional bound is a cheap one that is tighter than the real bound, so it
can show only a pass. A result outside its bound may still pass within its leeway, which is how far
another correct algorithm may be off.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from ...model.faults import Fault, Kind
from .bound import Expected, as_tensor, describe_bias, error_ratios
from .closeness import Closeness, Grade, Leeway
from .fault_messages import describe_fault
from .oracle import Piece, Results, Tally
from .pairing import in_expected_order

# Where the reference is outside the bound, a result may be this many times as far off, since the
# reference's error may vary from call to call.
_REFERENCE_MARGIN = 1.5
# The bound of a whole result is widened by at most this factor. Past it, only the elements that the
# reference itself gets wrong are widened.
_MAX_WIDENING = 100.0
_FAR_WORSE = 10.0  # a later result is reported in place of the first if it is this much further off


class ValueOracle:
    """Checks that each element lies within a bound of its expected value.

    Args:
        run_reference: Runs the reference as an implementation is run, on the device and in the
            call's dtypes. It returns None if that cannot be done.
        keep: Whether to keep the pieces, so that several implementations can share them.
        pieces: The expected values. A subclass overrides the method `pieces` instead.

    Example:
        piece = Piece({"result": Expected(values, allowed)})
        (tally,) = ValueOracle(lambda: None, True, [piece]).check([{"result": actual}])
    """

    # If True, a result outside the bound still passes if it is no worse than the reference's.
    follows_reference = False
    # If False, a fault says how far off an element is, and not what it holds, which is private.
    quotes_values = True
    # If True, the reference is not run for results that pass a provisional bound.
    may_skip_reference = False

    def __init__(
        self,
        run_reference: Callable[[], Results | None],
        keep: bool,
        pieces: list[Piece] | None = None,
    ) -> None:
        self._run_reference, self._keep, self._kept = run_reference, keep, pieces

    def pieces(self) -> Iterator[Piece]:
        """Yield the expected values, in pieces that fit in memory."""
        raise NotImplementedError

    def explain(self, fault: Fault, results: Results) -> Fault:
        """Return the fault, with a cause that would account for the results if one is known."""
        return fault

    def may_be_non_finite(self, piece: Piece, name: str) -> torch.Tensor | None:
        """Return a mask of where NaN or an infinity is right too, or None if there is none."""
        return None

    def _allowing_non_finite(self, piece: Piece, name: str, actual: torch.Tensor) -> Expected:
        """Return what is expected of a result, with no bound on the NaN or inf that it may hold."""
        expected = piece.expected[name]
        if not actual.is_floating_point() or actual.double().isfinite().all():
            return expected
        if (allowed_at := self.may_be_non_finite(piece, name)) is None:
            return expected
        is_open = allowed_at.to(actual.device) & ~actual.double().isfinite()
        return dataclasses.replace(
            expected, allowed=expected.allowed.masked_fill(is_open, math.inf)
        )

    def _cached_pieces(self) -> Iterable[Piece]:
        if self._keep and self._kept is None:
            self._kept = list(self.pieces())
        return self.pieces() if self._kept is None else self._kept

    def final(self) -> Iterator[tuple[str, Expected]]:
        """Yield each result's name and bound, refined and widened as for a result that fails.

        A result is paired if its order follows that of a result of indices, as with the values of
        an unsorted `topk`. The callers compare each result on its own, so it is given as unordered.
        """
        reference = self._run_reference()
        for piece in self._cached_pieces():
            while piece.refine(math.inf):
                pass
            for name, expected in piece.expected.items():
                if reference and self.follows_reference:
                    expected = _widen_to_reference(expected, _slice(reference, name, expected))
                is_unordered = expected.unordered or bool(expected.paired_with)
                yield name, dataclasses.replace(expected, unordered=is_unordered)

    def leeways(self) -> dict[str, Leeway]:
        """Return the leeway of each result that has one, if the call is judged in one piece."""
        piece = next(iter(self._cached_pieces()))
        names = (name for name, expected in piece.expected.items() if expected.values.numel())
        return {name: leeway for name in names if (leeway := next(piece.leeways(name), None))}

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        """Return a tally of the errors and faults in each call's results.

        A result outside its bound is not yet a fault. It passes if `follows_reference` is set and
        the reference is as far off, or if the `second_opinion` accepts it. `poison` lists the bytes
        that filled the results' memory before the call, by which unwritten elements show.
        """
        run_reference = functools.cache(self._run_reference)
        tallies = [Tally(0.0, 0.0) for _ in calls]
        if not self.may_skip_reference:
            run_reference()  # now, before any piece takes up memory
        for piece in self._cached_pieces():
            ratios = _refined_ratios(calls, run_reference, piece)
            reference = None if piece.is_provisional else run_reference()
            for results, call_ratios, tally in zip(calls, ratios, tallies, strict=False):
                for name, result_ratios in call_ratios.items():
                    expected = piece.expected[name]
                    actual = _slice(results, name, expected)
                    if result_ratios.max().isinf():
                        expected = self._allowing_non_finite(piece, name, actual)
                        result_ratios = error_ratios(actual, expected)
                    wrong = not piece.is_provisional and _is_wrong(actual, expected, result_ratios)
                    if reference:
                        worst = float(ratios[-1][name].max())
                        tally.reference_ratio = max(tally.reference_ratio or 0.0, worst)
                    if wrong and reference and self.follows_reference:
                        expected = _widen_to_reference(expected, _slice(reference, name, expected))
                        result_ratios = error_ratios(actual, expected)
                        wrong = _is_wrong(actual, expected, result_ratios)
                        tally.no_worse |= not wrong
                    _count_elements(tally, actual, expected)
                    if not self.quotes_values:  # the error of a result of 0 is the value itself
                        tally.abs_error = None
                    ratio = float(result_ratios.max())
                    if wrong:
                        fault = describe_fault(
                            name, actual, expected, result_ratios, poison, self.quotes_values
                        )
                        closeness = second_opinion(piece, name, fault, actual, expected)
                        ratio = _add_fault(tally, fault, closeness) or ratio
                    tally.ratio = max(tally.ratio or 0.0, ratio)
        return tallies


def second_opinion(
    piece: Piece, name: str, fault: Fault, actual: torch.Tensor, expected: Expected
) -> Closeness | None:
    """Measure a result that is outside its bound against what another algorithm could give.

    Return None if the fault is not one of wrong values, or if the result has no leeway.
    """
    closeness = None
    for leeway in piece.leeways(name) if fault.kind is Kind.WRONG_VALUE else ():
        closeness = Closeness(actual, expected, leeway)
        if closeness.is_final:
            break
    return closeness


def _add_fault(tally: Tally, fault: Fault, closeness: Closeness | None) -> float | None:
    """Add a result that is outside its bound to the tally, as `closeness` grades it.

    Return None if it is wrong. If it passes, return its error as a share of the most that passes.
    """
    if closeness is None or closeness.grade is Grade.WRONG:
        first = next(iter(tally.faults.values()), None)
        # A small error in one result must not hide a large one in the next.
        if first is None or _size_of(fault) > _FAR_WORSE * _size_of(first):
            tally.faults = {fault.kind: fault}
        return None
    worst = tally.imprecision
    if closeness.grade is Grade.RIGHT:
        tally.other_rounding = True
    elif worst is None or (fault.relative_error or 0) > (worst.relative_error or 0):
        tally.imprecision = fault.replace(kind=Kind.IMPRECISE)
    return closeness.imprecise_ratio


def _size_of(fault: Fault) -> float:
    """Return a fault's error as a share of the result's RMS, at most 1. With none known, 1."""
    return min(fault.relative_error or 1.0, 1.0)


def _slice(results: Results, name: str, expected: Expected) -> torch.Tensor:
    """Return the part of the result `name` that `expected` covers, in the expected order."""
    values = as_tensor(results[name])[expected.piece].to(expected.values.device)
    return in_expected_order(values, results, expected)


def _ratios_by_result(results: Results, piece: Piece) -> dict[str, torch.Tensor]:
    return {
        name: error_ratios(_slice(results, name, expected), expected)
        for name, expected in piece.expected.items()
        if expected.values.numel()
    }


def _refined_ratios(
    calls: Sequence[Results], run_reference: Callable[[], Results | None], piece: Piece
) -> list[dict[str, torch.Tensor]]:
    """Return each call's error ratios by result, once refining the bound would help no further.

    The bound stays provisional only if every call passes. Otherwise the reference's ratios come
    last, if it can be run.
    """
    while True:
        reference = None if piece.is_provisional else run_reference()
        ratios = [
            _ratios_by_result(x, piece) for x in ([*calls, reference] if reference else calls)
        ]
        worst = max((float(x.max()) for call in ratios for x in call.values()), default=0.0)
        if worst <= 1 and piece.is_provisional and _any_is_biased(calls, piece):
            worst = math.inf
        if not piece.refine(worst):
            return ratios


def _any_is_biased(calls: Sequence[Results], piece: Piece) -> bool:
    return any(
        describe_bias(_slice(results, name, expected), expected)
        for results in calls
        for name, expected in piece.expected.items()
    )


def _is_wrong(actual: torch.Tensor, expected: Expected, ratios: torch.Tensor) -> bool:
    return bool(ratios.max() > 1 or describe_bias(actual, expected))


def _widen_to_reference(expected: Expected, reference: torch.Tensor) -> Expected:
    """Return the bound, widened until the `reference` result itself passes with a margin.

    If the reference is biased, the test for a bias is dropped. For indices, as argmax gives, the
    margin between the values that count as tied is widened instead of the bound.
    """
    if not reference.numel():
        return expected
    if describe_bias(reference, expected):
        expected = dataclasses.replace(expected, bias_limit=math.inf)
    ratios = error_ratios(reference, expected)
    if ratios.max() <= 1:
        return expected
    if expected.margin is not None:
        margin = expected.margin * _MAX_WIDENING
        return dataclasses.replace(expected, margin=margin, first_of_ties=False)
    factor = min(_REFERENCE_MARGIN * float(ratios.nan_to_num(0.0, 0.0).max()), _MAX_WIDENING)
    errors = (reference.double() - expected.values).abs().nan_to_num(math.inf, math.inf)
    errors = errors.masked_fill(ratios <= 1, 0.0)
    if reference.is_floating_point():
        errors *= _REFERENCE_MARGIN
    return dataclasses.replace(expected, allowed=errors.maximum(expected.allowed * max(factor, 1)))


def _constrained(expected: Expected, dtype: torch.dtype) -> torch.Tensor:
    """Return the elements at which some value of `dtype` would be wrong."""
    # A result with a `table` holds indices into that tensor, as the result of argmax does.
    if dtype.is_floating_point or dtype.is_complex or expected.table is not None:
        return expected.allowed.isfinite()
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    values = expected.values.double()
    return expected.allowed < (values - float(low)).maximum(float(high) - values)


def _count_elements(tally: Tally, actual: torch.Tensor, expected: Expected) -> None:
    """Add a result's element counts and its largest absolute error to the tally."""
    constrained = _constrained(expected, actual.dtype)
    count = int(constrained.sum())
    tally.compared += count
    tally.unconstrained += constrained.numel() - count
    if expected.table is None and not expected.unordered:
        errors = (actual.double() - expected.values).abs().nan_to_num(0.0, 0.0)
        tally.abs_error = max(tally.abs_error or 0.0, float((errors * constrained).max()))

"""Judges results that have one right value, and describes the first fault in them.

The reference is the PyTorch code that defines the op. The bound is the error allowed in each
element, and an error ratio is an error divided by its bound. A `Piece` has the expected values and
bounds of one slice of the results. A result outside its bound may still pass within its leeway,
which is how far another correct algorithm may be off. `poison` lists the bytes that filled a
result's memory before the call, by which unwritten elements show.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from msgspec import UNSET

from ...inputs.bits import holds
from ...model.faults import GRADIENT_OF, Fault, Kind
from .bound import RESULT, Expected, as_tensor, bools_as_bytes, describe_bias, error_ratios
from .closeness import Closeness, Grade, Leeway, relative_error
from .oracle import Piece, Results, Tally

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
        """Return what is expected of a result, with no bound where it is excusably not finite."""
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
        """Yield each result's name and bound, refined and widened as for a result that fails."""
        reference = self._run_reference()
        for piece in self._cached_pieces():
            while piece.refine(math.inf):
                pass
            for name, expected in piece.expected.items():
                if reference and self.follows_reference:
                    expected = _widen_to_reference(expected, _slice(reference, name, expected))
                yield name, expected

    def leeways(self) -> dict[str, Leeway]:
        """Return the leeway of each result that has one, if the call is judged in one piece."""
        piece = next(iter(self._cached_pieces()))
        names = (name for name, expected in piece.expected.items() if expected.values.numel())
        return {name: leeway for name in names if (leeway := next(piece.leeways(name), None))}

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        """Return a tally of the errors and faults in each call's results.

        A result outside its bound is not yet a fault. It passes if `follows_reference` is set and
        the reference is as far off, or if the `second_opinion` accepts it.
        """
        run_reference, tallies = (
            functools.cache(self._run_reference),
            [Tally(0.0, 0.0) for _ in calls],
        )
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
                        fault = _describe_fault(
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
    """Record a result that is outside its bound in the tally, as `closeness` grades it.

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
    """Return the part of the result `name` that `expected` covers."""
    return as_tensor(results[name])[expected.piece].to(expected.values.device)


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
    """Return the bound, widened until the `reference` result itself passes with a margin."""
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


def _describe_fault(
    name: str,
    actual: torch.Tensor,
    expected: Expected,
    ratios: torch.Tensor,
    poison: Sequence[int],
    quotes_values: bool = True,
) -> Fault:
    """Return the fault of a wrong result, with its worst element as the example."""
    wrong, error = ratios > 1, relative_error(actual, expected)
    if not wrong.any():
        hint = "a conversion may truncate where it should round"
        bias = describe_bias(actual, expected)
        return result_fault(name, Kind.WRONG_VALUE, bias, "no bias", hint).replace(
            relative_error=error or UNSET
        )
    kind = Kind.WRONG_VALUE
    unwritten = wrong & holds(actual, *poison)
    non_finite = wrong & ~(actual.double().isfinite() & expected.values.isfinite())
    # A single wrong byte may equal the poison by chance.
    if unwritten.any() and (actual.itemsize > 1 or 2 * unwritten.sum() > wrong.sum()):
        kind, wrong = Kind.UNWRITTEN, unwritten
    elif non_finite.any():
        kind, wrong = Kind.NON_FINITE, non_finite

    worst = int(ratios.masked_fill(~wrong, 0).reshape(-1).argmax())
    value, right, allowed = (
        tensor.reshape(-1)[worst].item()
        for tensor in (bools_as_bytes(actual), expected.values, expected.allowed)
    )
    start = [part.start or 0 for part in expected.piece] + [0] * wrong.dim()
    sizes = actual.shape
    index = [worst // math.prod(sizes[d + 1 :]) % n + start[d] for d, n in enumerate(sizes)]
    text = "memory that was never written" if kind == Kind.UNWRITTEN else _format_number(value)
    if kind == Kind.WRONG_VALUE and actual.dtype == torch.bool and value > 1:
        text = f"a bool that is neither 0 nor 1 (the byte {value})"
    if not quotes_values and kind != Kind.UNWRITTEN and math.isfinite(value):
        text = _without_values(value, right, allowed)
    if index:
        text += f" at {index}"
    if wrong.numel() > 1:
        text += f" ({int(wrong.sum())} of {wrong.numel()} wrong)"
    wanted = _format_number(right)
    if expected.first_of_ties:
        wanted += ", the first of equal values"
    elif expected.table is not None:
        wanted += ", or an equal value's index"
    elif math.isfinite(right) and allowed > 1e-30:
        wanted += f" +- {allowed:.2g}"
    if not quotes_values and math.isfinite(right):
        wanted = "the reference's value, which is private"
    fault = result_fault(name, kind, text, wanted, _where_errors_begin(expected, wrong, start))
    return fault.replace(relative_error=error) if error and kind is Kind.WRONG_VALUE else fault


def _without_values(value: float, right: float, allowed: float) -> str:
    """Describe a wrong finite element by its relative error alone."""
    if not isinstance(value, float) or not math.isfinite(right) or not right:
        return "another value"
    of_bound = f", or {abs(value - right) / allowed:.3g} times the bound," if allowed else ""
    return f"a value that is off by {100 * abs(value / right - 1):.3g}%{of_bound}"


def result_fault(name: str, kind: str, actual: str, expected: str = "", hint: str = "") -> Fault:
    """Return a fault in the result `name`. Its text names the result unless it is the only one."""
    if name == RESULT:
        return Fault(Kind(kind), actual, expected, hint)
    fault = Fault(Kind(kind), f"in {name}, {actual}", expected, hint, result=name)
    if name.startswith(GRADIENT_OF):
        return fault.replace(gradient_of=name.removeprefix(GRADIENT_OF))
    return fault


def _format_number(value: float) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _where_errors_begin(expected: Expected, wrong: torch.Tensor, start: list[int]) -> str:
    """Name the row or column from which nearly all are wrong, if all before it are right.

    Return "" if there is none. `start` is the offset of this slice in the whole result, by dim.
    """
    for dim in reversed(range(wrong.dim())):
        wrong_along = wrong.movedim(dim, 0).reshape(wrong.shape[dim], -1).any(1)
        first = int(wrong_along.byte().argmax())
        if first + start[dim] > 0 and wrong_along[first:].float().mean() > 0.9:
            name = "column" if dim in expected.columns else "row"
            where = f" of dim {dim}" if wrong.dim() > 2 else ""
            return f"wrong from {name} {first + start[dim]}{where} on"
    return ""

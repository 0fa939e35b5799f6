"""Results against expected values, and what the pattern of their errors suggests."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from ...inputs.bits import holds
from ...model.faults import Fault, Kind
from .bound import RESULT, Expected, as_tensor, error_ratios, leaning, stored
from .oracle import Piece, Results, Tally

_NO_WORSE = 1.5  # times the reference's own error, which may vary from call to call
_MOST_WIDENING = 100.0  # of a whole result's bound; past it, only the reference's bad elements


class ValueOracle:
    """Each element lies within a bound of its expected value. A subclass gives the pieces."""

    # Whether the reference, in its own dtype, sets a second bound: to be no worse than it.
    follows_reference = False

    def __init__(
        self, own: Callable[[], Results | None], keep: bool, pieces: list[Piece] | None = None
    ) -> None:
        """`own` runs the reference as an implementation is run. If `keep`, pieces are kept."""
        self._own, self._keep = own, keep
        self._kept = pieces

    def pieces(self) -> Iterator[Piece]:
        raise NotImplementedError

    def explain(self, results: Results) -> str:
        """A cause that would account for wrong results, if one is known."""
        return ""

    def _pieces(self) -> Iterable[Piece]:
        if self._keep and self._kept is None:
            self._kept = list(self.pieces())
        return self.pieces() if self._kept is None else self._kept

    def final(self) -> Iterator[tuple[str, Expected]]:
        """The bound as it stands for a result that fails it."""
        own = self._own()
        for piece in self._pieces():
            while piece.refine(math.inf):
                pass
            for name, expected in piece.expected.items():
                follows = own and self.follows_reference
                yield name, _no_worse(expected, _part(own, name, expected)) if follows else expected

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        own, tallies = self._own(), [Tally(0.0, 0.0) for _ in calls]
        sides = [*calls, own] if own else calls
        for piece in self._pieces():
            while True:
                ratios = [_ratios(results, piece) for results in sides]
                worst = [{name: float(r.max()) for name, r in side.items()} for side in ratios]
                if not piece.refine(max(max(side.values(), default=0.0) for side in worst)):
                    break
            for name in ratios[0]:
                for side, tally in enumerate(tallies):
                    expected, its_ratios = piece.expected[name], ratios[side][name]
                    actual = _part(calls[side], name, expected)
                    if own:
                        tally.reference_ratio = max(tally.reference_ratio or 0.0, worst[-1][name])
                    wrong = worst[side][name] > 1 or bool(leaning(actual, expected))
                    if wrong and own and self.follows_reference:
                        expected = _no_worse(expected, _part(own, name, expected))
                        its_ratios = error_ratios(actual, expected)
                        wrong = bool(its_ratios.max() > 1 or leaning(actual, expected))
                        tally.no_worse |= not wrong
                    _count(tally, actual, expected, its_ratios)
                    if wrong and not tally.faults:
                        fault = _fault(name, actual, expected, its_ratios, poison)
                        tally.faults[fault.kind] = fault
        return tallies


def _part(results: Results | None, name: str, expected: Expected) -> torch.Tensor:
    assert results is not None
    return as_tensor(results[name])[expected.piece].to(expected.values.device)


def _ratios(results: Results, piece: Piece) -> dict[str, torch.Tensor]:
    return {
        name: error_ratios(_part(results, name, expected), expected)
        for name, expected in piece.expected.items()
        if expected.values.numel()
    }


def _no_worse(expected: Expected, own: torch.Tensor) -> Expected:
    """The bound, widened as far as the reference's own result shows that it must be."""
    if not own.numel():
        return expected
    if leaning(own, expected):
        expected = dataclasses.replace(expected, lean_limit=math.inf)
    ratios = error_ratios(own, expected)
    if ratios.max() <= 1:
        return expected
    if expected.table is not None:
        assert expected.margin is not None
        margin = expected.margin * _MOST_WIDENING
        return dataclasses.replace(expected, margin=margin, first=False)
    factor = min(_NO_WORSE * float(ratios.nan_to_num(0.0, 0.0).max()), _MOST_WIDENING)
    errors = (own.double() - expected.values).abs().nan_to_num(math.inf, math.inf)
    errors = errors.masked_fill(ratios <= 1, 0.0) * (_NO_WORSE if own.is_floating_point() else 1)
    return dataclasses.replace(expected, allowed=errors.maximum(expected.allowed * max(factor, 1)))


def _bounded(expected: Expected, dtype: torch.dtype) -> torch.Tensor:
    """The elements at which some value of `dtype` would be wrong."""
    if dtype.is_floating_point or dtype.is_complex or expected.table is not None:
        return expected.allowed.isfinite()
    least, most = (
        (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    values = expected.values.double()
    return expected.allowed < (values - float(least)).maximum(float(most) - values)


def _count(tally: Tally, actual: torch.Tensor, expected: Expected, ratios: torch.Tensor) -> None:
    tally.ratio = max(tally.ratio or 0.0, float(ratios.max()))
    bounded = _bounded(expected, actual.dtype)
    tally.compared += (count := int(bounded.sum()))
    tally.open += bounded.numel() - count
    if expected.table is None and not expected.unordered:
        errors = (actual.double() - expected.values).abs().nan_to_num(0.0, 0.0)
        tally.abs_error = max(tally.abs_error or 0.0, float((errors * bounded).max()))


def _fault(
    name: str, actual: torch.Tensor, expected: Expected, ratios: torch.Tensor, poison: Sequence[int]
) -> Fault:
    wrong = ratios > 1
    if not wrong.any():
        hint = "a conversion may truncate where it should round"
        return named(name, Kind.WRONG_VALUE, leaning(actual, expected), "no lean", hint)
    kind, shown = Kind.WRONG_VALUE, wrong
    unwritten = wrong & holds(actual, *poison)
    # A wrong byte may be the poison by chance.
    if unwritten.any() and (actual.itemsize > 1 or 2 * unwritten.sum() > wrong.sum()):
        kind, shown = Kind.UNWRITTEN, unwritten
    elif (special := wrong & ~(actual.double().isfinite() & expected.values.isfinite())).any():
        kind, shown = Kind.NON_FINITE, special

    at = int(ratios.masked_fill(~shown, 0).reshape(-1).argmax())
    value, right, allowed = (
        tensor.reshape(-1)[at].item()
        for tensor in (stored(actual), expected.values, expected.allowed)
    )
    start = [part.start or 0 for part in expected.piece] + [0] * actual.dim()
    sizes = actual.shape
    index = [at // math.prod(sizes[d + 1 :]) % n + start[d] for d, n in enumerate(sizes)]
    said = "memory that was never written" if kind == Kind.UNWRITTEN else _number(value)
    if kind == Kind.WRONG_VALUE and actual.dtype == torch.bool and value > 1:
        said = f"a bool that is neither 0 nor 1 (the byte {value})"
    said += f" at {index}" if index else ""
    said += f" ({int(shown.sum())} of {shown.numel()} wrong)" if shown.numel() > 1 else ""
    margin = f" +- {allowed:.2g}" if math.isfinite(right) and allowed > 1e-30 else ""
    if expected.table is not None:
        margin = ", the first of equal values" if expected.first else ", or an equal value's index"
    return named(name, kind, said, _number(right) + margin, _pattern(expected, shown, start))


def named(name: str, kind: str, actual: str, expected: str = "", hint: str = "") -> Fault:
    """A fault in the result of this name."""
    if name == RESULT:
        return Fault(Kind(kind), actual, expected, hint)
    return Fault(Kind(kind), f"in {name}, {actual}", expected, hint, result=name)


def _number(value: float) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _pattern(expected: Expected, wrong: torch.Tensor, start: list[int]) -> str:
    """Where the errors begin, if all that comes before some index is right."""
    for dim in reversed(range(wrong.dim())):
        along = wrong.movedim(dim, 0).reshape(wrong.shape[dim], -1).any(1)
        first = int(along.byte().argmax())
        if first + start[dim] and along[first:].float().mean() > 0.9:
            name = "column" if dim in expected.columns else "row"
            where = f" of dim {dim}" if wrong.dim() > 2 else ""
            return f"wrong from {name} {first + start[dim]}{where} on"
    return ""

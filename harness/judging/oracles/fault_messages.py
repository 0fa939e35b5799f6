"""Describing a wrong result as a fault: its kind, its worst element, and where its errors begin."""

import math
from collections.abc import Sequence

import torch
from msgspec import UNSET

from ...inputs.bits import holds
from ...model.faults import GRADIENT_OF, Fault, Kind
from .bound import RESULT, Expected, bools_as_bytes, describe_bias
from .closeness import relative_error


def describe_fault(
    name: str,
    actual: torch.Tensor,
    expected: Expected,
    ratios: torch.Tensor,
    poison: Sequence[int],
    quotes_values: bool = True,
) -> Fault:
    """Return the fault of a wrong result, with its worst element as the example.

    Unwritten elements are reported before non-finite ones, and those before other wrong values. If
    no element is outside its bound, the fault is a rounding bias.

    Parameters:
        name, actual: The result's name, and the slice of it that `expected` covers.
        ratios: Each element's error divided by its bound.
        poison: The bytes that filled the result's memory before the call.
        quotes_values: False if the values are private, so that only their error may be given.
    """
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
    # `piece` is the slice of the whole result that `expected` covers.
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
    elif expected.table is not None:  # the result holds indices into `table`, as argmax's does
        wanted += ", or an equal value's index"
    elif math.isfinite(right) and allowed > 1e-30:
        wanted += f" +- {allowed:.2g}"
    if not quotes_values and math.isfinite(right):
        wanted = "the reference's value, which is private"
    fault = result_fault(name, kind, text, wanted, _where_errors_begin(expected, wrong, start))
    return fault.replace(relative_error=error) if error and kind is Kind.WRONG_VALUE else fault


def _without_values(value: float, right: float, allowed: float) -> str:
    """Describe a wrong finite element by its relative error alone.

    `right` is the expected value, and `allowed` is its bound. An integer, or an element that should
    be 0 or not finite, is only called "another value".
    """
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

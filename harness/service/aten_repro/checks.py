"""What a plain script asserts about a call, for each kind of fault.

Every assertion holds for any kernel that the harness passes, so that a script exits with 0 once its
fault is fixed. A tolerance is therefore never tighter than the harness's bound on the same values.

A plain script is a repro script that needs only torch and the library.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ...frontends.aten import schemas
from ...judging.checks.calls import FunctionUnderTest
from ...judging.oracles.bound import Expected, as_tensor
from ...judging.oracles.oracle import RandomOracle
from ...judging.oracles.values import ValueOracle
from ...judging.prepared_case import PreparedCase
from ...model.faults import FaultClass, Kind
from .tensors import SHORT_LITERAL, variable_of

_EQUAL = 'assert actual == expected, f"{actual}, expected {expected}"'
# A sampler is called until it has given this many draws, within these numbers of calls.
_DRAWS = 8192
_MIN_CALLS, _MAX_CALLS = 12, 100
# The harness accepts an error outside the bound if it is within this many spreads. A spread is
# how much an element changes if the inputs are rounded once more.
_MAX_SPREADS = 8
# The defaults of `torch.testing.assert_close`, as rtol and atol.
_DEFAULT_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


class Check(NamedTuple):
    """The part of a script that depends on the fault.

    Attributes:
        returned: The expression that the script's `call` returns. Its value is `expected` with
            aten's kernel, and `actual` with the library's.
        assertion: The lines that compare those two.
        after_call: Lines between the call and the return.
        calls: If above 1, both values are the results of so many calls, stacked.
        bound: The exact values of a result, and the error that each may have.
    """

    returned: str
    assertion: tuple[str, ...]
    after_call: tuple[str, ...] = ()
    calls: int = 1
    bound: tuple[torch.Tensor, torch.Tensor] | None = None


def checks_for(
    kind: Kind, prepared: PreparedCase, under_test: FunctionUnderTest, on_aten: Callable[[str], Any]
) -> Iterator[Check]:
    """Yield the checks that may show a fault of this kind, the simplest first.

    Parameters:
        prepared: The call, with the script's own values.
        on_aten: Returns the value of an expression after the script's call of aten.
    """
    results, variables = _result_expressions(prepared), map(variable_of, prepared.call.tensors)
    # A result with no dtype is a Python number.
    tensors = [text for name, text in results.items() if prepared.result_types[name].dtype]
    shapes = [Check(f"{text}.shape", (_EQUAL,)) for text in tensors]
    if kind == Kind.WRONG_SHAPE:
        yield from shapes
    elif kind == Kind.WRONG_DTYPE:
        yield from (Check(f"{text}.dtype", (_EQUAL,)) for text in tensors)
    elif kind == Kind.STRAY_WRITE:  # each input is then a view of a padded tensor, its `_base`
        for name in variables:
            erase = f"{name}.zero_()  # what is left is the memory that the call must not write"
            yield Check(f"{name}._base.cpu()", _assert_close(0, 0), (erase,))
    elif kind == Kind.INPUT_CHANGED:
        yield from (Check(f"{x}.cpu()", _assert_close(0, 0)) for x in variables if x not in tensors)
    elif kind in (Kind.NOT_A_VIEW, Kind.OUTPUT_REUSED):
        yield from _memory_checks(kind, prepared, results)
    elif kind.fault_class is FaultClass.CRASH:
        values = _value_checks(prepared, under_test, results, on_aten)
        # The call itself fails, so any one check will do.
        yield from itertools.islice(itertools.chain(values, shapes), 1)
    elif isinstance(under_test.oracle(prepared), RandomOracle):
        yield from _sampler_checks(kind, prepared, tensors[0])
    else:
        yield from _value_checks(prepared, under_test, results, on_aten)


def _result_expressions(prepared: PreparedCase) -> dict[str, str]:
    """Return the script's expression for each result that is judged, by the result's name."""
    args, changes = prepared.call.tensors, prepared.contract.effects.changes
    changed = {prepared.changed_name(index): variable_of(args[index]) for index in changes}
    return {name: changed.get(name, name) for name in prepared.result_types}


def _memory_checks(kind: Kind, prepared: PreparedCase, results: dict[str, str]) -> Iterator[Check]:
    """Yield checks that a result shares an input's memory if, and only if, aten's does."""
    effects, args = prepared.contract.effects, prepared.call.tensors
    # `aliases` maps each result that may share an input's memory to that input's index, and `views`
    # has those that must share it.
    pairs = list(effects.views.items())
    if kind == Kind.OUTPUT_REUSED:
        new_tensors = [
            name for name in prepared.contract.result_types if name not in effects.aliases
        ]
        pairs = [
            (name, index) for name in new_tensors if name in results for index in range(len(args))
        ]
    message = 'f"the result shares memory with the input: {actual}, expected {expected}"'
    for name, index in pairs:
        operands = (results[name], variable_of(args[index]))
        same = " == ".join(f"{operand}.untyped_storage().data_ptr()" for operand in operands)
        yield Check(same, (f"assert actual == expected, {message}",))


def _assert_close(rtol: float | None = None, atol: float | None = None) -> tuple[str, ...]:
    given = "" if rtol is None else f"rtol={rtol:g}, atol={atol:g}, "
    options = f"{given}equal_nan=True, check_dtype=False"
    return (f"torch.testing.assert_close(actual, expected, {options})",)


def _value_checks(
    prepared: PreparedCase,
    under_test: FunctionUnderTest,
    results: dict[str, str],
    on_aten: Callable[[str], Any],
) -> Iterator[Check]:
    """Yield the checks of result values that a repro script could make, with tolerances.

    A result is left out if the harness compares it in slices, or if it holds indices of which
    several would be right. Elements for which any value is right are left out too, and then only
    the first few others are compared, since the script must list their indices. A result's leeway
    is the further error that the harness accepts from an algorithm that rounds differently.
    """
    if not isinstance(oracle := under_test.oracle(prepared), ValueOracle):
        return
    # Each is a result's name and what it must hold. A `piece` in it means that it covers a slice.
    bounds = list(oracle.final())
    leeways = oracle.leeways() if bounds else {}
    for name, expected in bounds:
        if expected.piece or name not in results or _has_several_right_indices(expected):
            continue
        if prepared.result_types[name].dtype is None:  # a Python number
            number, allowed = expected.values.reshape(()), expected.allowed.reshape(())
            yield from _close_to_aten(results[name], number, allowed, on_aten)
            continue
        text, values, allowed = f"{results[name]}.cpu()", expected.values, expected.allowed
        if expected.table is not None:  # the result holds indices, which must be exact
            allowed = torch.zeros_like(values)
        allowed = allowed.double().expand(values.shape)
        if name in leeways:
            allowed = allowed.maximum(_MAX_SPREADS * leeways[name].spread.nan_to_num(0.0, 0.0))
        if expected.unordered:  # any order along `dim` is right, as in an unsorted topk
            text += f".sort({expected.dim}).values"
            values, order = values.sort(expected.dim)
            allowed = allowed.gather(expected.dim, order)
        dtype = prepared.result_types[name].dtype
        is_unconstrained = _unconstrained_elements(values, allowed, dtype)
        if not is_unconstrained.any():
            yield from _close_to_aten(text, values, allowed, on_aten)
        elif kept := (~is_unconstrained).flatten().nonzero().flatten()[:SHORT_LITERAL].tolist():
            text += f".flatten()[{kept}]"
            yield from _close_to_aten(
                text, values.take(torch.tensor(kept)), allowed.flatten()[kept], on_aten
            )


def _unconstrained_elements(
    values: torch.Tensor, allowed: torch.Tensor, dtype: Any
) -> torch.Tensor:
    """Return a mask of the elements that have no one right value.

    Either their bound is infinite, or they are so near the dtype's maximum that they may overflow.
    """
    if not dtype.is_floating_point:
        return allowed.isinf()
    overflows = (values.abs() - torch.finfo(dtype).max).abs() <= allowed
    return allowed.isinf() | overflows


def _has_several_right_indices(expected: Expected) -> bool:
    """Return whether the result holds indices, and others than aten's would be right too.

    The indices point along `dim` of the values in `table`, as argmax's do. An index is right if its
    value is within `margin` of the best one, but with `first_of_ties` the first of equal values
    must be picked.
    """
    if expected.table is None or expected.margin is None:
        return False
    margin = 2 * float(expected.margin.max()) if expected.margin.numel() else 0.0
    if expected.first_of_ties and not margin:
        return False
    ordered = expected.table.double().sort(expected.dim).values
    has_two_nans = (ordered.isnan().sum(expected.dim) > 1).any()
    gaps = ordered.nan_to_num(math.nan).diff(dim=expected.dim)
    return bool(has_two_nans or (gaps <= margin).any())


def _close_to_aten(
    text: str, values: torch.Tensor, allowed: torch.Tensor, on_aten: Callable[[str], Any]
) -> Iterator[Check]:
    """Yield comparisons with aten's result that allow for the bound, and for aten's own error.

    `text` is the script's expression for the result, `values` are its exact values, and `allowed`
    is the bound of each. Nothing is yielded if aten and the exact values disagree on NaN, or if
    aten is finite where the exact value is not.
    """
    aten_result = as_tensor(returned := on_aten(text))
    aten_values, values = aten_result.double(), values.cpu().double()
    finite = aten_values.isfinite()
    if not torch.equal(aten_values.isnan(), values.isnan()) or values[finite].isinf().any():
        return
    magnitudes, needed_tolerance = (
        aten_values.abs()[finite],
        (allowed.cpu() + (aten_values - values).abs())[finite],
    )
    if not aten_result.is_floating_point():
        slack = math.floor(needed_tolerance.max()) if needed_tolerance.numel() else 0
        yield Check(text, _assert_close(0, slack) if slack else _assert_close())
        if torch.is_tensor(returned) and returned.dtype == torch.bool:
            yield Check(f"{text}.view(torch.uint8)", _assert_close())  # true must be the byte 1
        return
    rtol, atol = _DEFAULT_TOLERANCES[aten_result.dtype]
    if (needed_tolerance <= atol + rtol * magnitudes).all():
        yield Check(text, _assert_close())
    # A bound that follows each element's size needs a large rtol, and any other a large atol.
    relative = (needed_tolerance / magnitudes)[magnitudes > 0]
    typical, largest = (relative.median(), relative.max()) if relative.numel() else (0, 0)
    for rtol in dict.fromkeys(_rounded_up(min(float(x), 0.5)) for x in (2 * typical, largest, 0)):
        excess = (needed_tolerance - rtol * magnitudes).clamp(min=0)
        atol = _rounded_up(float(excess.max()) if len(excess) else 0)
        yield Check(text, _assert_close(rtol, atol), bound=(values, allowed.cpu()))


def worst_element_check(check: Check, actual: torch.Tensor) -> Check | None:
    """Return a check of the one element that is furthest outside the bound, if any is outside.

    It shows an error that is too small for `assert_close`, which has one tolerance for all elements
    and must allow for aten's error too.
    """
    if check.bound is None or not actual.numel() or actual.shape != check.bound[0].shape:
        return None
    values, allowed = (tensor.flatten() for tensor in check.bound)
    ratios = ((actual.double().flatten() - values).abs() / allowed).nan_to_num(0.0)
    if ratios[index := int(ratios.argmax())] <= 1:
        return None
    exact, limit = float(values[index]), f"{1.005 * float(allowed[index]):.3g}"
    assertion = (
        f"exact = {exact!r}  # of element {index}, computed in float64",
        f"error, atens = (abs(x.flatten()[{index}].item() - exact) for x in (actual, expected))",
        f'assert error <= {limit}, f"the error is {{error:.2g}}, and aten\'s is {{atens:.2g}}"',
    )
    return Check(check.returned, assertion)


def _rounded_up(number: float) -> float:
    """Round up to one significant digit, after adding 5% for the comparison's own rounding."""
    if number < 1e-300:
        return 1e-300 if number else 0
    unit = 10.0 ** math.floor(math.log10(number))
    return float(f"{math.ceil(1.05 * number / unit) * unit:.2g}")


def _sampler_checks(kind: Kind, prepared: PreparedCase, result: str) -> Iterator[Check]:
    """Yield tests of the pooled draws, which a correct sampler fails about once in a million.

    For `REPEATS`, the one test counts equal draws. Otherwise the draws' range is tested where it is
    known, and then their distribution against aten's.
    """
    draws = f"{result}.cpu().double().flatten()"

    calls = min(max(_DRAWS // max(prepared.elements, 1), _MIN_CALLS), _MAX_CALLS)

    def check(*assertion: str) -> Check:
        return Check(draws, assertion, calls=_MIN_CALLS if kind == Kind.REPEATS else calls)

    if kind == Kind.REPEATS:
        yield check(
            "repeats, by_chance = (x.numel() - x.unique().numel() for x in (actual, expected))",
            'assert repeats <= 4 * by_chance + 8, f"{repeats} of {actual.numel()} draws repeat"',
        )
        return
    op_name = schemas.base_name(prepared.case.op)
    if op_name in ("uniform", "rand", "rand_like"):
        named = schemas.by_name(schemas.overload(prepared.case.op), *prepared.call.described())
        ends = torch.tensor([named.get("from", 0), named.get("to", 1)], dtype=torch.float64)
        low, high = ends.to(getattr(torch, prepared.case.dtype)).tolist()
        if low < high:
            message = f'f"outside [{low:g}, {high:g}): {{outside[:4].tolist()}}"'
            yield check(
                f"outside = actual[~((actual >= {low}) & (actual < {high}))]",
                f"assert not len(outside), {message}",
            )
    if op_name == "exponential":
        yield check(
            "invalid = actual[~((actual > 0) & actual.isfinite())]",
            'assert not len(invalid), f"not positive and finite: {invalid[:4].tolist()}"',
        )
    yield check(
        "# The Kolmogorov-Smirnov distance between the samples, with room for rounding.",
        "ours, atens = (x.flatten().sort().values for x in (actual, expected))",
        "ranks = torch.arange(1, actual.numel() + 1)",
        "distance = max(",
        "    (ranks - torch.searchsorted(b, a + 0.02 * a.abs(), right=True)).max().item()",
        "    for a, b in ((ours, atens), (atens, ours))",
        ") / actual.numel()",
        "limit = (15 / actual.numel()) ** 0.5 + 0.02",
        'assert distance <= limit, f"the distance is {distance:.3f}, over {limit:.3f}"',
    )

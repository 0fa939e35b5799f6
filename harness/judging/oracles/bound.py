"""Compares a result with its expected values, element by element and for a rounding bias.

Repro scripts carry a copy of this module, so it needs only torch.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

RESULT = "result"
MIN_BIAS_SAMPLE = 64  # fewer elements cannot show a bias
_BIAS_SAMPLE = 4096  # about this many elements of a large result are tested for a bias


def label_of(name: str) -> str:
    """Return what a message calls the result of this name."""
    return "the result" if name == RESULT else name


@dataclasses.dataclass(frozen=True)
class Expected:
    """What one result, or a slice of it, must hold.

    With `values=[1.0, 2.0]` and `allowed=[0.1, inf]`, as tensors, `[1.05, 7.0]` is right and
    `[1.2, 2.0]` is wrong.
    """

    values: torch.Tensor  # in float64 or int64
    allowed: torch.Tensor  # the largest error of each element; infinite where any value is right
    piece: tuple[slice, ...] = ()  # the slice of the result; empty for all of it
    columns: tuple[int, ...] = ()  # the dims whose indices a message calls columns
    graded: bool = True  # if False, an error within `allowed` has the error ratio 0
    bias_limit: float = math.inf  # the mean error in ulps from which rounding counts as biased
    # If the result holds indices along `dim` of `table`, as argmax's does, then any index is right
    # whose value in `table` is within `margin` of the expected index's value.
    table: torch.Tensor | None = None
    margin: torch.Tensor | None = None
    dim: int = 0
    first_of_ties: bool = False  # of equal values, the first must be picked
    unordered: bool = False  # the elements may come in any order along `dim`
    # If their order along `dim` follows that of a result of indices: its name and expected values.
    paired_with: str = ""
    indices: torch.Tensor | None = None


def flatten(tree: Any, name: str = RESULT) -> dict[str, Any]:
    """Return the leaves of what a call returned, each named by its path.

    `flatten((x, {"a": y}))` is `{"result[0]": x, "result[1]['a']": y}`. Any sequence gets the names
    of a tuple, and a dataclass those of a dict, so a kernel need not use its reference's classes.
    """
    paths, _ = tree_flatten_with_path(tree, lambda node: type(node) not in (tuple, list, dict))
    leaves: dict[str, Any] = {}
    for path, leaf in paths:
        leaf_name = name + keystr(path)
        if isinstance(leaf, Mapping):
            leaves |= flatten(dict(leaf), leaf_name)
        elif dataclasses.is_dataclass(leaf):
            fields = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
            leaves |= flatten(fields, leaf_name)
        elif isinstance(leaf, tuple | list):
            leaves |= flatten(tuple(leaf), leaf_name)
        else:
            leaves[leaf_name] = leaf
    return leaves


def as_tensor(leaf: torch.Tensor | float) -> torch.Tensor:
    """Return a tensor detached, or a Python number as a tensor that holds it exactly."""
    if isinstance(leaf, torch.Tensor):
        return leaf.detach()
    return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else torch.int64)


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the spacing of `dtype` at each of the float64 `values`."""
    info = torch.finfo(dtype)
    size = values.nan_to_num(0.0, 0.0, 0.0).abs().clamp(info.tiny, info.max)
    return (size.view(torch.int64) & 0x7FF0000000000000).view(torch.float64) * info.eps


def allowance(values: torch.Tensor, slack: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `slack`, plus one ulp at `values` if `dtype` is a floating-point type."""
    return ulp(values, dtype) + slack if dtype.is_floating_point else slack


def bools_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a bool tensor as bytes, which may be neither 0 nor 1. Return any other as it is."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def error_ratios(actual: torch.Tensor, expected: Expected) -> torch.Tensor:
    """Return each element's error divided by its allowed error, so that above 1 is wrong.

    NaN and infinities must be in the same places on both sides. An infinity is also right where the
    expected value, give or take its allowed error, is past the largest finite number.

    Integers and indices get 0 if they are right, and infinity if they are not.
    """
    values, allowed = expected.values, expected.allowed
    if expected.table is not None:
        return torch.where(_valid_indices(actual.long(), expected), 0.0, torch.inf).double()
    are_integers = not (values.is_floating_point() or actual.is_floating_point())
    wide = bools_as_bytes(actual).long() if are_integers else actual.double()
    if expected.unordered:
        wide = wide.sort(expected.dim).values
        values, order = values.sort(expected.dim)
        allowed = allowed.gather(expected.dim, order)
    if are_integers:
        near = (allowed > 0) & ((wide.double() - values.double()).abs() <= allowed)
        return torch.where((wide == values) | near, 0.0, torch.inf).double()
    ratios = (wide - values).abs() / allowed
    if not ratios.numel() or not math.isfinite(ratios.max()):
        right = (wide == values) | (wide.isnan() & values.isnan()) | allowed.isinf()
        if actual.is_floating_point():
            right |= wide.isinf() & (wide.sign() * values + allowed > torch.finfo(actual.dtype).max)
        ratios = ratios.nan_to_num(torch.inf, torch.inf).masked_fill(right, 0.0)
    return ratios if expected.graded else ratios.masked_fill(ratios <= 1, 0.0)


def _valid_indices(indices: torch.Tensor, expected: Expected) -> torch.Tensor:
    """Return where an index is in range, comes only once, and picks a value that is good enough.

    That value, in `expected.table`, must equal the expected index's, or be within their margins.
    """
    table, margin, dim = expected.table, expected.margin, expected.dim
    assert table is not None and margin is not None
    shape = [-1 if d == dim else size for d, size in enumerate(table.shape)]
    wanted, actual = expected.values.reshape(shape), indices.reshape(shape)
    in_range = (actual >= 0) & (actual < table.shape[dim])
    actual = actual.masked_fill(~in_range, 0)
    ordered, order = actual.sort(dim=dim, stable=True)
    repeated = ordered.diff(dim=dim, prepend=ordered.narrow(dim, 0, 1) - 1) == 0
    distinct = ~torch.empty_like(repeated).scatter_(dim, order, repeated)
    if expected.unordered:
        wanted = wanted.gather(dim, table.gather(dim, wanted).argsort(dim))
        actual = actual.gather(dim, table.gather(dim, actual).argsort(dim))
    wanted_values, actual_values = table.gather(dim, wanted), table.gather(dim, actual)
    tied = (actual_values == wanted_values) | (actual_values.isnan() & wanted_values.isnan())
    if expected.first_of_ties:
        tied &= wanted == actual
    allowed = margin.gather(dim, wanted) + margin.gather(dim, actual)
    near = (allowed > 0) & ((actual_values - wanted_values).abs() <= allowed)
    return ((tied | near) & in_range & distinct).reshape(indices.shape)


def bias_stride(values: torch.Tensor) -> int:
    """Return the step between the flat indices from which `bias_sample` chooses."""
    return values.numel() // _BIAS_SAMPLE | 1  # odd, so that it does not keep to a few columns


def bias_sample(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the flat indices of the values on which to test for a rounding bias.

    They round to distinct normal numbers of `dtype`, and none is near halfway between two.
    """
    stride = bias_stride(values)
    sample = values.reshape(-1)[::stride]
    rounded = sample.to(dtype).double()
    kept = (sample - rounded).abs() < 0.45 * ulp(sample, dtype)
    kept &= sample.abs() >= torch.finfo(dtype).tiny
    positions = kept.nonzero()[:, 0]
    ordered, order = rounded.take(positions).sort()
    return positions[order[ordered.diff(prepend=ordered[:1] - 1) != 0]] * stride


def signed_errors(actual: torch.Tensor, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return how many ulps `actual` is from the `values`, once they are rounded to `dtype`.

    At index 0 of the result an error away from zero is positive, and at index 1 an error upwards.
    """
    errors = actual.double() - values.to(dtype).double()
    errors = (errors / ulp(values, dtype)).nan_to_num(0.0).clamp(-1.5, 1.5)
    return torch.stack([errors * values.sign(), errors])


def describe_bias(actual: torch.Tensor, expected: Expected) -> str:
    """Describe the rounding bias of a half-precision result, or return "" if it has none.

    A mean error is a bias if it is above `expected.bias_limit`, and 5.5 standard errors from zero.
    """
    is_half = actual.is_floating_point() and actual.itemsize == 2
    if not is_half or expected.bias_limit == math.inf or actual.numel() < MIN_BIAS_SAMPLE:
        return ""
    indices = bias_sample(expected.values.masked_fill(expected.allowed.isinf(), 0), actual.dtype)
    if len(indices) < MIN_BIAS_SAMPLE:
        return ""
    if expected.unordered:  # put the elements in the order of the expected ones
        ranks = expected.values.argsort(expected.dim).argsort(expected.dim)
        actual = actual.sort(expected.dim).values.gather(expected.dim, ranks)
    samples = actual.reshape(-1)[indices], expected.values.reshape(-1)[indices]
    rows = signed_errors(*samples, actual.dtype)
    directions = (("towards zero", "away from zero"), ("downwards", "upwards"))
    for errors, (negative, positive) in zip(rows, directions, strict=True):
        size = abs(mean := float(errors.mean()))
        if size > expected.bias_limit and size > 5.5 * float(errors.std()) / len(errors) ** 0.5:
            direction = positive if mean > 0 else negative
            return f"results that are biased {direction}, by {size:.2f} ulp on average"
    return ""

"""The comparison of a result with what is expected of it.

It needs only torch, since repro scripts carry a copy of it.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

RESULT = "result"
_LEAN_SAMPLE, _LEAN_LEAST = 4096, 64


@dataclasses.dataclass(frozen=True)
class Expected:
    """Of one result, or of the `piece` of it."""

    values: torch.Tensor  # float64, or int64
    allowed: torch.Tensor  # the error of each element; infinite where any value is right
    piece: tuple[slice, ...] = ()
    columns: tuple[int, ...] = ()  # the dims along a row
    graded: bool = True  # False where `allowed` is a choice of roundings, and no error to report
    lean_limit: float = math.inf  # the mean error in ulps that counts as a rounding that leans
    # For indices along `dim` of `table`: any that picks a value within `margin` is right.
    table: torch.Tensor | None = None
    margin: torch.Tensor | None = None
    dim: int = 0
    first: bool = False  # of equal values, the first must be picked
    unordered: bool = False  # along `dim`


def flatten(tree: Any, name: str = RESULT) -> dict[str, Any]:
    """The leaves of a tree of results, by name. A list is as good as a tuple."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if not isinstance(tree, Mapping | tuple | list):
        return {name: tree}
    branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {
        path: leaf
        for key, branch in branches
        for path, leaf in flatten(branch, f"{name}[{key!r}]").items()
    }


def as_tensor(leaf: Any) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach()
    return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else torch.int64)


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The spacing of `dtype` at each of the float64 `values`."""
    info = torch.finfo(dtype)
    size = values.nan_to_num(0.0, 0.0, 0.0).abs().clamp(info.tiny, info.max)
    return (size.view(torch.int64) & 0x7FF0000000000000).view(torch.float64) * info.eps


def allowance(values: torch.Tensor, slack: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`slack` and one ulp of `dtype` at `values`."""
    return ulp(values, dtype) + slack if dtype.is_floating_point else slack


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """Bools as their bytes, which may be neither 0 nor 1."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def error_ratios(actual: torch.Tensor, expected: Expected) -> torch.Tensor:
    """Each element's error over what is allowed: above 1 is wrong.

    NaN and infinities must stand in the same places on both sides, but an infinity is also right
    where the reference, give or take the allowance, is past the largest finite number.
    """
    values, allowed = expected.values, expected.allowed
    if expected.table is not None:
        return torch.where(_picks_right(actual.long(), expected), 0.0, torch.inf).double()
    if not (values.is_floating_point() or actual.is_floating_point()):
        whole = stored(actual).long()
        near = (allowed > 0) & ((whole.double() - values.double()).abs() <= allowed)
        return torch.where((whole == values) | near, 0.0, torch.inf).double()
    wide = actual.double()
    if expected.unordered:
        wide, (values, order) = wide.sort(expected.dim).values, values.sort(expected.dim)
        allowed = allowed.gather(expected.dim, order)
    ratios = (wide - values).abs() / allowed
    if not ratios.numel() or not ratios.max().isfinite():
        right = (wide == values) | (wide.isnan() & values.isnan()) | allowed.isinf()
        if actual.is_floating_point():
            right |= wide.isinf() & (wide.sign() * values + allowed > torch.finfo(actual.dtype).max)
        ratios = ratios.nan_to_num(torch.inf, torch.inf).masked_fill(right, 0.0)
    return ratios if expected.graded else ratios.masked_fill(ratios <= 1, 0.0)


def _picks_right(indices: torch.Tensor, expected: Expected) -> torch.Tensor:
    table, margin, dim = expected.table, expected.margin, expected.dim
    assert table is not None and margin is not None
    shape = [-1 if d == dim else size for d, size in enumerate(table.shape)]
    ours, theirs = expected.values.reshape(shape), indices.reshape(shape)
    inside = (theirs >= 0) & (theirs < table.shape[dim])
    theirs = theirs.masked_fill(~inside, 0)
    ordered, order = theirs.sort(dim=dim, stable=True)
    again = ordered.diff(dim=dim, prepend=ordered.narrow(dim, 0, 1) - 1) == 0
    distinct = ~torch.empty_like(again).scatter_(dim, order, again)
    if expected.unordered:
        ours, theirs = (i.gather(dim, table.gather(dim, i).argsort(dim)) for i in (ours, theirs))
    wanted, picked = table.gather(dim, ours), table.gather(dim, theirs)
    reach = margin.gather(dim, ours) + margin.gather(dim, theirs)
    tied = (picked == wanted) | (picked.isnan() & wanted.isnan())
    tied &= (ours == theirs) | (not expected.first)
    near = (reach > 0) & ((picked - wanted).abs() <= reach)
    return ((tied | near) & inside & distinct).reshape(indices.shape)


def lean_sample(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Flat indices of values that round to distinct numbers of `dtype`, and not from a tie."""
    at = torch.arange(0, values.numel(), values.numel() // _LEAN_SAMPLE | 1, device=values.device)
    sample = values.reshape(-1)[at]
    rounded = sample.to(dtype).double()
    kept = (sample - rounded).abs() < 0.45 * ulp(sample, dtype)
    kept &= sample.abs() >= torch.finfo(dtype).tiny
    ordered, order = rounded[kept].sort()
    return at[kept][order][ordered.diff(prepend=ordered[:1] - 1) != 0]


def leans(
    actual: torch.Tensor, values: torch.Tensor, dtype: torch.dtype, at: torch.Tensor
) -> torch.Tensor:
    """Errors in ulps beyond those of rounding to the nearest: away from zero, and upwards."""
    sample = values.reshape(-1)[at]
    errors = actual.reshape(-1)[at].double() - sample.to(dtype).double()
    errors = (errors / ulp(sample, dtype)).nan_to_num(0.0).clamp(-1.5, 1.5)
    return torch.stack([errors * sample.sign(), errors])


def leaning(actual: torch.Tensor, expected: Expected) -> str:
    """How the errors lean, if they do."""
    if expected.lean_limit == math.inf or actual.numel() < _LEAN_LEAST or actual.itemsize != 2:
        return ""
    at = lean_sample(expected.values.masked_fill(expected.allowed.isinf(), 0), actual.dtype)
    if len(at) < _LEAN_LEAST or not actual.is_floating_point():
        return ""
    errors = leans(actual, expected.values, actual.dtype, at)
    ways = (("towards zero", "away from zero"), ("down", "up"))
    for mean, spread, way in zip(errors.mean(1).tolist(), errors.std(1), ways, strict=True):
        if abs(mean) > max(expected.lean_limit, 5.5 * spread / math.sqrt(len(at))):
            return f"results that lean {way[mean > 0]}, by {abs(mean):.2f} ulp on average"
    return ""

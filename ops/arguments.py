"""aten's checks of arguments, with aten's kinds of exception."""

import operator
from collections.abc import Sequence

import torch

from .rowwise import DTYPES

FLOATS = frozenset(dtype for dtype in DTYPES if dtype.is_floating_point)


def one_dim(dim: int, rank: int) -> tuple[int, ...]:
    """`dim` counted from the front. A 0-d tensor takes 0 and -1, and has no dim to reduce."""
    dim, span = operator.index(dim), rank or 1
    if not -span <= dim < span:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-span}, {span - 1}], "
            f"but got {dim})"
        )
    return (dim % span,) if rank else ()


def many_dims(dims: Sequence[int], rank: int) -> tuple[int, ...]:
    wrapped = [one_dim(dim, rank) for dim in dims]
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dim appears more than once in {list(dims)}")
    return tuple(sorted(dim for found in wrapped for dim in found))


def require(op: str, dtype: torch.dtype, allowed: frozenset[torch.dtype]) -> None:
    if dtype not in allowed:
        raise NotImplementedError(f"{op} is not implemented for {dtype}")

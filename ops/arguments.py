"""Argument checks that match aten's, and raise the same types of exception."""

import operator
from collections.abc import Sequence

import torch

from .rowwise import DTYPES

FLOATS = frozenset(dtype for dtype in DTYPES if dtype.is_floating_point)


def wrap_dim(dim: int, rank: int) -> tuple[int, ...]:
    """Return `(dim,)`, with a negative `dim` counted from the end.

    A 0-d tensor accepts 0 and -1 but has no dim to reduce, so the result for it is empty.
    """
    if -rank <= (dim := operator.index(dim)) < rank:
        return (dim % rank,)
    if not rank and dim in (0, -1):
        return ()
    n_dims = rank or 1
    raise IndexError(
        f"Dimension out of range (expected to be in range of [{-n_dims}, {n_dims - 1}], "
        f"but got {dim})"
    )


def wrap_dims(dims: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return `dims` as sorted non-negative indices, and refuse duplicates."""
    wrapped = [wrap_dim(dim, rank) for dim in dims]
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dim appears more than once in {list(dims)}")
    return tuple(sorted(dim for one_or_none in wrapped for dim in one_or_none))


def require_dtype(op: str, dtype: torch.dtype, allowed: frozenset[torch.dtype]) -> None:
    if dtype not in allowed:
        raise NotImplementedError(f"{op} is not implemented for {dtype}")

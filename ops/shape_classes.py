"""The launches of one shape, resized for the others of its class, which are then not planned.

A class is of contiguous tensors whose last dims are reduced, as `rows` of `length` elements.
`plans.class_of` tells it.
"""

import operator
from collections.abc import Callable, Sequence

import torch

from .kernels import splits
from .launch import Launch
from .plans import Plan
from .scheduling import LEADING, Schedule

# What differs within a class, in the order in which `resize` works it out.
_VARYING = ("tiles", "splits", "steps", "chunks", "inners", "length", "reciprocal")
_ROW_STRIDES = ("x_inner", "y_inner", "out_inner")

# Rows and their length; their launches, and the elements of scratch that those need.
Sized = tuple[int, int, Sequence[Launch], int]


def _picker(launch: Launch, first_length: int) -> Callable[..., tuple[object, ...]]:
    """It picks a launch's arguments from those that vary, followed by this one's."""
    build, _, fixed = launch
    names = build.kernel.arg_names[LEADING:]
    meanings = {} if "inners" in names else {"rows": "inners"}
    meanings |= {"steps": "chunks"} if build.kernel is splits.finished else {}

    def place(at: int, name: str) -> int:
        is_length = name in _ROW_STRIDES and fixed[at] == first_length
        name = "length" if is_length else meanings.get(name, name)
        return _VARYING.index(name) if name in _VARYING else len(_VARYING) + at

    return operator.itemgetter(*(place(at, name) for at, name in enumerate(names)))


class ShapeClass:
    def __init__(
        self,
        schedule: Schedule,
        plan: Plan,
        sizes: tuple[int, int],
        peels: bool,
        dtype: torch.dtype,
    ) -> None:
        """`schedule` carries out `plan`, which is not pipelined, on the rows of `sizes`."""
        self._first, *self._later = ((*each, _picker(each, sizes[1])) for each in schedule[0])
        self._plan = plan.block_rows, plan.block_cols, plan.splits, 8 if peels else 1
        self.scratch_dtype = dtype
        self.last: Sized = (*sizes, *schedule)

    def resize(self, rows: int, length: int) -> Sized:
        """The planner's arithmetic again, in far less time; `-(-a // b)` is `cdiv`."""
        block_rows, block_cols, most_shares, vector = self._plan
        tiles, chunks = -(-rows // block_rows), -((length % vector - length) // block_cols)
        shares = most_shares if most_shares < chunks else chunks
        varying = (tiles, shares, -(-chunks // shares), chunks, rows, length, -(-(2**32) // length))
        build, _, fixed, pick = self._first
        launches, scratch = [(build, tiles * shares, pick(varying + fixed))], 0
        for build, programs, fixed, pick in self._later:  # split rows have one number in a class
            programs = tiles * chunks if build.kernel is splits.finished else programs
            launches.append((build, programs, pick(varying + fixed)))
            scratch = tiles * (1 + shares) * 2 * block_rows
        self.last = sized = (rows, length, launches, scratch)
        return sized

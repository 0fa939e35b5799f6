"""The launches of one shape, resized for the others of its class, which are then not planned.

A class is of contiguous tensors whose last dims are reduced, as `rows` of `length` elements.
`plans.class_of` tells it. A `Signature` holds the classes of one op, dtype and alignment.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch

from .kernels import splits
from .launch import Launch
from .plans import Plan, class_of
from .rows import Strides, contiguous_strides
from .scheduling import LEADING

# What differs within a class, in the order in which `resized` works it out.
_VARYING = ("tiles", "splits", "steps", "chunks", "inners", "length", "reciprocal")
_ROW_STRIDES = ("x_inner", "y_inner", "out_inner")
_MOST_CLASSES = 4096

# All that a call needs besides its tensors: the result's shape and strides, the launches, and the
# elements and dtype of their scratch.
Call = tuple[tuple[int, ...], Strides, Sequence[Launch], int, torch.dtype]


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
    def __init__(self, call: Call, plan: Plan, length: int, peels: bool) -> None:
        """`call` carries out `plan`, which is not pipelined, on rows of `length`."""
        *_, launches, _, self.scratch_dtype = call
        self.first, *self.later = ((*each, _picker(each, length)) for each in launches)
        self.sizes = plan.block_rows, plan.block_cols, plan.splits, 8 if peels else 1


_classes: dict[tuple["Signature", object], ShapeClass] = {}


@functools.lru_cache(maxsize=4096)
def _strides_of(trailing: tuple[int, ...]) -> Strides:
    return contiguous_strides((1, *trailing))


class Signature:
    """The calls on contiguous tensors that differ in nothing but their shape."""

    def __init__(self, dims: tuple[int, ...], reduces: bool, keepdim: bool) -> None:
        self._first_dim, self._reduces = dims[0] if dims else 0, reduces
        self._rank = self._first_dim + len(dims)  # at which the last dims are the reduced ones
        self._kept = (1,) * (len(dims) * keepdim)
        self.last: tuple[Sequence[int] | None, Call | None] = None, None

    def keep(self, shape: Sequence[int], call: Call, plan: Plan, peels: bool) -> None:
        """Let `call` serve the other shapes of its class."""
        rows, length = math.prod(shape[: self._first_dim]), math.prod(shape[self._first_dim :])
        if len(shape) == self._rank and (own := class_of(rows, length, self._reduces)):
            if len(_classes) >= _MOST_CLASSES:
                _classes.clear()
            _classes[self, own] = ShapeClass(call, plan, length, peels)

    def resized(self, shape: Sequence[int], size: int) -> Call | None:
        """The planner's arithmetic again, in far less time; `-(-a // b)` is `cdiv`."""
        shape, first = tuple(shape), self._first_dim
        if len(shape) != self._rank or not (size and shape):
            return None
        length = shape[first] if first + 1 == self._rank else math.prod(shape[first:])
        rows = size // length
        if (known := _classes.get((self, class_of(rows, length, self._reduces)))) is None:
            return None
        block_rows, block_cols, most_shares, vector = known.sizes
        tiles, chunks = -(-rows // block_rows), -((length % vector - length) // block_cols)
        shares = most_shares if most_shares < chunks else chunks
        varying = (tiles, shares, -(-chunks // shares), chunks, rows, length, -(-(2**32) // length))
        build, _, fixed, pick = known.first
        launches, scratch = [(build, tiles * shares, pick(varying + fixed))], 0
        for build, programs, fixed, pick in known.later:  # split rows have one number in a class
            programs = tiles * chunks if build.kernel is splits.finished else programs
            launches.append((build, programs, pick(varying + fixed)))
            scratch = tiles * (1 + shares) * 2 * block_rows
        out_shape = shape[:first] + self._kept if self._reduces else shape
        out_strides = out_shape and _strides_of(out_shape[1:])
        return out_shape, out_strides, launches, scratch, known.scratch_dtype

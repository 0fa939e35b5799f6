"""Reuses the launches of one shape for similar shapes, which then need no planning.

This applies to contiguous tensors whose last dims are reduced. Shapes are in one class if they get
the same plan and the same compiled kernels, as (100, 1000) and (120, 900) do; only a few integer
arguments differ. `plans.shape_class_of` computes the class.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch

from .kernels import splits
from .launch import Launch
from .plans import LaunchPlan, shape_class_of
from .rows import Strides, contiguous_strides
from .scheduling import TENSOR_ARGUMENTS

# The values that differ within a class, in the order in which `resized` computes them.
# `reciprocal` is 2^32 / n_cols rounded up, with which a kernel divides by multiplying.
_VARYING = ("n_tiles", "n_splits", "n_steps", "column_blocks", "n_inner", "n_cols", "reciprocal")
_ROW_STRIDES = ("stride_x_inner", "stride_y_inner", "stride_o_inner")
_MAX_CLASSES = 4096

# All that a call needs besides its tensors: the result's shape and strides, the launches, and the
# size and dtype of their scratch buffer. A `Launch` is a compiled kernel (its `build`), its number
# of programs, and its arguments other than tensors.
PreparedCall = tuple[tuple[int, ...], Strides, Sequence[Launch], int, torch.dtype]


def _argument_picker(launch: Launch, planned_length: int) -> Callable[..., tuple[object, ...]]:
    """Return a function that picks a resized launch's arguments out of one tuple.

    That tuple is the new `_VARYING` values, followed by the arguments of `launch`, which was
    planned for rows of `planned_length`.
    """
    build, _, scalars = launch
    names = build.kernel.arg_names[TENSOR_ARGUMENTS:]
    indices = []
    for position, name in enumerate(names):
        if name in _ROW_STRIDES and scalars[position] == planned_length:
            name = "n_cols"
        elif name == "n_rows" and "n_inner" not in names:
            name = "n_inner"
        elif name == "n_steps" and build.kernel is splits.finished:
            name = "column_blocks"
        indices.append(_VARYING.index(name) if name in _VARYING else len(_VARYING) + position)
    return operator.itemgetter(*indices)


class ShapeClass:
    """The launches of one planned shape, each with a function that picks its resized arguments."""

    def __init__(self, call: PreparedCall, plan: LaunchPlan, length: int, peels: bool) -> None:
        """Keep the launches of `call`, which carries out `plan` on rows of `length`.

        The plan must not have the pipelined schedule. With `peels`, the kernel loads a row's
        unaligned ends separately, and its blocks cover only a multiple of 8 elements.
        """
        *_, launches, _, self.scratch_dtype = call
        self.first, *self.later = (
            (*launch, _argument_picker(launch, length)) for launch in launches
        )
        self.sizes = plan.block_rows, plan.block_cols, plan.splits, 8 if peels else 1


_classes: dict[tuple["CallFamily", object], ShapeClass] = {}


@functools.lru_cache(maxsize=4096)
def _strides_of(trailing: tuple[int, ...]) -> Strides:
    """Return the strides of a contiguous tensor with these sizes after its first dim."""
    return contiguous_strides((1, *trailing))


class CallFamily:
    """The calls of one op on contiguous tensors that differ in nothing but their shape."""

    def __init__(
        self, dims: tuple[int, ...], reduces: bool, keepdim: bool, is_on_only_gpu: bool
    ) -> None:
        self.is_on_only_gpu = is_on_only_gpu  # If so, a call need not ask which device is current.
        self._first_dim, self._reduces = dims[0] if dims else 0, reduces
        self._rank = self._first_dim + len(dims)  # the rank at which `dims` are the last dims
        self._kept_dims = (1,) * (len(dims) * keepdim)
        # The previous call's shape and launches, which `rowwise.apply` tries first.
        self.last: tuple[Sequence[int] | None, PreparedCall | None] = None, None

    def add_class(
        self, shape: Sequence[int], call: PreparedCall, plan: LaunchPlan, peels: bool
    ) -> None:
        """Let `call`, which was planned for `shape`, serve the other shapes of its class."""
        rows, length = math.prod(shape[: self._first_dim]), math.prod(shape[self._first_dim :])
        if len(shape) == self._rank and (class_key := shape_class_of(rows, length, self._reduces)):
            if len(_classes) >= _MAX_CLASSES:
                _classes.clear()
            _classes[self, class_key] = ShapeClass(call, plan, length, peels)

    def resized(self, shape: Sequence[int], numel: int) -> PreparedCall | None:
        """Return the call for `shape`, or None if no shape of its class has been planned.

        This repeats the planner's arithmetic inline, for speed. `-(-a // b)` is `cdiv(a, b)`.
        """
        shape, first_dim = tuple(shape), self._first_dim
        if len(shape) != self._rank or not (numel and shape):
            return None
        length = shape[first_dim] if first_dim + 1 == self._rank else math.prod(shape[first_dim:])
        rows = numel // length
        shape_class = _classes.get((self, shape_class_of(rows, length, self._reduces)))
        if shape_class is None:
            return None
        block_rows, block_cols, max_splits, vector = shape_class.sizes
        tiles, column_blocks = -(-rows // block_rows), -((length % vector - length) // block_cols)
        n_splits = max_splits if max_splits < column_blocks else column_blocks
        varying = (
            tiles,
            n_splits,
            -(-column_blocks // n_splits),
            column_blocks,
            rows,
            length,
            -(-(2**32) // length),
        )
        build, _, scalars, pick = shape_class.first
        launches, scratch = [(build, tiles * n_splits, pick(varying + scalars))], 0
        # Only split rows have later launches: `splits.merged` merges the splits' statistics, and
        # `splits.finished` makes the second pass.
        # Split rows have the same row count throughout a class, so `merged` keeps its grid.
        for build, programs, scalars, pick in shape_class.later:
            programs = tiles * column_blocks if build.kernel is splits.finished else programs
            launches.append((build, programs, pick(varying + scalars)))
            scratch = tiles * (1 + n_splits) * 2 * block_rows
        out_shape = shape[:first_dim] + self._kept_dims if self._reduces else shape
        out_strides = out_shape and _strides_of(out_shape[1:])
        return out_shape, out_strides, launches, scratch, shape_class.scratch_dtype

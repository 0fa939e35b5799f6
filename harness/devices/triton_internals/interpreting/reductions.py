"""Reductions and scans as a GPU does them: in a tree, and with their own combining function."""

import ast
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import ReduceOps, ScanOps

from ..patching import patch
from .kernel_trace import syntax_tree_of
from .numerics import block_of


def _needs_scalars(operation: Any) -> bool:
    """Return whether the combining function branches, and so takes one element at a time."""
    return _has_a_branch(operation.combine_fn.fn)


@functools.cache
def _has_a_branch(function: Callable[..., Any], callers: tuple[object, ...] = ()) -> bool:
    """Return whether the function has an `if`, or calls a function of the user's that has one."""
    nodes = list(ast.walk(syntax_tree_of(function)))
    called = (_jit_function(node.func, function) for node in nodes if isinstance(node, ast.Call))
    return any(isinstance(node, ast.If | ast.IfExp) for node in nodes) or any(
        _has_a_branch(helper, (*callers, function))
        for helper in called
        if helper and helper not in callers and not helper.__module__.startswith("triton.")
    )


def _jit_function(name: ast.expr, caller: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return the Python function behind a name such as `helpers.larger`, if it has `triton.jit`."""
    first, *attributes = ast.unparse(name).split(".")
    named = caller.__globals__.get(first)
    for attribute in [*attributes, "fn"]:
        named = getattr(named, attribute, None)
    return named if inspect.isfunction(named) else None


def _combined(
    operation: Any, inputs: Any, lefts: Sequence[np.ndarray], rights: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Apply the combining function of a reduction or a scan to whole arrays of left and right."""
    dtypes = [tensor.dtype for tensor in inputs] * 2
    # `rewrite` gives the Python function that the interpreter runs, and `block_of` wraps an array
    # as a `tl.tensor`.
    merged = operation.combine_fn.rewrite()(*map(block_of, [*lefts, *rights], dtypes))
    results = merged if isinstance(merged, tuple | tl.tuple) else [merged]
    return [np.broadcast_to(result.handle.data, lefts[0].shape) for result in results]


def install() -> None:
    """Patch reductions and scans wherever NumPy's result or speed differs much from a GPU's."""

    def reduce_in_a_tree(self: Any, inputs: Any) -> Any:
        """Combine the two halves of the axis again and again, until one element is left."""
        if _needs_scalars(self):
            return reduce_one_by_one(self, inputs)
        arrays = [np.asarray(tensor.handle.data) for tensor in inputs]
        rank, axis = arrays[0].ndim, self.axis or 0
        arrays = [np.moveaxis(a.ravel() if self.axis is None else a, axis, 0) for a in arrays]
        while len(arrays[0]) > 1:
            half = len(arrays[0]) // 2  # as in a warp's shuffles
            arrays = _combined(self, inputs, [a[:half] for a in arrays], [a[half:] for a in arrays])
        results = [array[0] for array in arrays]
        if self.keep_dims:
            axes = tuple(range(rank)) if self.axis is None else axis
            results = [np.expand_dims(result, axes) for result in results]
        return [self.to_tensor(r, t.dtype) for r, t in zip(results, inputs, strict=True)]

    def reduce(self: Any, inputs: Any) -> Any:
        """Reduce by NumPy where that gives a GPU's result, and otherwise in a tree.

        NumPy adds float16 in float32, lacks bfloat16, and takes NaN for the greatest value.
        """
        data = inputs[0].handle.data
        # A reduction with a second input, such as argmax, picks an index.
        picks_among_nan = len(inputs) > 1 and data.dtype.kind == "f" and np.isnan(data).any()
        if picks_among_nan or inputs[0].dtype in (tl.bfloat16, tl.float16):
            return reduce_in_a_tree(self, inputs)
        return reduce_by_numpy(self, inputs)

    def scan_by_doubling(self: Any, inputs: Any) -> Any:
        """Scan in log2(n) steps, each of which combines elements twice as far apart."""
        if _needs_scalars(self):
            return scan_one_by_one(self, inputs)
        arrays = [np.moveaxis(tensor.handle.data, self.axis, 0) for tensor in inputs]
        distance = 1
        while distance < len(arrays[0]):
            # Rolled, since a block's size must stay a power of 2.
            merged = _combined(self, inputs, [np.roll(a, distance, 0) for a in arrays], arrays)
            pairs = zip(arrays, merged, strict=True)
            arrays = [np.concatenate([old[:distance], new[distance:]]) for old, new in pairs]
            distance *= 2
        results = (np.moveaxis(array, 0, self.axis) for array in arrays)
        return [self.to_tensor(r, t.dtype) for r, t in zip(results, inputs, strict=True)]

    def min_max(self: Any, input: Any, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
        """Drop NaN, as a GPU does. The interpreter of Triton 3.4 keeps it."""
        ignoring_nan = {np.max: np.fmax.reduce, np.min: np.fmin.reduce}.get(
            val_reduce_op, val_reduce_op
        )
        return extreme_by_numpy(self, input, ignoring_nan, idx_reduce_op)

    def support_bfloat16(name: str) -> None:
        """Make the scan `name` use `scan_by_doubling` for bfloat16, which NumPy lacks."""

        def scan(self: Any, input: Any) -> Any:
            numpy_has_dtype = input.dtype != tl.bfloat16
            return (
                scan_by_numpy(self, input) if numpy_has_dtype else scan_by_doubling(self, [input])
            )

        scan_by_numpy = patch(ScanOps, name, scan, "input")

    # `patch` returns the method that it replaces, so the names below are Triton's own versions. Its
    # last arguments are the parameters that the original must start with.
    support_bfloat16("cumsum")
    support_bfloat16("cumprod")
    extreme_by_numpy = patch(ReduceOps, "min_max", min_max, "input", "val_reduce_op")
    reduce_one_by_one = patch(ReduceOps, "generic_reduce", reduce_in_a_tree, "input")
    reduce_by_numpy = patch(ReduceOps, "apply_impl", reduce, "input")
    scan_one_by_one = patch(ScanOps, "generic_scan", scan_by_doubling, "input")

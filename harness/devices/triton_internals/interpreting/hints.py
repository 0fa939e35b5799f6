"""`tl.multiple_of`, `tl.max_contiguous` and `tl.max_constancy`, checked against the actual values.

The compiler trusts these hints, and turns neighbouring lanes into one aligned vector access. Many
correct kernels give a false one for lanes whose results they never store, as a matmul does that
wraps its row offsets. So a false hint is not a fault by itself. The values are instead made what
the hint says that they are, and the case fails if that reaches the result.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from ..patching import patch
from .state import STATE
from .tape import users_lines

_WIDEST_VECTOR = 16  # in elements or bytes; no access relies on more than that
# Takes values whose last axis is the hinted one, the hint, and the step between neighbours.
Promise = Callable[[np.ndarray, int, int], np.ndarray]


def _as_multiples(values: np.ndarray, multiple: int, step: int) -> np.ndarray:
    """The hint is about the first value of each run of consecutive ones."""
    starts_run = np.ones(values.shape, bool)
    starts_run[..., 1:] = np.diff(values) != step
    run_start = np.maximum.accumulate(np.where(starts_run, np.arange(values.shape[-1]), 0), -1)
    return values - np.take_along_axis(values, run_start, -1) % multiple


def _as_contiguous(values: np.ndarray, length: int, step: int) -> np.ndarray:
    length = math.gcd(length, values.shape[-1])
    groups = values.reshape(*values.shape[:-1], -1, length)
    return (groups[..., :1] + step * np.arange(length)).reshape(values.shape)


def _as_constant(values: np.ndarray, length: int, step: int) -> np.ndarray:
    return _as_contiguous(values, length, 0)


def _axes_that_matter(values: np.ndarray, promise: Promise, step: int) -> list[int]:
    """A tile is read in vectors along the axis on which it is consecutive, if it has one."""
    axes = list(range(values.ndim))
    if promise is not _as_multiples or values.ndim == 1:
        return axes
    return [axis for axis in axes if (np.diff(values, axis=axis) == step).any()] or axes


def _trusting(name: str, promise: Promise) -> Callable[..., Any]:
    def hint(input: Any, values: Any) -> Any:
        is_tensor = isinstance(input, tl.tensor)
        if not (is_tensor and STATE.trusts_hints and input.handle.data.dtype.kind in "iu"):
            return input
        sizes = [int(size) for size in (values if hasattr(values, "__len__") else [values])]
        is_pointer, handle = input.dtype.is_ptr(), input.handle
        step = max(input.dtype.element_ty.primitive_bitwidth // 8, 1) if is_pointer else 1
        promised = actual = handle.data.astype(np.int64)
        for axis in _axes_that_matter(actual, promise, step):
            size = math.gcd(sizes[axis], _WIDEST_VECTOR)
            promised = promise(promised.swapaxes(axis, -1), size, step).swapaxes(axis, -1)
        if (false := promised != actual).any():
            if not STATE.false_hint:
                lane = int(false.argmax())
                shown = "an address" if is_pointer else f"the value {actual.flat[lane]}"
                hinted = sizes[0] if len(sizes) == 1 else sizes
                where = f" in lane {lane}" if actual.size > 1 else ""
                STATE.false_hint = f"tl.{name}(..., {hinted}) is false of {shown}{where}"
                STATE.false_hint_at = next(users_lines(sys._getframe()))
            # The compiler marks the value itself, whether or not the hint's result is used.
            handle.data = promised.astype(handle.data.dtype)
        return input

    return hint


def install() -> None:
    """Call this once the interpreter has patched the language."""
    promises = {
        "multiple_of": _as_multiples,
        "max_contiguous": _as_contiguous,
        "max_constancy": _as_constant,
    }
    for name, promise in promises.items():
        hint = _trusting(name, promise)
        for language in (tl, tl.core):
            setattr(language, name, hint)
    # A GPU never checks an assumption, and `stride > 0` is false of an expanded tensor.
    patch(InterpreterBuilder, "create_assume", lambda self, condition: None)

"""`tl.multiple_of`, `tl.max_contiguous` and `tl.max_constancy`, checked against the actual values.

The compiler trusts these hints, and turns neighbouring lanes into one aligned vector access. Many
correct kernels give a false one for lanes whose results they never store, as a matmul does that
wraps its row offsets. So a false hint is not a bug by itself. Instead the interpreter changes the
values so that the hint is true of them, and the check fails if that changes the result.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .kernel_trace import Line, users_lines
from .scoped import Scoped

_WIDEST_VECTOR = 16  # in elements or bytes; no access relies on more than that
# A function that changes values so that a hint is true of them. It takes values whose last axis is
# the hinted one, the hint's number, and the step between neighbouring elements.
MakeTrue = Callable[[np.ndarray, int, int], np.ndarray]


@dataclass
class Hints(Scoped):
    """Says whether values are changed to fit their hints, and holds the first false hint."""

    current: ClassVar["Hints"]

    are_trusted: bool = True  # if not, the values stay as they are
    false_hint: str = ""  # such as "tl.multiple_of(..., 16) is false of the value 3"
    false_hint_line: Line | None = None


Hints.current = Hints()


def _as_multiples(values: np.ndarray, multiple: int, step: int) -> np.ndarray:
    """Shift each run of consecutive values down, so that it starts at a multiple of `multiple`."""
    starts_run = np.ones(values.shape, bool)
    starts_run[..., 1:] = np.diff(values) != step
    run_start = np.maximum.accumulate(np.where(starts_run, np.arange(values.shape[-1]), 0), -1)
    return values - np.take_along_axis(values, run_start, -1) % multiple


def _as_contiguous(values: np.ndarray, length: int, step: int) -> np.ndarray:
    """Make each group of `length` values count up from its first value by `step`."""
    length = math.gcd(length, values.shape[-1])
    groups = values.reshape(*values.shape[:-1], -1, length)
    return (groups[..., :1] + step * np.arange(length)).reshape(values.shape)


def _as_constant(values: np.ndarray, length: int, step: int) -> np.ndarray:
    """Make each group of `length` values equal to its first value."""
    return _as_contiguous(values, length, 0)


def _axes_that_matter(values: np.ndarray, make_true: MakeTrue, step: int) -> list[int]:
    """Return the axes on which the compiler relies on the hint.

    That is every axis, except for `tl.multiple_of` on a tile that is consecutive along some axes.
    Such a tile is read in vectors along those, so the hint matters only there.
    """
    axes = list(range(values.ndim))
    if make_true is not _as_multiples or values.ndim == 1:
        return axes
    return [axis for axis in axes if (np.diff(values, axis=axis) == step).any()] or axes


def _trusting_hint(name: str, make_true: MakeTrue) -> Callable[..., Any]:
    """Return a replacement for `tl.<name>` that makes the hint true by applying `make_true`."""
    import triton.language as tl

    def hint(input: Any, values: Any) -> Any:
        """Change the input's values to what the hint promises, and record a false hint."""
        hints, is_tensor = Hints.current, isinstance(input, tl.tensor)
        if not (is_tensor and hints.are_trusted and input.handle.data.dtype.kind in "iu"):
            return input
        sizes = [int(size) for size in (values if hasattr(values, "__len__") else [values])]
        is_pointer, handle = input.dtype.is_ptr(), input.handle
        # Neighbouring pointers differ by an element's bytes, and neighbouring integers by 1.
        step = max(input.dtype.element_ty.primitive_bitwidth // 8, 1) if is_pointer else 1
        promised = actual = handle.data.astype(np.int64)
        for axis in _axes_that_matter(actual, make_true, step):
            size = math.gcd(sizes[axis], _WIDEST_VECTOR)
            promised = make_true(promised.swapaxes(axis, -1), size, step).swapaxes(axis, -1)
        if (is_false := promised != actual).any():
            if not hints.false_hint:
                lane = int(is_false.argmax())
                shown = "an address" if is_pointer else f"the value {actual.flat[lane]}"
                hinted = sizes[0] if len(sizes) == 1 else sizes
                where = f" in lane {lane}" if actual.size > 1 else ""
                hints.false_hint = f"tl.{name}(..., {hinted}) is false of {shown}{where}"
                hints.false_hint_line = next(users_lines(sys._getframe()))
            # The compiler marks the value itself, whether or not the hint's result is used.
            handle.data = promised.astype(handle.data.dtype)
        return input

    return hint


def install() -> None:
    """Replace the three hints. Call this after the interpreter has patched the language."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    from ..patching import patch

    hint_functions = {
        "multiple_of": _as_multiples,
        "max_contiguous": _as_contiguous,
        "max_constancy": _as_constant,
    }
    for name, make_true in hint_functions.items():
        hint = _trusting_hint(name, make_true)
        for language in (tl, tl.core):
            setattr(language, name, hint)
    # A GPU never checks an assumption, and `stride > 0` is false of an expanded tensor.
    patch(InterpreterBuilder, "create_assume", lambda self, condition: None)

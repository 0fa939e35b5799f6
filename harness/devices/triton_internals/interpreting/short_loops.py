"""Running only the first and the last steps of a long loop, since the offsets are largest there.

A pointer or an integer that the loop moves by the same amount in each step is moved on over the
steps that are left out, so that the last step sees what it would see in the whole loop.

A variable's exact value is what it would hold if 32-bit integers did not overflow.
"""

import linecache
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from .exact_integers import exact_data, with_exact
from .kernel_trace import Line
from .scalars import scalar

_FIRST_STEPS = 2  # they show by how much each variable moves


def _integers_in(frame: FrameType) -> dict[str, Any]:
    """Return the frame's variables that hold pointers, or integers of at least 32 bits."""
    return {
        name: value
        for name, value in frame.f_locals.items()
        if isinstance(value, tl.tensor)
        and isinstance(value.handle, TensorHandle)  # a block pointer has another handle
        and value.handle.data.dtype.kind in "iu"
        and value.handle.data.itemsize >= 4
    }


def _assignment_line(frame: FrameType, name: str) -> Line | None:
    """Return the first line of the frame's running loop that assigns a variable."""
    file, assigns = frame.f_code.co_filename, re.compile(rf"\s*{name}\s*[-+]?=[^=]")
    lines = enumerate(linecache.getlines(file)[frame.f_lineno :], frame.f_lineno + 1)
    return next((Line(file, n, frame.f_code.co_name) for n, x in lines if assigns.match(x)), None)


def _advance_variables(frame: FrameType, history: list[dict[str, Any]], steps: int) -> None:
    """Advance each variable that changes by a constant amount, as if `steps` more steps had run.

    `history` holds the frame's variables before the loop and after each of its first two steps.
    """
    for name in set(history[0]).intersection(*history):
        handles = [variables[name].handle for variables in history]
        first, second, third = (exact_data(handle).astype(np.int64) for handle in handles)
        if first.shape == third.shape and (third - second == second - first).all():
            exact, last = third + steps * (third - second), handles[-1]
            moved = TensorHandle(exact.astype(last.data.dtype), last.dtype)
            if last.dtype.scalar.is_ptr():  # it is as far from its exact value as it was
                exact = moved.data.copy()
                moved.data += last.data - exact_data(last)
            if (third != second).any():
                history[-1][name].handle = with_exact(
                    moved, exact, last, line=_assignment_line(frame, name)
                )


def short_loop(bounds: list[Any], dtype: Any, frame: FrameType) -> Iterator[Any]:
    """Yield the first two values of a loop's variable, and then its last value.

    `bounds` are the loop's start, end and step. Before the last value, the other variables of
    `frame`, the kernel's frame, are advanced over the steps that are left out.
    """
    handles = [bound.handle for bound in bounds]
    values = range(*(int(exact_data(handle).item()) for handle in handles))

    def variable(value: int) -> Any:
        # The variable may wrap in `dtype`, so `with_exact` attaches the true value to it.
        tensor = scalar(value, dtype)
        with_exact(tensor.handle, np.array([value]), *handles)
        return tensor

    history = [_integers_in(frame)]
    for value in values[:_FIRST_STEPS]:
        yield variable(value)
        history.append(_integers_in(frame))
    if len(values) > _FIRST_STEPS:
        _advance_variables(frame, history, len(values) - _FIRST_STEPS - 1)
        yield variable(values[-1])

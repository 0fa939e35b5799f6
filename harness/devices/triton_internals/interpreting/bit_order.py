"""Imitating a GPU's order of work in the interpreter, for checks that compare results bitwise.

A GPU runs programs in any order, and the interpreter always in one. A GPU sums a matrix product in
steps of 16 whatever its tile, whereas NumPy's order follows the shape of the tile.
"""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from ..patching import wrapped
from .errors import NeedsGpuError
from .kernel_trace import Line, users_lines
from .program_choice import Index, ProgramChoice

_DOT_STEP = 16  # elements of the reduced dimension that `tl.dot` adds in one step
# A program that polls one address more often than this is waiting for another program.
_MAX_POLLS = 300
# A maximum or a bitwise op is left out, since it has the same result in any order.
_ORDER_DEPENDENT_ATOMICS = ("FADD", "ADD", "XCHG")


def _dot_in_steps(original: Callable[..., Any], a: Any, b: Any, total: Any, *rest: Any) -> Any:
    """Return `total + a @ b`, added up in slices of K. Each slice is exact and then rounded once.

    An accumulator that is not float32 is left to `original`, the interpreter's own `tl.dot`.
    """
    if total.dtype.scalar != tl.float32:
        return original(a, b, total, *rest)
    for start in range(0, a.data.shape[-1], _DOT_STEP):
        step = slice(start, start + _DOT_STEP)
        operands = (
            TensorHandle(a.data[..., step], a.dtype),
            TensorHandle(b.data[..., step, :], b.dtype),
        )
        exact = original(*operands, TensorHandle(total.data.astype(np.float64), tl.float64), *rest)
        total = TensorHandle(exact.data.astype(np.float32), tl.float32)
    return total


@contextlib.contextmanager
def as_a_gpu_orders(is_reversed: bool = False) -> Iterator[dict[Line, bool]]:
    """Sum `tl.dot` as a GPU does, and optionally run each launch's programs from last to first.

    Yield a dict that collects the source lines of the atomics whose order can matter, each with
    whether it adds floats.
    """
    atomics: dict[Line, bool] = {}
    polls = collections.Counter[int]()

    def backwards(grid: Index, tensors: Mapping[str, Any]) -> Iterator[Index]:
        for index in itertools.product(*(range(size)[::-1] for size in grid)):
            polls.clear()
            yield index

    def note_poll(ptrs: TensorHandle) -> None:
        """Count an atomic or a volatile load. In reverse order, give up on a program that waits."""
        polls[address := int(ptrs.data.flat[0])] += 1
        if is_reversed and polls[address] > _MAX_POLLS:
            raise NeedsGpuError("its programs wait for each other, so their order cannot change")

    def read_modify_write(original: Callable[..., Any], op: Any, ptrs: Any, *rest: Any) -> Any:
        if op.name in _ORDER_DEPENDENT_ATOMICS:
            atomics.setdefault(next(users_lines(sys._getframe())), op.name == "FADD")
        note_poll(ptrs)
        return original(op, ptrs, *rest)

    def compare_and_swap(original: Callable[..., Any], ptrs: Any, *rest: Any) -> Any:
        atomics.setdefault(next(users_lines(sys._getframe())), False)
        note_poll(ptrs)
        return original(ptrs, *rest)

    def load(original: Callable[..., Any], ptrs: Any, *rest: Any, **kwargs: Any) -> Any:
        if kwargs.get("is_volatile", rest[-1:] == (True,)):
            note_poll(ptrs)
        return original(ptrs, *rest, **kwargs)

    wrappers: dict[str, Callable[..., Any]] = {
        "create_dot": _dot_in_steps,
        "create_atomic_rmw": read_modify_write,
        "create_atomic_cas": compare_and_swap,
        "create_masked_load": load,
    }
    with (
        wrapped(interpreter.interpreter_builder, wrappers),
        ProgramChoice(backwards) if is_reversed else contextlib.nullcontext(),
    ):
        yield atomics

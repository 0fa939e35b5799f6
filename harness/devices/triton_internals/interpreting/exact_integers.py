"""Following what 32-bit integers would hold if they did not overflow.

A value whose arithmetic has wrapped round carries its exact value as well, and so does everything
that is computed from it, down to the addresses and the mask of a load or a store. Wrapping is not a
bug by itself: hashes do so on purpose, and masked lanes may hold anything.

A handle is the interpreter's `TensorHandle`, a NumPy array with a Triton dtype.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from ..patching import wrapped
from .kernel_trace import Line, users_lines

_EXACT = "exact"  # the key in a handle's `attr`
_MAY_WRAP = ("add", "sub", "mul", "shl")
_COMPARISONS = [f"icmp{sign}{order}" for sign in "SU" for order in ("LT", "LE", "GT", "GE")]
# These operations do not overflow, but pass an operand's exact value on to their result.
_PASS_ON = (
    *("sdiv", "udiv", "srem", "urem", "ashr", "lshr", "and", "or", "xor"),
    *("minsi", "minui", "maxsi", "maxui", "select", "icmpEQ", "icmpNE", *_COMPARISONS),
    *("splat", "broadcast", "expand_dims", "reshape", "trans", "addptr"),
)


class Exact(NamedTuple):
    """What a value would be in 64-bit arithmetic, and the source lines in which it wrapped.

    `wraps` gives each line its largest result as a multiple of the limit (2^31, or 2^32 if
    unsigned), as in `{line: 2.25}`.
    """

    data: np.ndarray
    wraps: Mapping[Line, float]


def exact_of(handle: Any) -> Exact | None:
    """Return the exact value, or None if nothing that led to the value has wrapped."""
    return handle.attr.get(_EXACT) if isinstance(handle, TensorHandle) else None


def exact_data(handle: Any) -> np.ndarray:
    """Return a handle's values as they would be if nothing had wrapped."""
    return exact.data if (exact := exact_of(handle)) else handle.data


def with_exact(
    handle: TensorHandle, data: np.ndarray, *operands: Any, line: Line | None = None
) -> TensorHandle:
    """Attach `data` to `handle` as its exact value if the two differ, and return `handle`.

    `operands` are what it was computed from, and it takes over the lines in which they wrapped. If
    none has wrapped, `data` counts only if it exceeds 32 bits. That new overflow is blamed on
    `line`, or else on the user's line that is running.
    """
    exact_operands = [exact for operand in operands if (exact := exact_of(operand))]
    wraps = {line: excess for exact in exact_operands for line, excess in exact.wraps.items()}
    if not exact_operands:
        limit = 2**32 if handle.data.dtype.kind == "u" else 2**31
        if (peak := int(np.abs(data).max())) < limit:
            return handle
        wraps = {line or next(users_lines(sys._getframe())): peak / limit}
    if (data != handle.data).any():
        handle.attr[_EXACT] = Exact(data, wraps)
    return handle


def _widened(operand: Any) -> Any:
    """Return an operand with its exact value, as int64 if it is an integer."""
    if not isinstance(operand, TensorHandle):
        return operand
    if operand.dtype.scalar.is_ptr() or operand.data.dtype == bool:
        return TensorHandle(exact_data(operand), operand.dtype)
    return TensorHandle(exact_data(operand).astype(np.int64), tl.int64)


def _operation_with_exact(
    may_wrap: bool, original: Callable[..., Any], *operands: Any
) -> TensorHandle:
    """Return `original(*operands)`, with its exact value if 64 bits would give another result.

    `may_wrap` says whether the operation itself can overflow, as an addition can.
    """
    result = original(*operands)
    if result.dtype.scalar.is_floating():
        return result
    if (may_wrap and result.data.itemsize == 4) or any(map(exact_of, operands)):
        return with_exact(result, original(*map(_widened, operands)).data, *operands)
    return result


def _cast_with_exact(
    original: Callable[..., Any], source: TensorHandle, *rest: Any
) -> TensorHandle:
    """Cast an integer, and keep its exact value if the result has 32 bits or more.

    A cast to fewer bits is taken to drop the high bits on purpose.
    """
    result = original(source, *rest)
    is_narrowed = result.data.itemsize < source.data.itemsize
    if result.data.itemsize >= 4 and (is_narrowed or exact_of(source)):
        return with_exact(result, exact_data(source).astype(np.int64), source)
    return result


def _block_addresses(original: Callable[..., Any], block: Any, *rest: Any) -> Any:
    """Return a block pointer's or a descriptor's addresses and mask.

    If its base address has wrapped, the addresses carry exact values, shifted by the base's error.
    """
    addresses, mask = original(block, *rest)
    if base := exact_of(block.base):
        with_exact(addresses, addresses.data + (base.data - block.base.data), block.base)
    return addresses, mask


@contextlib.contextmanager
def following_exact_values() -> Iterator[None]:
    """Make the interpreter's integers carry their exact values inside the block."""
    wrappers: dict[str, Callable[..., Any]] = {
        f"create_{name}": functools.partial(_operation_with_exact, name in _MAY_WRAP)
        for name in (*_MAY_WRAP, *_PASS_ON)
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            wrapped(
                interpreter.interpreter_builder, {**wrappers, "create_int_cast": _cast_with_exact}
            )
        )
        for name in ("BlockPointerHandle", "TensorDescHandle"):
            if block_class := getattr(interpreter, name, None):
                stack.enter_context(
                    wrapped(block_class, {"materialize_pointers": _block_addresses})
                )
        yield

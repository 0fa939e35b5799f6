"""Loads and stores of large tiles as NumPy gathers and scatters.

Triton's interpreter copies a tile one element at a time, which takes about four times as long.
"""

import contextlib
import functools
import types
from typing import Any

import numpy as np
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ..patching import patch

_MIN_LANES = 256  # for a smaller tile, Triton's own loop is as fast


@functools.cache
def _address_space(dtype: np.dtype) -> np.ndarray:
    """Return a view of this process's memory, in which element `i` lies at address `i + 1`.

    The view starts at address 1 because NumPy takes 0 to mean that there is no memory.
    """
    view = {"shape": (2**56,), "strides": (1,), "typestr": dtype.str, "data": (1, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__={"version": 3, **view}))


def _indices(ptrs: TensorHandle, active: np.ndarray) -> np.ndarray:
    """Return the index in the address space of each active lane, in the order of the lanes."""
    return ptrs.data[active].astype(np.int64, copy=False) - 1


def install() -> None:
    """Patch the interpreter. An address beyond 2^56 is left to Triton, which crashes on it.

    Triton's own code also handles small tiles, and any load without an `other` of the loaded dtype.
    """

    def load(self: Any, ptrs: Any, mask: Any, other: Any, *rest: Any, **kwargs: Any) -> Any:
        element = ptrs.get_element_ty()
        dtype = interpreter._get_np_dtype(element)
        if ptrs.data.size >= _MIN_LANES and other is not None and other.data.dtype == dtype:
            with contextlib.suppress(IndexError):
                loaded = other.data.copy()
                loaded[mask.data] = _address_space(loaded.dtype)[_indices(ptrs, mask.data)]
                return TensorHandle(loaded, element)
        return plain_load(self, ptrs, mask, other, *rest, **kwargs)

    def store(self: Any, ptrs: Any, value: Any, mask: Any, *rest: Any, **kwargs: Any) -> None:
        if ptrs.data.size >= _MIN_LANES:
            with contextlib.suppress(IndexError):
                _address_space(value.data.dtype)[_indices(ptrs, mask.data)] = value.data[mask.data]
                return
        plain_store(self, ptrs, value, mask, *rest, **kwargs)

    plain_load = patch(InterpreterBuilder, "create_masked_load", load, "ptrs", "mask", "other")
    plain_store = patch(InterpreterBuilder, "create_masked_store", store, "ptrs", "value", "mask")

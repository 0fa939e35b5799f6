"""A launch's scalar arguments, with the types that the compiler gives them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter, jit

from ..patching import patch

# The types that a scalar parameter's annotation may name, in Triton's short spelling.
_ANNOTATED = {
    "fp16",
    "fp32",
    "fp64",
    "u1",
    *(f"{s}{n}" for s in "iu" for n in (8, 16, 32, 64)),
}


def scalar(value: float, dtype: Any) -> Any:
    """Wrap a Python number as a Triton scalar of `dtype`."""
    data = np.array([value]).astype(interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _long_dtype_name(short: str) -> str:
    """Return Triton's long name for a dtype: "int32" for "i32", and "fp16" as it is."""
    return {"i": f"int{short[1:]}", "u": f"uint{short[1:]}"}.get(short[0], short)


def annotated(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return, as scalars, the numbers whose parameter names a type, as `eps: tl.float64` does."""
    return {
        name: scalar(arguments[name], dtype)
        for name, dtype in _annotated_dtypes(function).items()
        if isinstance(arguments.get(name), int | float)
    }


@functools.lru_cache(1024)
def _annotated_dtypes(function: Callable[..., Any]) -> dict[str, Any]:
    types = {name: jit._normalize_ty(given) for name, given in function.__annotations__.items()}
    return {
        name: tl.int1 if short == "u1" else tl.dtype(_long_dtype_name(short))
        for name, short in types.items()
        if short in _ANNOTATED
    }


def install() -> None:
    """Give scalar arguments the compiler's types.

    The interpreter leaves a float as a Python number, stores a bool as an int32, and stores an
    integer between 2^31 and 2^32 as a uint32.
    """

    def typed(value: Any) -> Any:
        if isinstance(value, bool | float):
            return scalar(value, tl.int1 if isinstance(value, bool) else tl.float32)
        if type(value) is int and abs(value) < 2**31:  # most are, so skip `convert`
            return scalar(value, tl.int32)
        if isinstance(value, int) and 2**31 <= value < 2**32:
            # `convert`, the interpreter's own, gives the right type, but an array of uint32.
            return scalar(value, convert(value).dtype)
        return convert(value)

    convert = patch(interpreter, "_implicit_cvt", typed, "arg")

"""A launch's scalar arguments, with the types that the compiler gives them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter, jit

_ANNOTATED = {
    "fp16",
    "fp32",
    "fp64",
    "u1",
    "i1",
    *(f"{s}{n}" for s in "iu" for n in (8, 16, 32, 64)),
}


def _scalar(value: float, dtype: Any) -> Any:
    data = np.array([value]).astype(interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def annotated(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers among `arguments` whose parameter names a type, as `eps: tl.float64` does."""
    types = {name: jit._normalize_ty(given) for name, given in function.__annotations__.items()}
    return {
        name: _scalar(value, tl.str_to_ty(types[name], None))
        for name, value in arguments.items()
        if isinstance(value, int | float) and types.get(name) in _ANNOTATED
    }


def install() -> None:
    """The interpreter leaves a float a Python number, and gives a bool an int32's bytes."""
    convert = interpreter._implicit_cvt

    def typed(value: Any) -> Any:
        if isinstance(value, bool | float):
            return _scalar(value, tl.int1 if isinstance(value, bool) else tl.float32)
        return convert(value)

    interpreter._implicit_cvt = typed

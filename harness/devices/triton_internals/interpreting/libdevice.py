"""NumPy versions of libdevice's common functions, which the interpreter lacks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from .errors import NeedsGpuError
from .kernel_trace import KernelTrace
from .numerics import block_of, flush_subnormals, saturating_cast, to_bfloat16, unrounded_fma, widen
from .running_launch import RunningLaunch


def _divided(rounding: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a / b`, rounded towards zero (`rz`), down (`rd`) or up (`ru`)."""
    nearest, precise = a / b, a.astype(np.longdouble) / b
    towards = {"rz": 0.0, "rd": -math.inf, "ru": math.inf}[rounding]
    is_past_by_rounding = {
        "rz": abs(nearest) > abs(precise),
        "rd": nearest > precise,
        "ru": nearest < precise,
    }
    is_past = is_past_by_rounding[rounding]
    return np.where(is_past, np.nextafter(nearest, nearest.dtype.type(towards)), nearest)


def _rounded_away(x: np.ndarray) -> np.ndarray:
    """Round to the nearest whole number, with halves going away from zero."""
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10")},
    **{name: getattr(np, name) for name in ("log1p", "sqrt", "tanh", "sin", "cos", "rint")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "isnan", "isinf", "abs")},
    **{"fast_expf": np.exp, "fast_logf": np.log, "fast_log2f": np.log2, "pow": np.power},
    **{
        "fast_dividef": np.divide,
        "div_rn": np.divide,
        "rsqrt": lambda x: 1 / np.sqrt(flush_subnormals(x)),
    },
    **{"exp10": lambda x: 10**x, "rcp_rn": np.reciprocal, "fma": unrounded_fma},
    **{"erf": np.vectorize(math.erf), "signbit": np.signbit, "finitef": np.isfinite},
    **{name: getattr(np, name) for name in ("tan", "sinh", "cosh", "trunc", "fmod", "hypot")},
    **{name: getattr(np, name) for name in ("cbrt", "copysign", "ldexp", "nextafter")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{"isfinited": np.isfinite, "nearbyint": np.rint, "sqrt_rn": np.sqrt},
    **{"erfc": np.vectorize(math.erfc, otypes=[float]), "fast_tanhf": np.tanh},
    **{
        "round": _rounded_away,
        "llround": lambda x: saturating_cast(_rounded_away(x), tl.int64).data,
    },
    **{"llrint": lambda x: saturating_cast(np.rint(x), tl.int64).data},
    **{f"div_{rounding}": functools.partial(_divided, rounding) for rounding in ("rz", "rd", "ru")},
}


_RESULT_TYPES = {"llrint": tl.int64, "llround": tl.int64, "signbit": tl.int32}


def install() -> None:
    """Replace every function of libdevice. One that has no NumPy version raises NeedsGpuError."""

    def emulated(name: str) -> Callable[..., Any]:
        """Return the replacement for `libdevice.<name>`."""

        def call(*args: Any, **_: Any) -> Any:
            if KernelTrace.current:
                return KernelTrace.current.record(name, lambda: computed(args), args)
            return computed(args)

        def computed(args: Any) -> Any:
            """Apply the NumPy function, and give the result the dtype that libdevice gives."""
            if name not in _LIBDEVICE:
                raise NeedsGpuError(f"the interpreter has no libdevice.{name}")
            tensors = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
            if any(x.dtype in (tl.float16, tl.bfloat16) for x in tensors):
                # The compiler may refuse these dtypes, so it is asked after the launch.
                RunningLaunch.current.gave_libdevice_half_precision = True
            # `widen` converts bfloat16 and float8, which NumPy lacks, to float32.
            result = _LIBDEVICE[name](*(widen(tensor.handle).data for tensor in tensors))
            dtype = _RESULT_TYPES.get(name) or (
                tl.int1 if result.dtype == bool else tensors[0].dtype
            )
            if dtype == tl.bfloat16:
                result = to_bfloat16(result).data
            result = result.astype(interpreter._get_np_dtype(dtype))
            if any(tensor.type.is_block() for tensor in tensors):
                return block_of(result, dtype)
            return tl.tensor(TensorHandle(result, dtype), dtype)

        return call

    for module in (libdevice, cuda_libdevice):
        for name, member in list(vars(module).items()):
            if callable(member) and getattr(member, "__module__", None) == module.__name__:
                call = emulated(name)
                call.__module__, call.__name__ = module.__name__, name
                setattr(module, name, call)

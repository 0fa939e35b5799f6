"""Arithmetic as a card does it: bfloat16 that rounds, a maximum that drops NaN, libdevice."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ...vendors.facts import Vendor
from ..patching import patch
from .state import STATE, NeedsCardError


def _divided(way: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Rounded towards zero, down or up: `rz`, `rd` or `ru`."""
    nearest, wide = a / b, a.astype(np.longdouble) / b
    towards = {"rz": 0.0, "rd": -math.inf, "ru": math.inf}[way]
    is_past = {"rz": abs(nearest) > abs(wide), "rd": nearest > wide, "ru": nearest < wide}[way]
    return np.where(is_past, np.nextafter(nearest, nearest.dtype.type(towards)), nearest)


_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10")},
    **{name: getattr(np, name) for name in ("log1p", "sqrt", "tanh", "sin", "cos", "rint")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "isnan", "isinf", "abs")},
    **{"fast_expf": np.exp, "fast_logf": np.log, "fast_log2f": np.log2, "pow": np.power},
    **{"fast_dividef": np.divide, "div_rn": np.divide, "rsqrt": lambda x: 1 / np.sqrt(x)},
    **{"exp10": lambda x: 10**x, "rcp_rn": np.reciprocal, "fma": lambda a, b, c: a * b + c},
    **{"erf": np.vectorize(math.erf), "signbit": np.signbit, "finitef": np.isfinite},
    **{name: getattr(np, name) for name in ("tan", "sinh", "cosh", "trunc", "fmod", "hypot")},
    **{name: getattr(np, name) for name in ("cbrt", "copysign", "ldexp", "nextafter")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{"isfinited": np.isfinite, "nearbyint": np.rint, "sqrt_rn": np.sqrt},
    **{"erfc": np.vectorize(math.erfc, otypes=[float]), "fast_tanhf": np.tanh},
    **{f"div_{way}": functools.partial(_divided, way) for way in ("rz", "rd", "ru")},
}
_FLOAT8S = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_END_VALUES = (0, -1, 2**31 - 1, -(2**31))


def install(vendor: Vendor) -> None:
    _patch_bfloat16()
    _patch_float8()
    if vendor.has_tf32:
        _multiply_in_tf32()
    builder = InterpreterBuilder
    patch(builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
    patch(builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
    _reduce_as_tree()
    _provide_libdevice()
    _plant_extremes()


def _widen(handle: TensorHandle) -> TensorHandle:
    """To float32, from a dtype that NumPy lacks."""
    if float8 := _FLOAT8S.get(handle.dtype.scalar.name):
        return TensorHandle(torch.tensor(handle.data).view(float8).float().numpy(), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(data: np.ndarray) -> TensorHandle:
    """To bfloat16, rounding to the nearest even."""
    data = np.asarray(data, dtype=np.float32)
    bits = data.view(np.uint32)
    rounded = np.where(np.isnan(data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _saturated(data: np.ndarray, to: Any) -> TensorHandle:
    """A card converts a float to at least 16 bits, and stops at their ends; NumPy wraps."""
    whole = np.iinfo(f"{'' if to.is_int_signed() else 'u'}int{max(to.primitive_bitwidth, 16)}")
    wide = np.nan_to_num(np.asarray(data, np.float64))
    inside = np.clip(wide, whole.min, np.nextafter(whole.max + 1.0, 0)).astype(whole.dtype)
    ends = np.where(wide >= whole.max + 1.0, whole.dtype.type(whole.max), inside)
    return TensorHandle(ends.astype(interpreter._get_np_dtype(to)), to)


def _patch_bfloat16() -> None:
    """The interpreter keeps bfloat16 as uint16: it truncates, and does integer arithmetic."""
    builder = InterpreterBuilder

    def cast_impl(self: Any, source: TensorHandle, to: Any) -> TensorHandle:
        wide = _widen(source)
        if wide.dtype.scalar.is_floating() and to.scalar.is_int() and to.scalar != tl.int1:
            return _saturated(wide.data, to.scalar)
        return _narrow(wide.data) if to.scalar == tl.bfloat16 else cast(self, wide, to)

    def binary_op(self: Any, a: TensorHandle, b: TensorHandle, op: Any) -> TensorHandle:
        if a.dtype.scalar != tl.bfloat16:
            return binary(self, a, b, op)
        result = op(_widen(a).data, _widen(b).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else _narrow(result)

    def unary_op(self: Any, a: TensorHandle, op: Any) -> TensorHandle:
        return _narrow(op(_widen(a).data)) if a.dtype.scalar == tl.bfloat16 else unary(self, a, op)

    def create_fma(self: Any, *operands: TensorHandle) -> TensorHandle:
        result = fma(self, *map(_widen, operands))
        return _narrow(result.data) if operands[2].dtype.scalar == tl.bfloat16 else result

    def create_dot(self: Any, a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
        return dot(self, _widen(a), _widen(b), *rest)

    cast = patch(builder, "cast_impl", cast_impl, "src", "dst_type")
    binary = patch(builder, "binary_op", binary_op, "lhs", "rhs", "op")
    unary = patch(builder, "unary_op", unary_op, "arg", "op")
    fma = patch(builder, "create_fma", create_fma, "x", "y", "z")
    dot = patch(builder, "create_dot", create_dot, "a", "b")
    builder.get_bf16 = lambda self, value: _narrow(np.array([value]))
    builder.create_fneg = lambda self, a: self.unary_op(a, np.negative)


def _patch_float8() -> None:
    """The interpreter's conversions round ties up, lose carries, and know no NaN or overflow."""

    def fp_to_fp(self: Any, source: TensorHandle, to: Any, rounding: Any) -> TensorHandle:
        float8 = _FLOAT8S.get(to.scalar.name)
        if source.dtype.scalar.name in _FLOAT8S and not float8:
            return self.cast_impl(source, to)
        if not float8 or "RTZ" in str(rounding):
            return convert(self, source, to, rounding)
        largest = torch.finfo(float8).max  # a card saturates
        values = torch.tensor(_widen(source).data).float().clamp(-largest, largest)
        return TensorHandle(values.to(float8).view(torch.uint8).numpy(), to.scalar)

    convert = patch(InterpreterBuilder, "create_fp_to_fp", fp_to_fp, "src", "dst_type")


def _multiply_in_tf32() -> None:
    def cut(x: TensorHandle) -> TensorHandle:
        bits = np.ascontiguousarray(x.data).view(np.uint32) & np.uint32(0xFFFFE000)
        return TensorHandle(bits.view(np.float32), x.dtype)

    def create_dot(self: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        if a.dtype.scalar == tl.float32 and str(precision).endswith(".TF32"):
            a, b = cut(a), cut(b)
        return dot(self, a, b, total, precision, *rest)

    dot = patch(InterpreterBuilder, "create_dot", create_dot, "a", "b", "d", "input_precision")


def _tensor(data: np.ndarray, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _reduce_as_tree() -> None:
    """A reduction with the user's own function: half against half, not an element at a time."""

    def generic_reduce(self: Any, inputs: Any) -> Any:
        if "if " in inspect.getsource(self.combine_fn.fn):  # a branch needs scalars
            return one_by_one(self, inputs)
        arrays = [np.asarray(tensor.handle.data) for tensor in inputs]
        rank, axis = arrays[0].ndim, self.axis or 0
        arrays = [np.moveaxis(a.ravel() if self.axis is None else a, axis, 0) for a in arrays]
        while len(arrays[0]) > 1:
            halves = [
                _tensor(array[side::2], tensor.dtype)
                for side in (0, 1)
                for array, tensor in zip(arrays, inputs, strict=True)
            ]
            merged = self.combine_fn.rewrite()(*halves)
            arrays = [t.handle.data for t in (merged if isinstance(merged, tuple) else [merged])]
        results = [array[0] for array in arrays]
        if self.keep_dims:
            axes = tuple(range(rank)) if self.axis is None else axis
            results = [np.expand_dims(result, axes) for result in results]
        return [self.to_tensor(r, t.dtype) for r, t in zip(results, inputs, strict=True)]

    def apply_impl(self: Any, inputs: Any) -> Any:
        narrow = inputs[0].dtype == tl.bfloat16
        return generic_reduce(self, inputs) if narrow else dispatch(self, inputs)

    one_by_one = patch(interpreter.ReduceOps, "generic_reduce", generic_reduce, "input")
    dispatch = patch(interpreter.ReduceOps, "apply_impl", apply_impl, "input")


def _provide_libdevice() -> None:
    def emulated(name: str) -> Callable[..., Any]:
        def call(*args: Any, **_: Any) -> Any:
            return (
                STATE.tape.recorded(name, lambda: computed(args), args)
                if STATE.tape
                else computed(args)
            )

        def computed(args: Any) -> Any:
            if name not in _LIBDEVICE:
                raise NeedsCardError(f"the interpreter has no libdevice.{name}")
            tensors = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
            STATE.doubted |= any(x.dtype in (tl.float16, tl.bfloat16) for x in tensors)
            result = _LIBDEVICE[name](*(_widen(tensor.handle).data for tensor in tensors))
            dtype = tl.int1 if result.dtype == bool else tensors[0].dtype
            if dtype == tl.bfloat16:
                result = _narrow(result).data
            result = result.astype(interpreter._get_np_dtype(dtype))
            if any(tensor.type.is_block() for tensor in tensors):
                return _tensor(result, dtype)
            return tl.tensor(TensorHandle(result, dtype), dtype)

        return call

    for module in (libdevice, cuda_libdevice):
        for name, member in list(vars(module).items()):
            if callable(member) and getattr(member, "__module__", None) == module.__name__:
                call = emulated(name)
                call.__module__, call.__name__ = module.__name__, name
                setattr(module, name, call)


def _plant_extremes() -> None:
    """On request, `tl.philox` and all that is built on it give the end values of a word."""

    def philox_impl(*args: Any, **kwargs: Any) -> Any:
        words = rounds(*args, **kwargs)
        for word in words if STATE.takes_extremes() else ():
            data = word.handle.data = word.handle.data.copy()
            data.flat[: len(_END_VALUES)] = np.array(_END_VALUES).astype(data.dtype)
        return words

    rounds = patch(tl.random, "philox_impl", philox_impl)

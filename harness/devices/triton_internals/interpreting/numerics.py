"""Arithmetic as a GPU does it: bfloat16 that rounds, a maximum that drops NaN, tf32."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ....model.faults import HALF_ACCUMULATOR, TF32
from ...vendors.facts import Vendor
from ..patching import patch
from ..precisions import PrecisionLog
from .forced_draws import ForcedDraws
from .kernel_trace import FLOAT8S

_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
# All zeros, all ones, and the largest and least int32.
_EXTREME_WORDS = (0, -1, 2**31 - 1, -(2**31))


def install(vendor: Vendor) -> None:
    """Patch the interpreter's arithmetic to give the results that the GPU of `vendor` gives."""
    _patch_bfloat16()
    _patch_float8()
    _add_bf16x3_dot()
    if vendor.has_tf32:
        _add_tf32_dot()
    if vendor.target[0] == "cuda":
        _use_nvidias_approximations()
    _patch_min_and_max()
    _patch_integers()
    _force_extreme_draws()
    _note_sums_in_half()


def widen(handle: TensorHandle) -> TensorHandle:
    """Convert bfloat16 and float8, which NumPy lacks, to float32. Other dtypes stay as they are."""
    if float8 := FLOAT8S.get(handle.dtype.scalar.name):
        return TensorHandle(torch.tensor(handle.data).view(float8).float().numpy(), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def to_bfloat16(data: np.ndarray) -> TensorHandle:
    """Convert to bfloat16, rounding to the nearest value and ties to even."""
    data = np.asarray(data, dtype=np.float32)
    bits = data.view(np.uint32)
    rounded = np.where(np.isnan(data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def saturating_cast(data: np.ndarray, to: Any) -> TensorHandle:
    """Convert floats to the integer dtype `to` as a GPU does.

    A GPU converts to at least 16 bits and clamps to that range, whereas NumPy wraps. NaN becomes 0,
    except that it sets only the top bit in 64 bits, and in 32 bits if it is a float64.
    """
    target = np.iinfo(f"{'' if to.is_int_signed() else 'u'}int{max(to.primitive_bitwidth, 16)}")
    wide = np.nan_to_num(np.asarray(data, np.float64))
    inside = np.clip(wide, target.min, np.nextafter(target.max + 1.0, 0)).astype(target.dtype)
    clamped = np.where(wide >= target.max + 1.0, target.dtype.type(target.max), inside)
    nan_gives_top_bit = target.bits == 64 or (target.bits == 32 and data.dtype == np.float64)
    if nan_gives_top_bit:
        clamped = np.where(
            np.isnan(data), np.array(-(2 ** (target.bits - 1))).astype(target.dtype), clamped
        )
    return TensorHandle(clamped.astype(interpreter._get_np_dtype(to)), to)


def unrounded_fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Return `a * b + c` in a wider dtype, so that the caller can round it only once."""
    return a.astype(np.longdouble if c.dtype == np.float64 else np.float64) * b + c


def _patch_bfloat16() -> None:
    """Compute bfloat16 in float32 and round. The interpreter would compute on its uint16 bits."""
    builder = InterpreterBuilder

    def cast_impl(self: Any, source: TensorHandle, to: Any) -> TensorHandle:
        wide = widen(source)
        if wide.dtype.scalar.is_floating() and to.scalar.is_int() and to.scalar != tl.int1:
            return saturating_cast(wide.data, to.scalar)
        return to_bfloat16(wide.data) if to.scalar == tl.bfloat16 else cast(self, wide, to)

    def binary_op(self: Any, a: TensorHandle, b: TensorHandle, op: Any) -> TensorHandle:
        if op in _COMPARISONS:  # the interpreter gives their results the type of the operands
            return TensorHandle(op(widen(a).data, widen(b).data), tl.int1)
        if a.dtype.scalar != tl.bfloat16:
            return binary(self, a, b, op)
        return to_bfloat16(op(widen(a).data, widen(b).data))

    def unary_op(self: Any, a: TensorHandle, op: Any) -> TensorHandle:
        return (
            to_bfloat16(op(widen(a).data)) if a.dtype.scalar == tl.bfloat16 else unary(self, a, op)
        )

    def create_fma(self: Any, *operands: TensorHandle) -> TensorHandle:
        """Multiply and add with one rounding, as a fused multiply-add does."""
        dtype = operands[2].dtype.scalar
        a, b, c = (widen(operand).data for operand in operands)
        exact = unrounded_fma(a, b, c)
        return (
            to_bfloat16(exact)
            if dtype == tl.bfloat16
            else TensorHandle(exact.astype(c.dtype), dtype)
        )

    def create_dot(self: Any, a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
        return dot(self, widen(a), widen(b), *rest)

    cast = patch(builder, "cast_impl", cast_impl, "src", "dst_type")
    binary = patch(builder, "binary_op", binary_op, "lhs", "rhs", "op")
    unary = patch(builder, "unary_op", unary_op, "arg", "op")
    patch(builder, "create_fma", create_fma, "x", "y", "z")
    dot = patch(builder, "create_dot", create_dot, "a", "b")
    builder.get_bf16 = lambda self, value: to_bfloat16(np.array([value]))
    builder.create_fneg = lambda self, a: self.unary_op(a, np.negative)


def _towards_zero(exact: TensorHandle, nearest: TensorHandle) -> TensorHandle:
    """Return `exact` rounded towards zero, given the 16-bit float that is `nearest` to it."""
    is_past = abs(widen(nearest).data) > abs(widen(exact).data)
    bits = nearest.data.view(np.uint16) - is_past.astype(np.uint16)
    return TensorHandle(bits.view(nearest.data.dtype), nearest.dtype)


def _patch_float8() -> None:
    """Convert float8 through torch. The interpreter mishandles ties, carries, NaN and overflow."""

    def fp_to_fp(self: Any, source: TensorHandle, to: Any, rounding: Any) -> TensorHandle:
        """Convert between float dtypes, with a GPU's rounding and saturation."""
        float8 = FLOAT8S.get(to.scalar.name)
        if source.dtype.scalar.name in FLOAT8S and not float8:
            return self.cast_impl(source, to)
        if "RTZ" in str(rounding) and to.scalar in (tl.float16, tl.bfloat16):
            return _towards_zero(source, self.cast_impl(source, to))
        if not float8 or "RTZ" in str(rounding):
            return convert(self, source, to, rounding)
        largest = torch.finfo(float8).max  # a GPU saturates
        values = torch.tensor(widen(source).data).float().clamp(-largest, largest)
        return TensorHandle(values.to(float8).view(torch.uint8).numpy(), to.scalar)

    convert = patch(InterpreterBuilder, "create_fp_to_fp", fp_to_fp, "src", "dst_type")


def flush_subnormals(data: np.ndarray) -> np.ndarray:
    """Return float32 values with each subnormal made zero, and other dtypes as they are."""
    if data.dtype != np.float32:
        return data
    return np.where(abs(data) < np.finfo(np.float32).tiny, data * np.float32(0), data)


def _use_nvidias_approximations() -> None:
    """Imitate NVIDIA's fast float32 instructions: subnormals are zero, and `exp` uses `exp2`."""

    def exp(x: np.ndarray) -> np.ndarray:
        return np.exp2(x * np.float32(math.log2(math.e))) if x.dtype == np.float32 else np.exp(x)

    functions: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "exp": exp,
        "exp2": lambda x: flush_subnormals(np.exp2(x)),
        "sqrt": lambda x: np.sqrt(flush_subnormals(x)),
        "rsqrt": lambda x: 1 / np.sqrt(flush_subnormals(x)),
        "floor": lambda x: np.floor(flush_subnormals(x)),
        "ceil": lambda x: np.ceil(flush_subnormals(x)),
    }

    def remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(np.isinf(b), a, np.fmod(a, b))

    for name, function in functions.items():
        patch(InterpreterBuilder, f"create_{name}", lambda self, x, f=function: self.unary_op(x, f))
    patch(InterpreterBuilder, "create_frem", lambda self, a, b: self.binary_op(a, b, remainder))


def _patch_min_and_max() -> None:
    """Make maximum, minimum and clamp drop NaN unless told otherwise, and order -0 below 0."""

    def with_signed_zeros(pick: Any, join_bits: Any) -> Callable[..., TensorHandle]:
        """Return an op that applies `pick`, but `join_bits` to equal operands such as 0 and -0."""

        def picked(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            bits = f"u{a.itemsize}"
            return np.where(a == b, join_bits(a.view(bits), b.view(bits)).view(a.dtype), pick(a, b))

        return lambda self, a, b: self.binary_op(a, b, picked)

    for name, pick, join_bits in (
        ("maxnumf", np.fmax, np.bitwise_and),
        ("maximumf", np.maximum, np.bitwise_and),
        ("minnumf", np.fmin, np.bitwise_or),
        ("minimumf", np.minimum, np.bitwise_or),
    ):
        patch(InterpreterBuilder, f"create_{name}", with_signed_zeros(pick, join_bits))

    def create_clampf(self: Any, x: Any, low: Any, high: Any, propagate_nan: Any) -> TensorHandle:
        if propagate_nan == tl.PropagateNan.ALL:
            return self.create_minimumf(self.create_maximumf(x, low), high)
        return self.create_minnumf(self.create_maxnumf(x, low), high)

    patch(InterpreterBuilder, "create_clampf", create_clampf, "arg", "lo", "hi")


def _patch_integers() -> None:
    """Fix integer ops. NumPy adds bools with `or`, and sign-extends the factors of `umulhi`."""

    def wrap_on_bools(name: str) -> None:
        """Make the addition or subtraction `name` wrap round on bools, where it is `xor`."""

        def operation(self: Any, a: TensorHandle, b: TensorHandle) -> TensorHandle:
            return self.create_xor(a, b) if a.data.dtype == bool else original(self, a, b)

        original = patch(InterpreterBuilder, name, operation, "lhs", "rhs")

    def create_umulhi(self: Any, a: TensorHandle, b: TensorHandle) -> TensorHandle:
        unsigned = (TensorHandle(x.data.view(f"u{x.data.itemsize}"), x.dtype) for x in (a, b))
        return TensorHandle(umulhi(self, *unsigned).data.view(a.data.dtype), a.dtype.scalar)

    def get_all_ones_value(self: Any, dtype: Any) -> TensorHandle:
        return TensorHandle(np.array([-1]).astype(interpreter._get_np_dtype(dtype)), dtype.scalar)

    def create_histogram(self: Any, values: Any, bins: int, mask: Any = None) -> TensorHandle:
        """Count the values in each bin, and leave out those outside every bin."""
        counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
        counts = np.bincount(values.data[counted], minlength=bins)
        return TensorHandle(counts.astype(np.int32), tl.int32)

    patch(InterpreterBuilder, "create_histogram", create_histogram, "data", "bins")
    wrap_on_bools("create_add")
    wrap_on_bools("create_sub")
    umulhi = patch(InterpreterBuilder, "create_umulhi", create_umulhi, "lhs", "rhs")
    patch(InterpreterBuilder, "get_all_ones_value", get_all_ones_value)


def _add_tf32_dot() -> None:
    """Make `tl.dot` cut float32 operands to tf32 where its precision says so, as by default."""

    def to_tf32(x: TensorHandle) -> TensorHandle:
        """Truncate float32 to tf32, which keeps 10 bits of the mantissa."""
        bits = np.ascontiguousarray(x.data).view(np.uint32) & np.uint32(0xFFFFE000)
        return TensorHandle(bits.view(np.float32), x.dtype)

    def create_dot(self: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        if a.dtype.scalar == tl.float32 and str(precision).endswith(".TF32"):
            PrecisionLog.current.seen.add(TF32)
            a, b = to_tf32(a), to_tf32(b)
        return dot(self, a, b, total, precision, *rest)

    dot = patch(InterpreterBuilder, "create_dot", create_dot, "a", "b", "d", "input_precision")


def _note_sums_in_half() -> None:
    """Tell `PrecisionLog` of additions in half precision, and of values rounded to it and back."""

    def is_half(handle: TensorHandle) -> bool:
        return handle.dtype.scalar.name in ("fp16", "bf16")

    def report_half_operand(name: str, operand: int) -> None:
        """Make the operation `name` log it when its argument at index `operand` is half."""

        def operation(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_half(args[operand]):
                PrecisionLog.current.seen.add(HALF_ACCUMULATOR)
            return original(self, *args, **kwargs)

        original = patch(InterpreterBuilder, name, operation)

    def cast_impl(self: Any, source: TensorHandle, to: Any) -> TensorHandle:
        result = cast(self, source, to)
        if is_half(result):
            result.attr["was_rounded"] = True
        elif source.attr.get("was_rounded"):
            PrecisionLog.current.seen.add(HALF_ACCUMULATOR)
        return result

    report_half_operand("create_fadd", 0)
    report_half_operand("create_dot", 2)
    report_half_operand("create_atomic_rmw", 2)
    cast = patch(InterpreterBuilder, "cast_impl", cast_impl, "src", "dst_type")


def _add_bf16x3_dot() -> None:
    """Give `tl.dot` the input precision `bf16x3`, which the interpreter lacks.

    Each float32 operand is split into a high and a low bfloat16, and the product of the two low
    parts is left out.
    """

    def parts(x: TensorHandle) -> list[TensorHandle]:
        whole = torch.tensor(x.data)
        high = whole.bfloat16().float()
        low = (whole - high).bfloat16().float()
        return [TensorHandle(part.numpy(), x.dtype) for part in (high, low)]

    def create_dot(self: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        if a.dtype.scalar != tl.float32 or not str(precision).upper().endswith(".BF16X3"):
            return dot(self, a, b, total, precision, *rest)
        (a_high, a_low), (b_high, b_low) = parts(a), parts(b)
        small = np.nan_to_num(a_high.data @ b_low.data + a_low.data @ b_high.data)  # from inf - inf
        total = TensorHandle(total.data + small, total.dtype)
        return dot(self, a_high, b_high, total, precision, *rest)

    builder = interpreter.interpreter_builder
    allowed = (*builder.options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    builder.options = dataclasses.replace(builder.options, allowed_dot_input_precisions=allowed)
    dot = patch(InterpreterBuilder, "create_dot", create_dot, "a", "b", "d", "input_precision")


def block_of(data: np.ndarray, dtype: Any) -> Any:
    """Wrap an array as a Triton tensor of the same shape."""
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _force_extreme_draws() -> None:
    """Make `tl.philox`, and so `tl.rand`, give extreme 32-bit words when `ForcedDraws` says so.

    This tests whether a sampler survives rare random values, such as an exact 0.
    """

    def philox_impl(*args: Any, **kwargs: Any) -> Any:
        words = original(*args, **kwargs)
        # `take` uses up one of the draws that are to be forced, and is false once none is left.
        if ForcedDraws.current.take():
            for word in words:
                data = word.handle.data = word.handle.data.copy()
                data.flat[: len(_EXTREME_WORDS)] = np.array(_EXTREME_WORDS).astype(data.dtype)
        return words

    original = patch(tl.random, "philox_impl", philox_impl)

"""Loads and stores in the interpreter: poison in masked lanes, and no access outside a tensor."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ...vendors import limits
from ...vendors.facts import Vendor
from ..patching import patch
from .numerics import narrow
from .state import STATE, StrayWriteError


def _filled(like: np.ndarray, byte: int, dtype: np.dtype) -> np.ndarray:
    return np.full(like.shape, np.frombuffer(bytes([byte]) * dtype.itemsize, dtype)[0])


def _lanes(mask: Any, ptrs: TensorHandle) -> np.ndarray:
    """`mask` is a handle, or from a block pointer a bare array.

    One that a comparison of scalars went into holds integers, which Triton 3.9 refuses.
    """
    lanes = np.asarray(mask.data, bool)
    return lanes if lanes.shape == ptrs.data.shape else np.broadcast_to(lanes, ptrs.data.shape)


def _outside(addresses: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    """The active lanes that point at no tensor of the launch, or None if there is none."""
    if not STATE.storages:
        return None
    low, high = addresses.min(), addresses.max()
    if any(first <= low and high < end for first, end in STATE.storages):
        return None
    stray = np.broadcast_to(mask, addresses.shape).astype(bool)
    for first, end in STATE.storages:
        stray &= (addresses < first) | (addresses >= end)
    return stray if stray.any() else None


def _stop_stray(ptrs: TensorHandle, mask: Any) -> None:
    if (stray := _outside(ptrs.data, mask)) is not None:
        raise StrayWriteError(f"a store of {stray.sum()} element(s) lands outside every tensor")


def install(vendor: Vendor) -> None:
    def masked_load(self: Any, ptrs: Any, mask: Any, other: Any, *rest: Any, **named: Any) -> Any:
        element = ptrs.get_element_ty()
        dtype = interpreter._get_np_dtype(element)
        limits.check_tile(vendor, ptrs.data.size * dtype.itemsize, STATE.warps)
        if other is None:
            STATE.poisoned = STATE.poisoned or not np.all(mask.data)
            other = TensorHandle(_filled(ptrs.data, STATE.masked_byte, dtype), element)
        if (stray := _outside(ptrs.data, mask.data)) is not None:
            garbage = _filled(ptrs.data, STATE.outside_byte, dtype)
            other = TensorHandle(np.where(stray, garbage, other.data), element)
            mask = TensorHandle(_lanes(mask, ptrs) & ~stray, tl.int1)
        if named.get("is_volatile", rest[-1:] == (True,)):
            STATE.races.stop()
        if (lanes := _lanes(mask, ptrs)).any():
            STATE.note_tile(ptrs.data.flat[0])
        if (old := STATE.races.redirect(ptrs.data, lanes)) is not None:
            ptrs, STATE.raced = TensorHandle(old, ptrs.dtype), True
        return load(self, ptrs, TensorHandle(lanes, tl.int1), other, *rest, **named)

    def masked_store(self: Any, ptrs: Any, value: Any, mask: Any, *rest: Any, **named: Any) -> None:
        _stop_stray(ptrs, mask.data)
        if (lanes := _lanes(mask, ptrs)).any():
            STATE.note_tile(ptrs.data.flat[0])
        STATE.races.note_store(ptrs.data, lanes)
        store(self, ptrs, value, TensorHandle(lanes, tl.int1), *rest, **named)

    def block_load(self: Any, ptr: Any, checked: Any, padding: Any, *rest: Any) -> Any:
        """The interpreter pads bfloat16, which it holds as integers, with 0 in place of NaN."""
        loaded = plain_block_load(self, ptr, checked, padding, *rest)
        if loaded.dtype.scalar == tl.bfloat16 and "NAN" in str(padding):
            inside = ptr.materialize_pointers(checked)[1]
            loaded.data = np.where(inside, loaded.data, narrow(np.array(np.nan)).data)
        return loaded

    def descriptor_load(*args: Any, **named: Any) -> Any:
        """A card pads it with zeros, and Triton 3.4 gives it no `other`."""
        poison, STATE.masked_byte = STATE.masked_byte, 0
        try:
            return padded_load(*args, **named)
        finally:
            STATE.masked_byte = poison

    def atomic_rmw(self: Any, op: Any, ptrs: Any, value: Any, mask: Any, *rest: Any) -> Any:
        """The interpreter can neither add bfloat16 nor exchange floats."""
        is_exchange = op.name == "XCHG"
        if value.dtype.scalar != tl.bfloat16 and not (is_exchange and value.dtype.is_floating()):
            return plain_rmw(self, op, ptrs, value, mask, *rest)
        waiting, before = _lanes(mask, ptrs).copy(), value.clone()
        while waiting.any():  # lanes with one address take turns
            lanes = np.flatnonzero(waiting)
            turn = np.zeros_like(waiting)
            turn.flat[lanes[np.unique(ptrs.data.flat[lanes], return_index=True)[1]]] = True
            before = self.create_masked_load(
                ptrs, active := TensorHandle(turn, tl.int1), before, None, None, False
            )
            after = value if is_exchange else self.create_fadd(before, value)
            self.create_masked_store(ptrs, after, active, None, None)
            waiting &= ~turn
        return before

    def order_programs(name: str) -> None:
        def call(*args: Any, **named: Any) -> Any:
            STATE.races.stop()
            if name.endswith("_rmw"):
                _stop_stray(args[2], args[4].data)
            elif name.endswith("_cas"):
                _stop_stray(args[1], True)
            return atomic(*args, **named)

        atomic = patch(InterpreterBuilder, name, call)

    def int_to_ptr(self: Any, *args: Any) -> TensorHandle:
        STATE.storages = []  # it may point at a tensor that is no argument
        return to_pointer(self, *args)

    def cast_impl(self: Any, source: TensorHandle, to: Any) -> TensorHandle:
        if to.scalar == tl.float64:
            limits.check_dtype(vendor, "float64")
        return cast(self, source, to)

    def reduce_impl(self: Any, inputs: Any) -> Any:
        # A reduction holds its operand and the value that it was made from, or its own scratch.
        limits.check_tile(vendor, 2 * inputs[0].handle.data.nbytes, STATE.warps)
        return reduce(self, inputs)

    builder = InterpreterBuilder
    load = patch(builder, "create_masked_load", masked_load, "ptrs", "mask", "other")
    store = patch(builder, "create_masked_store", masked_store, "ptrs", "value", "mask")
    if hasattr(builder, "create_tensor_pointer_load"):  # later, block pointers are plain Python
        plain_block_load = patch(builder, "create_tensor_pointer_load", block_load, "ptr")
    padded_load = patch(builder, "create_descriptor_load", descriptor_load, "desc")
    to_pointer = patch(builder, "create_int_to_ptr", int_to_ptr)
    cast = patch(builder, "cast_impl", cast_impl, "src", "dst_type")
    reduce = patch(interpreter.ReduceOps, "apply_impl", reduce_impl, "input")
    plain_rmw = patch(builder, "create_atomic_rmw", atomic_rmw, "rmwOp", "ptr", "val", "mask")
    for name in [name for name in vars(builder) if name.startswith("create_atomic_")]:
        order_programs(name)

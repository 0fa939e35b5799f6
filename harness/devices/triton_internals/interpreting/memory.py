"""Loads and stores in the interpreter: poison in masked lanes, and no access outside a tensor.

Poison is loaded where a GPU would load garbage. A lane is stray if its address is outside every
tensor of the launch.
"""

import inspect
import itertools
import traceback
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ...vendors import limits
from ...vendors.facts import Vendor
from ..patching import patch
from .errors import StrayWriteError
from .numerics import to_bfloat16
from .poison import LoadPoison
from .running_launch import RunningLaunch


def _filled(like: np.ndarray, byte: int, dtype: np.dtype) -> np.ndarray:
    """Return an array of the shape of `like`, in which every byte is `byte`."""
    return np.full(like.shape, np.frombuffer(bytes([byte]) * dtype.itemsize, dtype)[0])


def _active_lanes(mask: Any, ptrs: TensorHandle) -> np.ndarray:
    """Return which lanes of `ptrs` are active, as an array of bools.

    `mask` is a handle or, from a block pointer, a bare array. A mask that was made from a
    comparison of scalars holds integers, which Triton 3.9 refuses.
    """
    lanes = np.asarray(mask.data, bool)
    return lanes if lanes.shape == ptrs.data.shape else np.broadcast_to(lanes, ptrs.data.shape)


def _dropped_other() -> TensorHandle | None:
    """Return the `other` argument of the running load, from Triton's own stack frame.

    Triton drops an `other` that is a single 0, because it takes that for false.
    """
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 8):
        if frame.f_globals["__name__"] == "triton.language.semantic":
            return getattr(frame.f_locals.get("other"), "handle", None)
    return None


def _stray_lanes(addresses: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    """Return the active lanes that point at no tensor of the launch, or None if there are none.

    `storages` has each tensor's range of addresses. If it is empty, no address is checked.
    """
    if not (storages := RunningLaunch.current.storages):
        return None
    low, high = addresses.min(), addresses.max()
    if any(first <= low and high < end for first, end in storages):
        return None
    stray = np.broadcast_to(mask, addresses.shape).astype(bool)
    for first, end in storages:
        stray &= (addresses < first) | (addresses >= end)
    return stray if stray.any() else None


def _refuse_stray_store(ptrs: TensorHandle, mask: Any) -> None:
    """Raise StrayWriteError if an active lane points outside every tensor of the launch."""
    if (stray := _stray_lanes(ptrs.data, mask)) is not None:
        raise StrayWriteError(f"a store of {stray.sum()} element(s) lands outside every tensor")


def _lanes_to_store(ptrs: TensorHandle, mask: Any) -> np.ndarray:
    """Return the lanes that a store may write, as an array of bools.

    A stray lane raises StrayWriteError, unless the launch counts stray stores. Then it is counted
    and left out.
    """
    launch, lanes = RunningLaunch.current, _active_lanes(mask, ptrs)
    if launch.stray_stores is None:
        _refuse_stray_store(ptrs, lanes)
    elif (stray := _stray_lanes(ptrs.data, lanes)) is not None:
        launch.stray_stores += int(stray.sum())
        return lanes & ~stray
    return lanes


def install(vendor: Vendor) -> None:
    """Patch loads, stores and atomics, and hold tiles and dtypes to the limits of `vendor`."""

    def masked_load(self: Any, ptrs: Any, mask: Any, other: Any, *rest: Any, **kwargs: Any) -> Any:
        """Load as a GPU may: poison in undefined lanes, and old values where programs race.

        A lane is undefined if it is masked and the load has no `other`, or if it is stray.
        """
        launch, poison = RunningLaunch.current, LoadPoison.current
        element = ptrs.get_element_ty()
        dtype = interpreter._get_np_dtype(element)
        limits.check_tile(vendor, ptrs.data.size * dtype.itemsize, launch.warps)
        if other is None and ptrs.data.size == 1:
            other = _dropped_other()
        if other is None:
            poison.filled_a_masked_lane = poison.filled_a_masked_lane or not np.all(mask.data)
            other = TensorHandle(_filled(ptrs.data, poison.masked_byte, dtype), element)
        if (stray := _stray_lanes(ptrs.data, mask.data)) is not None:
            garbage = _filled(ptrs.data, poison.outside_byte, dtype)
            other = TensorHandle(np.where(stray, garbage, other.data), element)
            mask = TensorHandle(_active_lanes(mask, ptrs) & ~stray, tl.int1)
        if kwargs.get("is_volatile", rest[-1:] == (True,)):  # it may order the programs
            launch.races.stop()
        if (lanes := _active_lanes(mask, ptrs)).any():
            # A new address counts as progress, so that a long loop is not taken for a hang.
            launch.note_tile(ptrs.data.flat[0])
        # Lanes that another program has written may be pointed at a copy of their old values.
        if (redirected := launch.races.redirect(ptrs.data, lanes)) is not None:
            ptrs = TensorHandle(redirected, ptrs.dtype)
        return load(self, ptrs, TensorHandle(lanes, tl.int1), other, *rest, **kwargs)

    def masked_store(
        self: Any, ptrs: Any, value: Any, mask: Any, *rest: Any, **kwargs: Any
    ) -> None:
        if (lanes := _lanes_to_store(ptrs, mask)).any():
            RunningLaunch.current.note_tile(ptrs.data.flat[0])
        RunningLaunch.current.races.note_store(ptrs.data, lanes)
        store(self, ptrs, value, TensorHandle(lanes, tl.int1), *rest, **kwargs)

    def block_load(self: Any, ptr: Any, checked: Any, padding: Any, *rest: Any) -> Any:
        """Pad bfloat16 with NaN on request. The interpreter holds it as integers, and pads 0."""
        loaded = original_block_load(self, ptr, checked, padding, *rest)
        if loaded.dtype.scalar == tl.bfloat16 and "NAN" in str(padding):
            inside = ptr.materialize_pointers(checked)[1]
            loaded.data = np.where(inside, loaded.data, to_bfloat16(np.array(np.nan)).data)
        return loaded

    def descriptor_load(*args: Any, **kwargs: Any) -> Any:
        """Pad with zeros, as a GPU does. Triton 3.4 gives this load no `other`."""
        with LoadPoison(masked_byte=0, outside_byte=LoadPoison.current.outside_byte):
            return padded_load(*args, **kwargs)

    def atomic_rmw(self: Any, op: Any, ptrs: Any, value: Any, mask: Any, *rest: Any) -> Any:
        """Add bfloat16 and exchange floats atomically, which the interpreter cannot do."""
        is_exchange = op.name == "XCHG"
        if value.dtype.scalar != tl.bfloat16 and not (is_exchange and value.dtype.is_floating()):
            return original_rmw(self, op, ptrs, value, mask, *rest)
        waiting, before = _active_lanes(mask, ptrs).copy(), value.clone()
        while waiting.any():  # lanes with one address take turns
            lanes = np.flatnonzero(waiting)
            turn = np.zeros_like(waiting)
            turn.flat[lanes[np.unique(ptrs.data.flat[lanes], return_index=True)[1]]] = True
            before = self.create_masked_load(
                ptrs, active := TensorHandle(turn, tl.int1), before, *no_cache_policy, False
            )
            after = value if is_exchange else self.create_fadd(before, value)
            self.create_masked_store(ptrs, after, active, *no_cache_policy)
            waiting &= ~turn
        return before

    def guard_atomic(name: str) -> None:
        """Make the atomic `name` refuse stray addresses, and stop looking for races.

        An atomic may order the launch's programs, so that they can safely read each other's writes.
        """

        def call(*args: Any, **kwargs: Any) -> Any:
            RunningLaunch.current.races.stop()
            # The arguments are (self, op, ptrs, value, mask, ...), and for a CAS (self, ptrs, ...).
            if name.endswith("_rmw"):
                mask = TensorHandle(_lanes_to_store(args[2], args[4]), tl.int1)
                args = (*args[:4], mask, *args[5:])
            elif name.endswith("_cas"):
                _refuse_stray_store(args[1], True)
            return atomic(*args, **kwargs)

        atomic = patch(InterpreterBuilder, name, call)

    def int_to_ptr(self: Any, *args: Any) -> TensorHandle:
        RunningLaunch.current.storages = ()  # it may point at any tensor, so check no address
        return to_pointer(self, *args)

    def cast_impl(self: Any, source: TensorHandle, to: Any) -> TensorHandle:
        if to.scalar == tl.float64:
            limits.check_dtype(vendor, "float64")
        return cast(self, source, to)

    def reduce_impl(self: Any, inputs: Any) -> Any:
        # A reduction needs room for two tiles: its operand, and either the tile that the operand
        # was computed from or the reduction's scratch space.
        limits.check_tile(vendor, 2 * inputs[0].handle.data.nbytes, RunningLaunch.current.warps)
        return reduce(self, inputs)

    # `patch` returns the original. Its last arguments name the parameters that this must start
    # with.
    builder = InterpreterBuilder
    load = patch(builder, "create_masked_load", masked_load, "ptrs", "mask", "other")
    store = patch(builder, "create_masked_store", masked_store, "ptrs", "value", "mask")
    # Triton 3.9 has one parameter for the cache policy, after the mask. Earlier versions have two.
    no_cache_policy = (None,) * (len(inspect.signature(store).parameters) - 4)
    if hasattr(builder, "create_tensor_pointer_load"):  # later, block pointers are plain Python
        original_block_load = patch(builder, "create_tensor_pointer_load", block_load, "ptr")
    padded_load = patch(builder, "create_descriptor_load", descriptor_load, "desc")
    to_pointer = patch(builder, "create_int_to_ptr", int_to_ptr)
    cast = patch(builder, "cast_impl", cast_impl, "src", "dst_type")
    reduce = patch(interpreter.ReduceOps, "apply_impl", reduce_impl, "input")
    original_rmw = patch(builder, "create_atomic_rmw", atomic_rmw, "rmwOp", "ptr", "val", "mask")
    for name in [name for name in vars(builder) if name.startswith("create_atomic_")]:
        guard_atomic(name)

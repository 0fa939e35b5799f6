"""Guarding memory: bands of known bytes around every tensor, and poison in new allocations."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...devices.triton_internals.interpreting.forced_draws import ForcedDraws
from ...devices.triton_internals.precisions import PrecisionLog
from ...inputs.bits import holds
from ...inputs.layouts import Placement
from ...model.faults import HALF_ACCUMULATOR, Fault, Kind, harness_work
from ...model.foreign_messages import is_unresizable_out
from ..oracles.steps import UNWRITTEN
from .kernel_writes import KernelWrites, is_dense, written_tensors

_BAND_BYTES = 2**14  # a multiple of every allocator's alignment
_KEPT_BYTES = 2**30  # beyond this many bytes, older allocations are checked and released
_ALWAYS_KEPT = 4  # this many of the first allocations, which are usually the results, are kept
# These ops allocate a tensor and fill it with a number. Their results get bands, but no poison.
_FILL_VALUES = {
    "zeros": 0,
    "zeros_like": 0,
    "new_zeros": 0,
    "ones": 1,
    "ones_like": 1,
    "new_ones": 1,
}
_TORCH_NAMESPACES = ("aten", "prims", "prim", "profiler", "inductor")
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_ADDITIONS_IN_A_SUM = 8  # this many half-precision additions count as a half-precision accumulator
_UNIFORM_SAMPLERS = {"rand", "rand_like", "uniform_"}
# An implementation that dispatches one of these has aten do some of its arithmetic.
_ARITHMETIC_OPS = _UNIFORM_SAMPLERS | {
    *("_log_softmax", "_log_softmax_backward_data", "_softmax", "_safe_softmax", "logsumexp"),
    *("prod", "cumprod", "exponential_", "exponential", "exp", "exp_", "log", "log_", "log1p"),
    *("sum", "cumsum", "mean", "amax", "max", "mm", "bmm", "addmm", "convolution", "topk", "sort"),
}
# The storages that `Allocations` has handed out. An implementation may keep one for later calls.
_GUARDED_STORAGES = weakref.WeakSet[torch.UntypedStorage]()


@dataclass(frozen=True)
class Poison:
    """The bytes that fill memory which a kernel must not use. Each is repeated to fill a value.

    With `Poison(around=0xFF, masked=0xFF, fresh=0x7B)`, a float32 read past the end of an input is
    NaN, and an element of the output that is never written is 1.3e36.
    """

    around: int  # beside the inputs
    masked: int  # in masked lanes, in the interpreter
    fresh: int  # in new memory


NAN = Poison(0xFF, 0xFF, 0x7B)  # a float whose bytes are all 0xFF is NaN
HUGE = Poison(0x76, 0x76, 0xF9)  # finite, since a maximum drops NaN


class Guarded:
    """A tensor that lies between two bands of known bytes, so that a stray write shows.

    Parameters:
        placement: The tensor's shape, strides and storage offset.
        dtype: Its dtype.
        device: Its device.
        byte: Fills the bands, the gaps between strided elements, and at first the elements too.
    """

    def __init__(self, placement: Placement, dtype: torch.dtype, device: Any, byte: int) -> None:
        size = placement.span * dtype.itemsize
        self.placement, self.byte = placement, byte
        self.memory = torch.full((size + 2 * _BAND_BYTES,), byte, dtype=torch.uint8, device=device)
        storage = self.memory.untyped_storage()[_BAND_BYTES : _BAND_BYTES + size]
        self.tensor = torch.empty(0, dtype=dtype, device=device)
        self.tensor.set_(storage, placement.offset, placement.shape, placement.strides)
        self._inside = self.memory[_BAND_BYTES : _BAND_BYTES + size].view(dtype)
        self.fill: int | None = None  # the number that it was filled with, in place of `byte`

    def view(self) -> torch.Tensor:
        """Return the tensor as it was made, even if the call has changed its metadata."""
        return self._inside.as_strided(
            self.placement.shape,
            self.placement.strides,
            self._inside.storage_offset() + self.placement.offset,
        )

    def load(self, values: torch.Tensor, byte: int) -> None:
        """Copy `values` into the tensor, and fill everything around them with `byte`."""
        self.byte = byte
        self.memory.fill_(byte)
        # The version counter stays, as when a kernel writes, which exposes a cache keyed by it.
        self.placement.unique(self.view()).copy_(self.placement.unique(values))

    def has_changed(self) -> bool:
        """Return whether any element differs from what the tensor was first filled with."""
        now = self.view()
        return not (holds(now, self.byte) if self.fill is None else now == self.fill).all()

    def contains(self, tensor: torch.Tensor) -> bool:
        """Return whether `tensor` starts inside this one's memory."""
        return 0 <= tensor.data_ptr() - self.memory.data_ptr() < len(self.memory)

    def bands_are_intact(self) -> bool:
        """Return whether the bytes just before and after the tensor's storage are untouched."""
        bands = torch.cat([self.memory[:_BAND_BYTES], self.memory[-_BAND_BYTES:]])
        return bool(holds(bands.view(torch.int64), self.byte).all())  # 8 bytes at a time is faster

    def gaps_are_intact(self) -> bool:
        """Return whether the storage between a strided tensor's elements is untouched."""
        if self.placement.span <= self.placement.unique(self.view()).numel():
            return True
        intact = holds(self._inside, self.byte)
        elements = intact.as_strided(
            self.placement.shape, self.placement.strides, self.placement.offset
        )
        self.placement.unique(elements).fill_(True)
        return bool(intact.all())


def custom_op_key(func: Any, args: Any, device: torch.device) -> Any:
    """Return the dispatch key of a custom op's kernel for `device`, or None for torch's ops.

    It is also None unless the call has tensors, all of them on `device` and none of a subclass
    other than `Parameter`.
    """
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    types = {type(tensor) for tensor in tensors}
    are_plain_tensors = bool(types) and types <= {torch.Tensor, torch.nn.Parameter}
    if func.namespace in _TORCH_NAMESPACES or not are_plain_tensors:
        return None
    if any(tensor.device.type != device.type for tensor in tensors):
        return None
    # The fake device registers a GPU's kernels for the CPU.
    name = torch._C._dispatch_key_for_device(device.type.replace("meta", "cpu"))
    return torch._C._dispatch_key_parse(name)


def _run_allowing_growth(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an aten op. If it must enlarge a guarded allocation, move that tensor to plain memory.

    `resize_` and `out=` can enlarge what `torch.empty` gives, but not a tensor between guard bands.
    """
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        written = written_tensors(func, args, kwargs)
        guarded = [x for x in written if x.untyped_storage() in _GUARDED_STORAGES]
        if not (guarded and is_unresizable_out(error)):
            raise
    for x in guarded:
        # The op that failed may already have given the tensor its larger shape.
        needed = Placement(tuple(x.shape), x.stride(), int(x.storage_offset())).span * x.itemsize
        storage = x.untyped_storage().clone()
        storage.resize_(max(needed, storage.nbytes()))
        x.set_(storage, x.storage_offset(), x.shape, x.stride())
    return func(*args, **kwargs)


class AllowingGrowth(TorchDispatchMode):
    """A mode in which a workspace that was kept from a guarded call can be enlarged.

    A call with no guards needs it, unless a guarded call of the same size has come before.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call spends seconds importing Dynamo

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise `torch.compile` would run eager code, which would be judged

    @classmethod
    def is_infra_mode(cls) -> bool:
        # Before torch 2.9, this does the job of `ignore_compile_internals`.
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run_allowing_growth(func, args, kwargs or {})


class Allocations(AllowingGrowth):
    """A mode that guards and poisons each new tensor, and notes which aten ops do arithmetic.

    Its `kernel_writes` watches for tensors that something other than an aten op has written.

    Parameters:
        device: Only tensors on this device are guarded.
        byte: The poison for new tensors.
        computing_ops: The names of aten ops that count as arithmetic, besides `_ARITHMETIC_OPS`.
        before_op: Is called with each aten op and its arguments, before the op runs.
    """

    def __init__(
        self,
        device: torch.device,
        byte: int,
        computing_ops: frozenset[str] = frozenset(),
        before_op: Callable[[Any, Any], None] = lambda func, args: None,
    ) -> None:
        super().__init__()
        self.kernel_writes = KernelWrites()
        self._computing = _ARITHMETIC_OPS | computing_ops
        self._device, self._byte, self._before_op = device, byte, before_op
        self._guarded: list[Guarded] = []
        self._saw_stray_write = False  # beside a tensor that has since been released
        self.dispatches: set[str] = set()  # the names of the aten ops that did arithmetic
        self._additions_in_half = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an op. If it only allocates, as `empty` and `zeros` do, return a guarded tensor."""
        if key := custom_op_key(func, args, self._device):
            with self:  # what an op of `torch.library` allocates is guarded too
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **(kwargs or {}))
        self._before_op(func, args)
        self.kernel_writes.before_op(func, args, kwargs or {})
        name, result = func.overloadpacket.__name__, _run_allowing_growth(func, args, kwargs or {})
        if hasattr(result, "fake_mode"):  # `torch.compile` is tracing
            return result
        if name in self._computing and func.namespace == "aten":
            self.dispatches.add(name)
        if name in ("add", "add_") and torch.is_tensor(result) and result.dtype in _HALF_DTYPES:
            self._additions_in_half += 1
            if self._additions_in_half == _ADDITIONS_IN_A_SUM:
                PrecisionLog.current.seen.add(HALF_ACCUMULATOR)
        if name in _UNIFORM_SAMPLERS and result.numel() and ForcedDraws.current.take():
            result[(0,) * result.dim()] = 0.0  # this case forces some draws to their extremes
        if name not in UNWRITTEN and name not in _FILL_VALUES:
            self.kernel_writes.after_op(name, result)
            return result
        if not result.numel() or result.device.type != self._device.type:
            return result
        placement = Placement(tuple(result.shape), result.stride())
        dtype, device = result.dtype, result.device
        del result  # its memory may be needed for the guarded tensor
        self._release_old_allocations()
        with harness_work("guard a new tensor"):
            self._guarded.append(guarded := Guarded(placement, dtype, device, self._byte))
        _GUARDED_STORAGES.add(guarded.tensor.untyped_storage())
        if name in _FILL_VALUES:
            guarded.fill = _FILL_VALUES[name]
            guarded.view().fill_(guarded.fill)
        self.kernel_writes.watch(guarded.tensor, guarded.has_changed)
        return guarded.tensor

    def _release_old_allocations(self) -> None:
        """Check the bands of the oldest tensors and drop them, down to `_KEPT_BYTES`."""
        while sum(kept.memory.numel() for kept in self._guarded[_ALWAYS_KEPT:]) > _KEPT_BYTES:
            oldest = self._guarded.pop(_ALWAYS_KEPT)
            self._saw_stray_write |= not oldest.bands_are_intact()
            self.kernel_writes.forget(oldest.tensor)

    def saw_a_kernel(self, returned: Any, inputs: Sequence[Guarded] = ()) -> bool:
        """Return whether anything but aten's ops wrote a tensor, or allocated a result.

        Call this before `faults`, which forgets the tensors. A result that another library
        allocated, as through DLPack, is recognised by a storage that cannot be resized.
        """
        return self.kernel_writes.were_seen() or any(
            result.numel() > 0
            and not result.untyped_storage().resizable()
            and not any(guarded.contains(result) for guarded in (*inputs, *self._guarded))
            for result in filter(is_dense, tree_leaves(returned))
        )

    def faults(self) -> Iterator[Fault]:
        """Yield a fault if a band of a new tensor was written, and release those tensors."""
        if self._saw_stray_write or not all(kept.bands_are_intact() for kept in self._guarded):
            yield Fault(
                Kind.STRAY_WRITE, "bytes beside a tensor that the call allocated were written"
            )
        self._guarded.clear()
        self.kernel_writes = KernelWrites()

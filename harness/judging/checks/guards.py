"""Memory under guard: bands round every tensor, and poison in what is newly allocated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...devices.triton_internals.interpreting.state import STATE
from ...inputs.bits import holds
from ...inputs.layouts import Placement
from ...model.faults import Fault, Kind, harness_work
from ..oracles.steps import UNWRITTEN

_BAND = 2**14  # bytes; a multiple of every allocator's alignment
_KEPT_BYTES = 2**30  # beyond this, old allocations are checked and let go
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_TORCHS = ("aten", "prims", "prim", "profiler", "inductor")
_UNIFORMS = {"rand", "rand_like", "uniform_"}
# An implementation that dispatches one of these has aten do some of its arithmetic.
_COMPUTING = _UNIFORMS | {
    *("_log_softmax", "_log_softmax_backward_data", "_softmax", "_safe_softmax", "logsumexp"),
    *("prod", "cumprod", "exponential_", "exponential", "exp", "exp_", "log", "log_", "log1p"),
    *("sum", "cumsum", "mean", "amax", "max", "mm", "bmm", "addmm", "convolution", "topk", "sort"),
}


@dataclass(frozen=True)
class Poison:
    """Bytes, repeated to make a value of any dtype."""

    around: int  # beside the inputs
    masked: int  # in masked lanes, in the interpreter
    fresh: int  # in new memory


NAN = Poison(0xFF, 0xFF, 0x7B)
HUGE = Poison(0x76, 0x76, 0xF9)  # finite, since a maximum drops NaN


class Guarded:
    """A tensor whose storage is its own, but lies between two bands of known bytes."""

    def __init__(self, where: Placement, dtype: torch.dtype, device: Any, byte: int) -> None:
        size = where.span * dtype.itemsize
        self.where, self.byte = where, byte
        self.memory = torch.full((size + 2 * _BAND,), byte, dtype=torch.uint8, device=device)
        storage = self.memory.untyped_storage()[_BAND : _BAND + size]
        self.tensor = torch.empty(0, dtype=dtype, device=device)
        self.tensor.set_(storage, where.offset, where.shape, where.strides)
        self._inside = self.memory[_BAND : _BAND + size].view(dtype)
        self.fill: int | None = None  # the number that it was filled with, in place of `byte`
        self._first_version = self.tensor._version

    def view(self) -> torch.Tensor:
        """The tensor as it was made, whatever has been done to `tensor`'s own metadata."""
        return self._inside.as_strided(
            self.where.shape, self.where.strides, self._inside.storage_offset() + self.where.offset
        )

    def load(self, values: torch.Tensor, byte: int) -> None:
        self.byte = byte
        self.memory.fill_(byte)
        # The tensor's version stays, as when a kernel writes it, so a cache keyed by that shows.
        self.where.unique(self.view()).copy_(self.where.unique(values))

    def was_written_directly(self) -> bool:
        """Return whether its elements have changed although no op of aten's has written them."""
        if self.tensor._version != self._first_version:
            return False
        now = self.view()
        return not (holds(now, self.byte) if self.fill is None else now == self.fill).all()

    def bands_hold(self) -> bool:
        return bool((torch.cat([self.memory[:_BAND], self.memory[-_BAND:]]) == self.byte).all())

    def gaps_hold(self) -> bool:
        """Whether the storage between a strided tensor's elements is untouched."""
        if self.where.span <= self.where.unique(self.view()).numel():
            return True
        intact = holds(self._inside, self.byte)
        own = intact.as_strided(self.where.shape, self.where.strides, self.where.offset)
        self.where.unique(own).fill_(True)
        return bool(intact.all())


def own_kernel_key(func: Any, args: Any, device: torch.device) -> Any:
    """Return the dispatch key under which an op that is not torch's has its kernel, or None."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if func.namespace in _TORCHS or {type(tensor) for tensor in tensors} != {torch.Tensor}:
        return None
    if any(tensor.device.type != device.type for tensor in tensors):
        return None
    # The fake device registers a GPU's kernels for the CPU.
    name = torch._C._dispatch_key_for_device(device.type.replace("meta", "cpu"))
    return torch._C._dispatch_key_parse(name)


class Allocations(TorchDispatchMode):
    """While active, new tensors are guarded and poisoned, and aten's arithmetic is noted."""

    def __init__(
        self,
        device: torch.device,
        byte: int,
        own: frozenset[str] = frozenset(),
        before_op: Callable[[Any, Any], None] = lambda func, args: None,
    ) -> None:
        """`own` names more aten ops that count as arithmetic. `before_op` hears of each op."""
        super().__init__()
        self._computing = _COMPUTING | own
        self._device, self._byte, self._before_op = device, byte, before_op
        self._guarded: list[Guarded] = []
        self._overrun = False
        self.dispatches: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call spends seconds importing it

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile` would step aside, and eager code be judged in its place

    @classmethod
    def is_infra_mode(cls) -> bool:
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")  # its stand-in, until 2.9

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if key := own_kernel_key(func, args, self._device):
            with self:  # what an op of `torch.library` allocates is guarded too
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **(kwargs or {}))
        self._before_op(func, args)
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        if hasattr(result, "fake_mode"):  # `torch.compile` is tracing
            return result
        if name in self._computing and func.namespace == "aten":
            self.dispatches.add(name)
        if name in _UNIFORMS and result.numel() and STATE.takes_extremes():
            result[(0,) * result.dim()] = 0.0
        if name not in UNWRITTEN and name not in _FILLS:
            return result
        if not result.numel() or result.device.type != self._device.type:
            return result
        where = Placement(tuple(result.shape), result.stride())
        dtype, device = result.dtype, result.device
        del result
        while sum(kept.memory.numel() for kept in self._guarded[4:]) > _KEPT_BYTES:
            self._overrun |= not self._guarded.pop(4).bands_hold()
        with harness_work("guard a new tensor"):
            self._guarded.append(guarded := Guarded(where, dtype, device, self._byte))
        if name in _FILLS:
            guarded.fill = _FILLS[name]
            guarded.view().fill_(guarded.fill)
        return guarded.tensor

    def were_written_directly(self) -> bool:
        """Return whether memory that the call allocated was written by anything but aten's ops."""
        return any(guarded.was_written_directly() for guarded in self._guarded)

    def faults(self) -> Iterator[Fault]:
        if self._overrun or not all(guarded.bands_hold() for guarded in self._guarded):
            yield Fault(
                Kind.STRAY_WRITE, "bytes beside a tensor that the call allocated were written"
            )
        self._guarded.clear()

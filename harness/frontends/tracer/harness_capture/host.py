"""Reading tensors without running any kernel that a library may have replaced.

A library here is one that overrides aten's kernels, such as FlagGems. A tensor's "range" is its
smallest and its largest value.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

# The dtypes that can be captured, with their names in a safetensors file.
DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}
_NATIVE_COPY = torch._C.DispatchKeySet(torch._C.DispatchKey.CompositeExplicitAutograd)
_BLOCK_ELEMENTS = 2**20  # of a tensor that is copied to the host in blocks
_thread = threading.local()

Range = tuple[float, float]  # the smallest and the largest value; both are NaN if any element is


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether the tensor has one of `DTYPES`, and lies in memory just as its strides say."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    is_lazy = tensor.is_neg() or tensor._is_zerotensor()
    return tensor.dtype in DTYPES and not (is_wrapper or is_lazy) and torch._C._has_storage(tensor)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Return whether its address is a multiple of 16. Triton compiles another kernel if not."""
    return tensor.data_ptr() % 16 == 0


def span_of(tensor: torch.Tensor) -> int:
    """Return the number of elements of storage from the tensor's first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def native_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between dense tensors with PyTorch's own code, even if a library provides `copy_`."""
    if {target.device.type, source.device.type} <= {"cpu", "cuda"}:
        torch.ops.aten.copy_.default.redispatch(_NATIVE_COPY, target, source)
    else:
        target.copy_(source)


def bits_on_host(tensor: torch.Tensor, must_copy: bool = False) -> np.ndarray:
    """Return the tensor's elements as unsigned integers, with its shape and strides.

    Without `must_copy`, the array for a CPU tensor is a view, valid only while the tensor lives.
    """
    if tensor.device.type not in ("cpu", "cuda"):  # an NPU may have a layout of its own
        tensor, must_copy = tensor.cpu(), True
    span, size = span_of(tensor), tensor.element_size()
    flat = np.empty(span if must_copy or not tensor.is_cpu else 0, f"u{size}")
    if span and tensor.is_cpu:  # `numpy()` would forbid the program to resize the tensor
        memory = (ctypes.c_char * (span * size)).from_address(tensor.data_ptr())
        flat = np.frombuffer(memory, flat.dtype)
        flat = flat.copy() if must_copy else flat
    elif span:
        target = torch.from_numpy(flat.view(np.uint8)).view(tensor.dtype)
        native_copy(target, tensor.as_strided((span,), (1,)))
    strides = [stride * size for stride in tensor.stride()]
    return np.lib.stride_tricks.as_strided(flat, tuple(tensor.shape), strides)


def slice_of(tensor: torch.Tensor, block: Sequence[slice]) -> torch.Tensor:
    """Do as `tensor[block]`, for slices with a start and a stop, with no op that is replaced."""
    shape = [part.stop - part.start for part in block] + list(tensor.shape[len(block) :])
    start = sum(part.start * stride for part, stride in zip(block, tensor.stride(), strict=False))
    return tensor.as_strided(shape, tensor.stride(), tensor.storage_offset() + start)


def blocks_of(tensor: torch.Tensor) -> Iterator[list[slice]]:
    """Yield the indices of blocks that make up the tensor, each small and compact in memory."""
    pending = [[slice(0, size) for size in tensor.shape]]
    while pending:
        view = slice_of(tensor, block := pending.pop())
        if max(view.numel(), span_of(view)) <= _BLOCK_ELEMENTS:
            yield block
            continue
        dim = max(range(view.dim()), key=lambda d: (view.shape[d] > 1, view.stride(d)))
        start, middle, stop = (
            block[dim].start,
            block[dim].start + view.shape[dim] // 2,
            block[dim].stop,
        )
        for half in (slice(middle, stop), slice(start, middle)):
            pending.append([*block[:dim], half, *block[dim + 1 :]])


def gathered_bits(tensor: torch.Tensor, positions: Mapping[int, np.ndarray]) -> np.ndarray:
    """Return the bits at some sorted `positions` along some dims, copying a block at a time."""
    wanted = [positions.get(dim, np.arange(size)) for dim, size in enumerate(tensor.shape)]
    gathered = np.empty([len(each) for each in wanted], f"u{tensor.element_size()}")
    for block in blocks_of(tensor):
        pairs = list(zip(wanted, block, strict=True))
        target = tuple(slice(*each.searchsorted([part.start, part.stop])) for each, part in pairs)
        if gathered[target].size:
            inside = (each[at] - part.start for (each, part), at in zip(pairs, target, strict=True))
            gathered[target] = bits_on_host(slice_of(tensor, block))[np.ix_(*inside)]
    return gathered


def magnitudes(bits: np.ndarray) -> np.ndarray:
    """Return the bits of floats without their signs. They rise with the magnitude, up to NaN."""
    return bits & bits.dtype.type(np.iinfo(bits.dtype).max >> 1)


def values_of(bits: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Return the numbers that the bits of a tensor stand for."""
    if dtype == torch.bfloat16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if dtype == torch.float8_e5m2:
        return (bits.astype(np.uint16) << 8).view(np.float16)
    if dtype == torch.float8_e4m3fn:  # float16 has one more bit of exponent, and a bias 8 larger
        halves = (bits.astype(np.uint16) & 0x80) << 8 | magnitudes(bits).astype(np.uint16) << 7
        return np.where(magnitudes(bits) == 0x7F, np.nan, halves.view(np.float16) * 256)
    return bits.view(str(dtype).removeprefix("torch."))


class _ReplacedError(RuntimeError):
    """A library's kernel was about to run for the tracer."""


def refuse_library_kernel() -> None:
    """Raise if this thread is finding a tensor's range, which then falls back to numpy.

    This is called before each kernel of a library. The tracer must not use such a kernel, since it
    may be wrong, or may wait for a lock that the program's own call holds.
    """
    if getattr(_thread, "finds_range", False):
        raise _ReplacedError


def _range_on_host(tensor: torch.Tensor) -> Range:
    values = values_of(bits_on_host(tensor), tensor.dtype)
    return values.min().item(), values.max().item()


def _start_finding_range(tensor: torch.Tensor) -> Callable[[], Range]:
    """Have the device find the tensor's range, and return a function that waits for the answer.

    An empty or bool tensor is not read, and gets the range (0, 0).
    """
    if not tensor.numel() or tensor.dtype == torch.bool:
        return lambda: (0, 0)
    if (span := span_of(tensor)) <= tensor.numel():  # `aminmax` need not copy a flat view
        tensor = tensor.as_strided((span,), (1,))
    _thread.finds_range = True
    try:  # libraries seldom replace the overload with `out`
        low, high = torch.aminmax(tensor.detach(), out=(tensor.new_empty(()), tensor.new_empty(())))
    except RuntimeError:  # a library has replaced that too, or there is no kernel for float8
        return lambda: _range_on_host(tensor)
    finally:
        _thread.finds_range = False
    return lambda: (_number_in(low), _number_in(high))


def _number_in(scalar: torch.Tensor) -> float:
    """Do as `scalar.item()`, even if a library provides that."""
    _thread.finds_range = True
    try:
        return scalar.item()
    except _ReplacedError:
        return values_of(bits_on_host(scalar), scalar.dtype).item()
    finally:
        _thread.finds_range = False


def range_of(tensor: torch.Tensor) -> Range:
    return _start_finding_range(tensor)()


class RangeCache:
    """A cache of tensors' ranges, each kept until a write to its storage is reported to `forget`.

    A model's weights are therefore not read again at every call.
    """

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, dict[Any, Range]]
        self._by_storage = weakref.WeakKeyDictionary()

    def _entry(self, tensor: torch.Tensor) -> tuple[dict[Any, Range], Any]:
        """Return the known ranges of the tensor's storage, and the tensor's key among them."""
        known = self._by_storage.setdefault(tensor.untyped_storage(), {})
        return known, (tensor.storage_offset(), tensor.numel(), span_of(tensor), tensor.dtype)

    def of(self, tensor: torch.Tensor) -> Range:
        known, key = self._entry(tensor)
        if key not in known:
            known[key] = range_of(tensor)
        return known[key]

    def find(self, tensors: Iterable[torch.Tensor]) -> None:
        """Cache these tensors' ranges. All are started before any is read, as each wait is slow."""
        entries = ((tensor, *self._entry(tensor)) for tensor in tensors)
        unknown = [(tensor, known, key) for tensor, known, key in entries if key not in known]
        waits = [_start_finding_range(tensor) for tensor, _, _ in unknown]
        for (_, known, key), wait_for_range in zip(unknown, waits, strict=True):
            known[key] = wait_for_range()

    def forget(self, tensor: torch.Tensor) -> None:
        self._by_storage.pop(tensor.untyped_storage(), None)

"""The memory through which tensors pass, as plain bytes, between a worker and a solution.

The worker is the process that grades, and the solution is the submitted code, which runs in
another.
"""

import math
import mmap
from collections.abc import Iterable, Sequence

import torch

from ...devices.vendors.adapters import Adapter
from ...devices.vendors.shared_memory import SharedGpuMemory
from ...inputs.bits import bits_of
from .messages import TensorLocation, Tensors

_ALIGNMENT = 512  # that of torch's allocator, on which Triton specialises


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def aligned_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Return the bytes of shared memory that the tensors take, with their alignment."""
    return sum(_aligned(tensor.numel() * tensor.itemsize) for tensor in tensors)


def tensor_at(memory: torch.Tensor, location: TensorLocation) -> torch.Tensor:
    """Return a view of `memory` at `location`. Raises ValueError if there can be none."""
    dtype = vars(torch).get(location.dtype)
    if not isinstance(dtype, torch.dtype) or min(location.shape, default=0) < 0:
        raise ValueError(f"{location} describes no tensor")
    end = location.offset + math.prod(location.shape) * dtype.itemsize
    if location.offset < 0 or location.offset % _ALIGNMENT or end > len(memory):
        raise ValueError(f"{location} lies outside the shared memory")
    return memory[location.offset : end].view(dtype).view(location.shape)


class SharedBuffer:
    """One process's view of the buffer. The two processes take turns to write it from its start.

    It lies on the GPU where the driver allows that, and otherwise in the memory file `file`.
    """

    def __init__(self, adapter: Adapter, file: int) -> None:
        self._adapter, self._file = adapter, file
        self.on_gpu: SharedGpuMemory | None = None
        self.memory, self._end = torch.empty(0, dtype=torch.uint8), 0

    def use(self, size: int, on_gpu: SharedGpuMemory | None) -> None:
        """Switch to the GPU memory `on_gpu` or, if that is None, to `size` bytes of the file."""
        self.close()
        self.on_gpu = on_gpu
        if on_gpu:
            self.memory = on_gpu.tensor()
        else:
            self.memory = torch.frombuffer(mmap.mmap(self._file, size), dtype=torch.uint8)

    def rewind(self) -> None:
        self._end = 0

    def put(self, tensor: torch.Tensor) -> TensorLocation:
        """Copy a tensor in after the last one, and return where. The offset is -1 if it is full."""
        location = TensorLocation(
            str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), self._end
        )
        if self._end + aligned_bytes([tensor]) > len(self.memory):
            return TensorLocation(location.dtype, location.shape, -1)
        self._end += aligned_bytes([tensor])
        if tensor.is_complex():
            tensor_at(self.memory, location).copy_(tensor)
        else:
            # Copying as integers keeps every bit, such as a NaN's payload.
            bits_of(tensor_at(self.memory, location)).copy_(bits_of(tensor.detach().resolve_neg()))
        return location

    def write_results(self, results: Sequence[Tensors]) -> list[dict[str, TensorLocation]]:
        """Write the results of some calls for the worker to read."""
        self.rewind()
        locations = [{name: self.put(x) for name, x in each.items()} for each in results]
        self._adapter.synchronize()
        return locations

    def close(self) -> None:
        self.memory, on_gpu, self.on_gpu = torch.empty(0, dtype=torch.uint8), self.on_gpu, None
        if on_gpu:
            on_gpu.close()

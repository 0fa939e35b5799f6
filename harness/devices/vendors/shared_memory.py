"""GPU memory that two processes can map, so that tensors pass between them without the host.

torch's own sharing would expose a whole segment of its allocator, with whatever else lies in it.
"""

import ctypes
from typing import Any

import torch

from .adapters import Adapter, Cuda

_LAZY_PEER_ACCESS = 1  # the driver's flag CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def _driver(function: str, *args: Any) -> None:
    """Call a function of the CUDA driver, and raise OSError if it fails."""
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*args):
        raise OSError(f"{function} gives error {status}")


class SharedGpuMemory:
    """`size` bytes of new GPU memory or, given another process's `handle`, that one's memory.

    Raises OSError if the device or its driver cannot share memory, or has too little.
    """

    def __init__(self, adapter: Adapter, size: int, handle: bytes = b"") -> None:
        if not isinstance(adapter, Cuda):
            raise OSError(f"{adapter.vendor.name} shares no memory between processes")
        adapter.synchronize()  # which makes torch's context the current one
        self._address, self._was_allocated_here = ctypes.c_uint64(), not handle
        if handle:
            opened = _Handle.from_buffer_copy(handle)
            _driver("cuIpcOpenMemHandle_v2", ctypes.byref(self._address), opened, _LAZY_PEER_ACCESS)
        else:
            _driver("cuMemAlloc_v2", ctypes.byref(self._address), ctypes.c_size_t(size))
            try:
                _driver("cuIpcGetMemHandle", ctypes.byref(opened := _Handle()), self._address)
            except OSError:
                self.close()
                raise
        self.handle = bytes(opened)
        data = (self._address.value, False)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": data,
            "version": 2,
        }

    def tensor(self) -> torch.Tensor:
        """Return the memory as a uint8 tensor, without copying it."""
        tensor = torch.as_tensor(self, device="cuda")
        if tensor.data_ptr() != self._address.value:
            raise OSError("torch has copied the shared memory")
        return tensor

    def close(self) -> None:
        _driver(
            "cuMemFree_v2" if self._was_allocated_here else "cuIpcCloseMemHandle", self._address
        )

"""Running a launch on copies of its tensors, which show any write outside them."""

import numpy as np
import torch

from .host import bits_on_host, native_copy

_BAND_BYTES = 2**16
_BAND_BYTE = 0xA5  # as a float it is tiny, so that an atomic add shows too


class GuardedStorage:
    """A copy of a storage between two "bands" of known bytes, which no kernel should write."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        size, device = storage.nbytes(), storage.device
        self._original = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
        self._before = np.full(size + 2 * _BAND_BYTES, _BAND_BYTE, np.uint8)
        self._before[_BAND_BYTES:-_BAND_BYTES] = bits_on_host(self._original)
        self._memory = torch.empty(len(self._before), dtype=torch.uint8, device=device)
        # `native_copy` uses PyTorch's own copy, even if the library under test replaces `copy_`.
        native_copy(self._memory, torch.from_numpy(self._before))
        self._tensors: dict[str, torch.Tensor] = {}

    def view_of_copy(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor with the same shape and strides that views the copy."""
        self._tensors[name] = tensor
        offset = _BAND_BYTES // tensor.element_size() + tensor.storage_offset()
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(self._memory.untyped_storage(), offset, tensor.shape, tensor.stride())

    def copy_back(self) -> str:
        """Copy what was written to the real storage, and describe any write outside the tensors.

        Return "" if there was no such write.
        """
        changed = bits_on_host(self._memory) != self._before
        inside = changed[_BAND_BYTES:-_BAND_BYTES]
        if inside.any():  # only this stretch, since another stream may be writing the rest
            first, end = int(inside.argmax()), len(inside) - int(inside[::-1].argmax())
            native_copy(self._original[first:end], self._memory[_BAND_BYTES:][first:end])
        for tensor in self._tensors.values():  # a tensor's own elements may change, so clear those
            size = tensor.element_size()
            strides = [*(stride * size for stride in tensor.stride()), 1]
            start = inside[tensor.storage_offset() * size :]
            np.lib.stride_tricks.as_strided(start, (*tensor.shape, size), strides)[...] = False
        if not changed.any():
            return ""
        name, tensor = next(iter(self._tensors.items()))
        offset = (int(changed.argmax()) - _BAND_BYTES) // tensor.element_size()
        offset -= int(tensor.storage_offset())
        return f"memory outside the elements of {name} was written, first at {name} + {offset}"

"""Seeing that a kernel has run, whatever it is written in.

Triton's launches can be hooked, but those of a C++ extension or of CuPy cannot. Every kernel writes
memory, though, and it does so without the dispatcher. So a tensor that has changed although no aten
op wrote it shows that a kernel has run.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...inputs.bits import exact_copy, same_bits
from ..oracles.trace import written_arguments

# Host code prepares a kernel's output with these, besides `empty`, `zeros` and `ones`.
_INITIALISERS = {"clone", "_to_copy", "copy_", "zero_", "fill_", "full", "full_like", "new_full"}
# Watching the result of an initialiser takes a copy of it, so only a few small ones are watched.
_MAX_COPIED_ELEMENTS = 2**16
_MAX_WATCHED = 64


def _has_storage(value: Any) -> bool:
    """Return whether `value` is a plain strided tensor or parameter, and no other subclass."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def is_dense(value: Any) -> bool:
    """Return whether `value` is an ordinary real tensor, whose bits can be read as they are."""
    if not _has_storage(value):
        return False
    is_special = value.is_nested or value.is_quantized or value.is_meta
    return not (is_special or value.is_complex() or value.is_neg())


def _storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def written_tensors(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[torch.Tensor]:
    """Return the plain tensors that an op writes, such as `out` or the `self` of `add_`."""
    return filter(_has_storage, written_arguments(func, args, kwargs))


class KernelWrites:
    """Watches tensors during one call, each until an aten op writes its storage."""

    def __init__(self) -> None:
        self._has_changed: dict[int, Callable[[], bool]] = {}  # by the storage

    def watch(self, tensor: torch.Tensor, has_changed: Callable[[], bool]) -> None:
        """Start to watch a tensor. `has_changed` says whether it has been written since."""
        self._has_changed[_storage_id(tensor)] = has_changed

    def forget(self, tensor: torch.Tensor) -> None:
        self._has_changed.pop(_storage_id(tensor), None)

    def before_op(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Stop watching the tensors that an aten op is about to write."""
        for tensor in written_tensors(func, args, kwargs):
            self.forget(tensor)

    def after_op(self, name: str, result: Any) -> None:
        """Watch the result of an aten op, if a kernel may go on to write it."""
        if name not in _INITIALISERS or len(self._has_changed) >= _MAX_WATCHED:
            return
        if is_dense(result) and result.numel() <= _MAX_COPIED_ELEMENTS:
            tensor, copy = result.detach(), exact_copy(result)
            self.watch(tensor, lambda: not same_bits(tensor, copy))

    def were_seen(self) -> bool:
        """Return whether a tensor that is still watched has changed."""
        return any(has_changed() for has_changed in self._has_changed.values())

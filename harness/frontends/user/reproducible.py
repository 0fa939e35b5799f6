"""Running the code that defines a user's op, so that it makes the same tensors in each process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...devices.emulation.host import OnTheHost

_UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


class _ZeroFilled(TorchFunctionMode):
    """Fills uninitialised tensors with zeros, since an example's values are judged too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _UNINITIALISED and type(result) is torch.Tensor and result.is_cpu:
            result.untyped_storage().fill_(0)
        return result


@contextlib.contextmanager
def reproducibly() -> Iterator[None]:
    """Make new tensors on the CPU, from a fixed seed, and leave the caller's random state alone."""
    # `OnTheHost` makes `device="cuda"` mean the CPU.
    with torch.random.fork_rng(devices=[]), OnTheHost(), _ZeroFilled():
        torch.default_generator.manual_seed(0)
        yield

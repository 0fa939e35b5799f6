"""A stand-in for the card, so that host code written for one runs with tensors on the CPU."""

import contextlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from ..vendors.facts import Vendor

_OWN_CODE = ("torch.", "triton.", "harness.")


class Driver:
    """What Triton's active driver tells host code about the target."""

    def __init__(self, target: tuple[str, int | str, int], vendor: Vendor) -> None:
        self._target = GPUTarget(*target)
        properties = {"max_num_regs": 65536, "warpSize": target[2], **vendor.properties}
        self.utils = SimpleNamespace(get_device_properties=lambda device=0: properties)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int = 0) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return lambda *args, **kwargs: [1.0] * 3


class _NoGuard(contextlib.nullcontext):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


def _for_users(real: Callable[..., Any], stand_in: Any) -> Callable[..., Any]:
    """torch and Triton still get the truth, or they would reach for a card that is not there."""

    def either(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "") + "."
        return real(*args, **kwargs) if caller.startswith(_OWN_CODE) else stand_in

    return either


def install(vendor: Vendor, target: tuple[str, int | str, int] | None = None) -> None:
    triton.runtime.driver.set_active(Driver(target or vendor.target, vendor))
    cores = vendor.properties.get("multiprocessor_count", 40)
    card = SimpleNamespace(
        name=f"emulated {vendor.name}",
        major=9,
        minor=0,
        multi_processor_count=cores,
        max_threads_per_multi_processor=2048,
        warp_size=vendor.target[2] or 32,
        total_memory=2**36,
        L2_cache_size=vendor.cache_bytes,
    )
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "synchronize": None,
        "current_stream": stream,
        "is_current_stream_capturing": False,
        "get_device_properties": card,
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _for_users(getattr(torch.cuda, name), answer))
    for guard in ("device", "device_of", "_DeviceGuard", "stream"):
        setattr(torch.cuda, guard, _NoGuard)
    for flag in {"is_cuda", f"is_{vendor.device_type}"} - {"is_cpu"}:
        setattr(torch.Tensor, flag, property(_for_users(lambda tensor: False, True)))

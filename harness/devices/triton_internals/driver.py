"""A stand-in for Triton's active driver, and for the modules that a vendor's fork adds."""

import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
import triton.language.extra
from triton.backends.compiler import GPUTarget

from ..vendors.facts import Vendor


class Driver:
    """Answers the questions that host code asks of `triton.runtime.driver.active`.

    `target` is the backend, the architecture and the warp size, as in `("cuda", 90, 32)`.
    """

    def __init__(self, target: tuple[str, int | str, int], vendor: Vendor) -> None:
        self._target, self._device_type = GPUTarget(*target), vendor.device_type
        # The built-in kernels in `ops` read this, and then launch fewer programs, which the
        # interpreter runs faster.
        self.prefers_few_programs = vendor.name == "cpu"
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

    def get_device_interface(self) -> Any:
        return getattr(torch, self._device_type.replace("cpu", "cuda"))

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """Return a `do_bench` that runs nothing, and gives the same time for every config."""
        return lambda *args, **kwargs: [1.0] * 3


def _libdevice(name: str) -> ModuleType:
    """Return a vendor's libdevice module, whose functions call Triton's general ones.

    The functions claim to belong to `name`, so that source sent to the vendor's compiler imports
    them from there. That compiler would refuse the general ones, which have no body.
    """
    general = importlib.import_module("triton.language.extra.libdevice")
    module = ModuleType(name)

    def forwarding(member: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return getattr(general, member)(*args, **kwargs)

        call.__module__, call.__name__ = name, member
        vars(call)["__triton_builtin__"] = True  # or Triton would refuse to hash its callers
        return call

    for member, _ in inspect.getmembers(general, inspect.isfunction):
        setattr(module, member, forwarding(member))
    return module


def install(vendor: Vendor, target: tuple[str, int | str, int]) -> None:
    """Make the stand-in Triton's active driver, and add modules such as `extra.ascend`."""
    triton.runtime.driver.set_active(Driver(target, vendor))
    # With no driver `libcuda_dirs` raises, and Unsloth would then run `ldconfig` on the machine.
    if nvidia := sys.modules.get("triton.backends.nvidia.driver"):
        vars(nvidia)["libcuda_dirs"] = list
    extra = triton.language.extra
    for name in vendor.triton_extras:
        path = f"{extra.__name__}.{name}"
        if not hasattr(extra, name):
            package: Any = sys.modules.setdefault(path, ModuleType(path))
            package.__path__ = []
            package.libdevice = sys.modules[f"{path}.libdevice"] = _libdevice(f"{path}.libdevice")
            setattr(extra, name, package)

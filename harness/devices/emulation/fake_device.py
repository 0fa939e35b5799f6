"""A stand-in for the GPU, so that host code that was written for one runs on CPU tensors."""

import contextlib
import ctypes
import gc
import importlib.machinery
import os
import sys
import time
import uuid
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ...project.config import cache_folder
from ..triton_internals import driver
from ..vendors.adapters import Adapter
from ..vendors.facts import VENDORS, Vendor
from . import extensions, host
from .generators import GpuGenerator

# Callers in these packages get torch's real functions, and all others get the stand-ins.
_SEE_THE_REAL_DEVICE = ("torch.", "triton.", "harness.")
_MEMORY_BYTES = 2**36  # the memory that the fake GPU claims to have


class _FakeGuard(contextlib.nullcontext):
    """Stands in for `torch.cuda.device` and the other context managers, and does nothing."""

    idx = prev_idx = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


class _FakeEvent:
    """An event that reads the host's clock, since all work is done when its call returns."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_FakeEvent") -> float:
        return (end._time - self._time) * 1e3

    def query(self) -> bool:
        return True

    def wait(self, *_: Any) -> None:
        pass

    synchronize = wait


class _FakeStream(_FakeGuard):
    """A stream on which there is never anything to wait for."""

    cuda_stream = npu_stream = stream_id = device_index = 0
    device, query = torch.device("cpu"), _FakeEvent.query
    synchronize = wait_stream = wait_event = _FakeEvent.wait

    def record_event(self, event: _FakeEvent | None = None) -> _FakeEvent:
        (event := event or _FakeEvent()).record()
        return event


class _FakeProperties(SimpleNamespace):
    """The device's properties. `gaps.py` does not blame the user for an attribute it lacks."""


class _FakeModule(ModuleType):
    """A module such as `torch.npu`. `gaps.py` does not blame the user for an attribute it lacks."""


class _ByDevice(list[Any]):
    """A list that also takes None as index 0, because a CPU tensor's `device.index` is None."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index or 0)


def _for_users(real: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `stand_in` if the user's code calls it, and otherwise `real`.

    If torch, Triton or the harness got the stand-in, they would try to use a GPU that is not there.
    """

    def real_or_stand_in(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "") + "."
        return (real if caller.startswith(_SEE_THE_REAL_DEVICE) else stand_in)(*args, **kwargs)

    return real_or_stand_in


def _device_functions(vendor: Vendor, generator: GpuGenerator) -> dict[str, Callable[..., Any]]:
    """Return stand-ins for the functions of `torch.cuda`, which other vendors' modules share."""
    backend, architecture, warp_size = vendor.target
    major = architecture // 10 if isinstance(architecture, int) else 9
    shared = vendor.properties.get("max_shared_mem", 0)
    properties = _FakeProperties(
        name=f"{vendor.device_name} (emulated)",
        uuid=uuid.UUID(int=0),
        is_integrated=0,
        major=major,
        minor=0,
        warp_size=warp_size or 32,
        total_memory=_MEMORY_BYTES,
        multi_processor_count=vendor.properties.get("multiprocessor_count", 40),
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=min(shared, 49152),
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared,
        L2_cache_size=vendor.cache_bytes,
        gcnArchName=architecture if backend == "hip" else "",
    )
    constant_results = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("set_device", "set_stream", "synchronize", "empty_cache", "init")),
        **dict.fromkeys(("current_stream", "default_stream"), _FakeStream()),
        **dict.fromkeys(("current_device", "memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), 0),
        **dict.fromkeys(("reset_peak_memory_stats", "_lazy_init")),
        "current_blas_handle": 0,
        "device_count": 1,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "is_current_stream_capturing": False,
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
    }
    return {
        **{
            name: lambda *_, result=result, **__: result
            for name, result in constant_results.items()
        },
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }


def _new_module(name: str) -> Any:
    """Create an empty module, and register it so that importing `name` finds it."""
    module = sys.modules[name] = _FakeModule(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    return module


def _device_module(vendor: Vendor) -> Any:
    """Return `torch.cuda` or a new `torch.npu`, and set the versions that name the vendor."""
    for name, value in vendor.torch_versions.items():
        setattr(torch.version, name, getattr(torch.version, name, None) or value)
    if vendor.device_type in ("cpu", "cuda"):
        return torch.cuda
    module = _new_module(f"torch.{vendor.device_type}")
    plugin = _new_module(f"torch_{vendor.device_type}")
    for owner in (torch, plugin):
        setattr(owner, vendor.device_type, module)
    plugin.__version__ = torch.__version__
    setattr(torch.Tensor, vendor.device_type, lambda tensor, *_, **__: tensor)
    return module


def _install_fake_smi_tools(vendor: Vendor) -> None:
    """Put a fake of each vendor's tool, such as `nvidia-smi`, on PATH. Only `vendor`'s succeeds.

    Libraries run these tools to find out which vendor they are on.
    """
    vendors_tool, folder = vendor.tool, cache_folder() / "tools" / vendor.name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for tool in filter(None, (other.tool for other in VENDORS.values())):
            if not (folder / tool).exists():
                draft = folder / str(os.getpid())
                draft.write_text(f"#!/bin/sh\nexit {int(tool != vendors_tool)}\n")
                draft.chmod(0o755)
                draft.replace(folder / tool)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def _fake_device_type(name: str) -> None:
    """Make `x.device.type` read as `name` in the user's code.

    Otherwise a library would refuse every tensor, or be judged on its code path for the CPU.
    """
    real = torch.device.type.__get__
    fake_type = _for_users(real, lambda device: name if host.is_entered() else real(device))
    (members,) = gc.get_referents(vars(torch.device))  # the type refuses `setattr`
    members["type"] = property(fake_type)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))


def is_installed() -> bool:
    """Return whether the fake device is in place in this process."""
    # `generators` is the default generator and the class of new ones, which `install` replaces.
    return Adapter.generators[1] is GpuGenerator


def install(vendor: Vendor, target: tuple[str, int | str, int] | None = None) -> None:
    """Make torch and Triton appear to have a GPU of `vendor`.

    `target` is Triton's backend, architecture and warp size, if they are not the vendor's usual.
    """
    driver.install(vendor, target or vendor.target)
    module, default = _device_module(vendor), GpuGenerator(torch.default_generator)
    for name, function in _device_functions(vendor, default).items():
        setattr(module, name, _for_users(getattr(module, name, function), function))
    vars(module).update(
        dict.fromkeys(("device", "device_of", "_DeviceGuard", "stream"), _FakeGuard)
    )
    vars(module).update(
        Event=_FakeEvent, Stream=_FakeStream, default_generators=_ByDevice([default])
    )
    for seeded in (module, torch.cuda):  # `torch.manual_seed` calls the latter's
        seeded.manual_seed = seeded.manual_seed_all = default.manual_seed
    Adapter.generators = (default, GpuGenerator)
    for flag in {"is_cuda", f"is_{vendor.device_type}"} - {"is_cpu"}:
        setattr(torch.Tensor, flag, property(_for_users(lambda _: False, lambda _: True)))
    # A stream that is not torch's would be refused before `OnTheHost` could see the call.
    torch.Tensor.record_stream = lambda tensor, stream: None  # type: ignore[method-assign]
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    _fake_device_type("cuda" if vendor.device_type == "cpu" else vendor.device_type)
    _install_fake_smi_tools(vendor)
    host.extend_into_torch()
    extensions.install()

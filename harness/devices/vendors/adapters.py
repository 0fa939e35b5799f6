"""Thin adapters over each vendor's torch. No other code asks which vendor it runs on."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import math
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from ...model.errors import HarnessError
from ...model.faults import harness_work
from .facts import VENDORS, Vendor, vendor_named

_BALLAST_CYCLES = 400_000  # one pass over the tensor of `_ballast` takes about this many GPU cycles
_LONG_HOLD_CYCLES = 60_000_000  # about 30 ms, in which the host can queue several calls


@functools.cache
def _ballast(device: torch.device) -> torch.Tensor:
    """Return a large tensor, on which ops keep a stream busy where torch has no `_sleep`."""
    return torch.zeros(2**25, device=device)


class Adapter:
    """The device on which kernels run. This base class is the CPU, with Triton's interpreter."""

    on_gpu = False
    # The default generator, and the class of new ones. Emulating a GPU replaces both.
    generators: tuple[Any, Any] = (torch.default_generator, torch.Generator)

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor
        self.device = torch.device("cpu")

    @property
    def reference_device(self) -> torch.device:
        """Return the device for float64 references, which is the CPU if the GPU lacks float64."""
        return torch.device("cpu") if "float64" in self.vendor.missing_dtypes else self.device

    @property
    def module(self) -> Any:
        """Return `torch.cuda` or its counterpart, which has the events, streams and generators."""
        return torch.get_device_module(self.device.type)

    def present(self) -> bool:
        """Return whether torch can use this device."""
        return True

    def driver_files(self) -> list[str]:
        """Return the files which show that this machine has the vendor's GPU or its driver."""
        return [path for path in self.vendor.device_files if os.path.exists(path)]

    def synchronize(self) -> None:
        pass

    def default_generator(self) -> torch.Generator:
        return self.generators[0]

    def new_generator(self) -> torch.Generator:
        return torch.Generator(self.device) if self.on_gpu else self.generators[1]()

    def free_bytes(self) -> int:
        import psutil

        return psutil.virtual_memory().available

    def release_memory(self) -> None:
        """Give cached memory back to the device, so that other workers can use it."""
        pass

    def throttled(self) -> bool:
        """Return whether heat or power is slowing the device down just now."""
        return False

    def convolves_in_tf32(self) -> bool:
        """Return whether torch computes float32 convolutions in tf32, as by default on NVIDIA."""
        return self.on_gpu and self.vendor.has_tf32 and torch.backends.cudnn.allow_tf32

    def device_names(self) -> list[str]:
        """Return the model name of each GPU that this process can see."""
        return []

    def describe(self) -> dict[str, str]:
        """Return the device's name and its driver's version, as fields of a run's header."""
        return {"device": f"Triton interpreter on {platform.machine()}"}

    def environment(self) -> dict[str, str]:
        """Return the device and the versions of the software, as fields of a run's header."""
        versions = {"torch": str(torch.__version__), "python": platform.python_version()}
        if triton := sys.modules.get("triton"):
            versions["triton"] = triton.__version__
        return {**self.describe(), **versions}


class Gpu(Adapter):
    """A GPU or an NPU. A vendor's subclass needs only `is_this_build`."""

    on_gpu = True

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(self.vendor.device_type)  # torch knows "npu" only with torch_npu

    def present(self) -> bool:
        return self.is_this_build() and self.module.is_available()

    def is_this_build(self) -> bool:
        """Return whether the installed torch is this vendor's build."""
        raise NotImplementedError

    def synchronize(self) -> None:
        self.module.synchronize()

    def default_generator(self) -> torch.Generator:
        index = self.module.current_device()  # first: it fills the tuple of generators
        return self.module.default_generators[index]

    def free_bytes(self) -> int:
        return self.module.mem_get_info()[0]

    def release_memory(self) -> None:
        # Python's collector counts objects, not bytes, so it leaves huge tensors in dead cycles.
        if self.module.memory_allocated() > self.free_bytes() // 32:
            gc.collect()
        self.module.empty_cache()

    def hold(self, cycles: int = _LONG_HOLD_CYCLES) -> None:
        """Keep the current stream busy for about `cycles`, so that work queues up behind it."""
        with harness_work("hold a stream"):
            if hasattr(self.module, "_sleep"):
                self.module._sleep(cycles)
                return
            # torch-npu has no `_sleep`. Each pass takes the device longer to run than the host
            # takes to queue it.
            ballast = _ballast(torch.device(self.device.type, self.module.current_device()))
            for _ in range(math.ceil(cycles / _BALLAST_CYCLES)):
                ballast.neg_()

    def cache_bytes(self) -> int:
        """Return the size of the L2 cache."""
        properties = self.module.get_device_properties(self.module.current_device())
        return max(getattr(properties, "L2_cache_size", 0), self.vendor.cache_bytes)

    def driver_version(self) -> str:
        return "unknown"

    def device_names(self) -> list[str]:
        return [self.module.get_device_name(i) for i in range(self.module.device_count())]

    def describe(self) -> dict[str, str]:
        name = self.module.get_device_name(self.module.current_device())
        return {"device": name, "driver": self.driver_version()}


class Ascend(Gpu):
    """Huawei's NPUs, through `torch_npu`."""

    def is_this_build(self) -> bool:
        if importlib.util.find_spec("torch_npu") is None:
            return False
        importlib.import_module("torch_npu")
        return True

    def driver_version(self) -> str:
        with contextlib.suppress(OSError):
            return Path("/usr/local/Ascend/driver/version.info").read_text().split()[0]
        return "unknown"


class MetaX(Gpu):
    """MetaX's GPUs, whose build of torch poses as CUDA."""

    def is_this_build(self) -> bool:
        return _is_metax()

    def driver_version(self) -> str:
        return str(getattr(torch.version, "maca", "unknown"))


class Rocm(Gpu):
    """AMD's GPUs."""

    def is_this_build(self) -> bool:
        return bool(torch.version.hip)

    def driver_files(self) -> list[str]:
        """Return none without ROCm or its torch, since integrated graphics have the driver too."""
        has_rocm = self.is_this_build() or os.path.isdir(os.environ.get("ROCM_PATH", "/opt/rocm"))
        return super().driver_files() if has_rocm else []

    def driver_version(self) -> str:
        return f"HIP {torch.version.hip}"


class Cuda(Gpu):
    """NVIDIA's GPUs. NVML gives their driver's version and their throttling."""

    # Hardware slowdown, thermal slowdown by software and by hardware, and the power brake.
    _THROTTLES = 0x8 | 0x20 | 0x40 | 0x80
    _handle: Any = None

    def is_this_build(self) -> bool:
        return bool(torch.version.cuda) and not _is_metax()

    def throttled(self) -> bool:
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is None:
                pynvml.nvmlInit()
                uuid = self.module.get_device_properties(self.module.current_device()).uuid
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
            return bool(reasons & self._THROTTLES)
        return False

    def driver_version(self) -> str:
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return str(pynvml.nvmlSystemGetDriverVersion())
        return "unknown"


def _is_metax() -> bool:
    """Return whether the installed torch or Triton is MetaX's build."""
    triton = importlib.util.find_spec("triton")  # an import would settle TRITON_INTERPRET
    folder = Path(triton.origin).parent if triton and triton.origin else None
    has_backend = folder is not None and (folder / "backends" / "metax").is_dir()
    return "+metax" in torch.__version__ or has_backend


_ADAPTERS = {"ascend": Ascend, "metax": MetaX, "rocm": Rocm, "cuda": Cuda, "cpu": Adapter}


def adapter_for(name: str, emulate: bool = False) -> Adapter:
    """Return the adapter of a vendor or, with `emulate`, the CPU's under that vendor's limits."""
    return (Adapter if emulate else _ADAPTERS[name])(vendor_named(name))


def detect() -> str:
    """Return the vendor of this machine's GPU, or "cpu" if nothing suggests that it has one.

    Raise HarnessError if there is a driver that torch cannot use, unless the user hid the GPUs.
    """
    for name in VENDORS:
        if name != "cpu" and works(name):
            return name
    for vendor in VENDORS.values():
        driver_files = adapter_for(vendor.name).driver_files()
        if driver_files and not _is_hidden(vendor):
            raise HarnessError(
                f"this machine has a driver for {vendor.name} ({driver_files[0]}), but torch "
                f"{torch.__version__} cannot use a GPU. Run `harness doctor`, or pass "
                "--vendor cpu for Triton's interpreter"
            )
    return "cpu"


def require_gpu(name: str) -> None:
    """Raise HarnessError unless torch can use a GPU of the vendor `name`."""
    if not works(vendor_named(name).name):
        raise HarnessError(
            f"no working {name} GPU here. To check in Triton's interpreter under that "
            "vendor's limits, add --emulate to `harness check`"
        )


def works(name: str) -> bool:
    """Return whether torch can use this vendor's GPU. Raise HarnessError if its stack is broken."""
    try:
        return adapter_for(name).present()
    except Exception as error:
        raise HarnessError(f"the {name} stack is installed but does not load: {error}") from error


def _is_hidden(vendor: Vendor) -> bool:
    """Return whether the user has hidden every GPU on purpose, as by CUDA_VISIBLE_DEVICES."""
    settings = [os.environ[name] for name in vendor.visible_devices if name in os.environ]
    return bool(settings) and settings[0].strip() in ("", "-1")

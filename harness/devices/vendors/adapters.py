"""Thin adapters over each vendor's torch. The only place that asks which vendor it is."""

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

_BALLAST_CYCLES = 400_000  # about those of one pass


@functools.cache
def _ballast(device: torch.device) -> torch.Tensor:
    return torch.zeros(2**25, device=device)


class Adapter:
    """The host's processor, which runs Triton's interpreter."""

    on_gpu = False
    # The default one, and the class of the others. A fake device puts its own here.
    generators: tuple[Any, Any] = (torch.default_generator, torch.Generator)

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor
        self.device = torch.device("cpu")

    @property
    def reference_device(self) -> torch.device:
        return torch.device("cpu") if "float64" in self.vendor.missing_dtypes else self.device

    @property
    def module(self) -> Any:
        """`torch.cuda`, or what stands for it: events, streams and generators are alike."""
        return torch.get_device_module(self.device.type)

    def present(self) -> bool:
        return True

    def signs_of_a_card(self) -> list[str]:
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
        pass

    def throttled(self) -> bool:
        return False

    def convolves_in_tf32(self) -> bool:
        """Whether PyTorch lets a float32 convolution do so, as it does by default on NVIDIA."""
        return self.on_gpu and self.vendor.has_tf32 and torch.backends.cudnn.allow_tf32

    def card_names(self) -> list[str]:
        return []

    def describe(self) -> dict[str, str]:
        return {"device": f"Triton interpreter on {platform.machine()}"}

    def environment(self) -> dict[str, str]:
        """The device and the versions, as fields of a run's header."""
        versions = {"torch": str(torch.__version__), "python": platform.python_version()}
        if triton := sys.modules.get("triton"):
            versions["triton"] = triton.__version__
        return {**self.describe(), **versions}


class Gpu(Adapter):
    on_gpu = True

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(self.vendor.device_type)  # torch knows "npu" only with torch_npu

    def present(self) -> bool:
        return self.is_this_build() and self.module.is_available()

    def is_this_build(self) -> bool:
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

    def hold(self, cycles: int) -> None:
        """Keep the current stream busy, so that work queues up behind it."""
        with harness_work("hold a stream"):
            if hasattr(self.module, "_sleep"):
                self.module._sleep(cycles)
                return
            # torch-npu has none. A pass over this buffer takes the card longer than the host.
            ballast = _ballast(torch.device(self.device.type, self.module.current_device()))
            for _ in range(math.ceil(cycles / _BALLAST_CYCLES)):
                ballast.neg_()

    def cache_bytes(self) -> int:
        properties = self.module.get_device_properties(self.module.current_device())
        return max(getattr(properties, "L2_cache_size", 0), self.vendor.cache_bytes)

    def driver_version(self) -> str:
        return "unknown"

    def card_names(self) -> list[str]:
        return [self.module.get_device_name(i) for i in range(self.module.device_count())]

    def describe(self) -> dict[str, str]:
        name = self.module.get_device_name(self.module.current_device())
        return {"device": name, "driver": self.driver_version()}


class Ascend(Gpu):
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
    def is_this_build(self) -> bool:
        return _is_metax()

    def driver_version(self) -> str:
        return str(getattr(torch.version, "maca", "unknown"))


class Rocm(Gpu):
    def is_this_build(self) -> bool:
        return bool(torch.version.hip)

    def signs_of_a_card(self) -> list[str]:
        """Integrated graphics have the driver too, but neither ROCm nor its torch."""
        has_rocm = self.is_this_build() or os.path.isdir(os.environ.get("ROCM_PATH", "/opt/rocm"))
        return super().signs_of_a_card() if has_rocm else []

    def driver_version(self) -> str:
        return f"HIP {torch.version.hip}"


class Cuda(Gpu):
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
    triton = importlib.util.find_spec("triton")  # found, not imported: that would fix its mode
    folder = Path(triton.origin).parent if triton and triton.origin else None
    has_backend = folder is not None and (folder / "backends" / "metax").is_dir()
    return "+metax" in torch.__version__ or has_backend


_ADAPTERS = {"ascend": Ascend, "metax": MetaX, "rocm": Rocm, "cuda": Cuda, "cpu": Adapter}


def adapter_for(name: str, emulate: bool = False) -> Adapter:
    return (Adapter if emulate else _ADAPTERS[name])(vendor_named(name))


def detect() -> str:
    """The vendor of this machine's card; `cpu` only if nothing suggests that it has one."""
    for name in VENDORS:
        if name != "cpu" and works(name):
            return name
    for vendor in VENDORS.values():
        signs = adapter_for(vendor.name).signs_of_a_card()
        if signs and not _hidden(vendor):
            raise HarnessError(
                f"this machine has a driver for {vendor.name} ({signs[0]}), but torch "
                f"{torch.__version__} cannot use a card. Run `harness doctor`, or pass "
                "--vendor cpu for Triton's interpreter"
            )
    return "cpu"


def require_gpu(name: str) -> None:
    if not works(vendor_named(name).name):
        raise HarnessError(
            f"no working {name} card here. To check in Triton's interpreter under that "
            "vendor's limits, add --emulate to `harness check`"
        )


def works(name: str) -> bool:
    try:
        return adapter_for(name).present()
    except Exception as error:
        raise HarnessError(f"the {name} stack is installed but does not load: {error}") from error


def _hidden(vendor: Vendor) -> bool:
    """Whether the user has hidden every card on purpose."""
    settings = [os.environ[name] for name in vendor.visible_devices if name in os.environ]
    return bool(settings) and settings[0].strip() in ("", "-1")

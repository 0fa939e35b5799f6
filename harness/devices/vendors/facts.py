"""What is known of each vendor without its GPU, from the vendor's own source and documents."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...model.errors import HarnessError

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Limits:
    """The limits of a launch. None means that the vendor sets or publishes no such limit."""

    grid_axes: tuple[int, int, int] | None = None  # the largest size of each axis of the grid
    grid_product: int | None = None  # the most programs in a grid
    warps: int | None = None
    buffer_bytes: int | None = None  # on-chip memory for all the tiles of a program
    thread_bytes: int | None = None  # a thread's private memory, to which registers spill
    ptx: bool = False  # whether inline PTX assembly compiles


@dataclass(frozen=True)
class Vendor:
    """The facts about one vendor. A port to a new vendor starts with one of these."""

    name: str
    device_type: str  # as in `torch.device`
    # The Triton target that emulation stands in for: backend, architecture and warp size.
    target: tuple[str, int | str, int]
    properties: Mapping[str, int] = field(default_factory=dict)  # as Triton's driver gives them
    limits: Limits = Limits()
    missing_dtypes: tuple[str, ...] = ()
    visible_devices: tuple[str, ...] = ()  # environment variables; the first that is set wins
    device_files: tuple[str, ...] = ()  # signs that the machine has the GPU or its driver
    cache_bytes: int = 0  # the size of L2, in case the GPU does not report it
    architectures: tuple[str, ...] = ()  # what `harness compile` builds for
    ray_resource: str = "GPU"  # what a Ray cluster calls such a device
    has_tf32: bool = False  # if so, `tl.dot` multiplies float32 in tf32 by default
    tested_on_hardware: bool = False  # whether the harness has been run on this vendor's hardware
    # Libraries detect the vendor from the fields below, so the emulated GPU imitates them.
    device_name: str = ""
    tool: str = ""  # such as nvidia-smi
    torch_versions: Mapping[str, str] = field(default_factory=dict)  # in `torch.version`
    triton_extras: tuple[str, ...] = ()  # what its fork adds to `triton.language.extra`

    @property
    def poses_as(self) -> str:
        """Return the name of the vendor whose limits apply. The CPU takes NVIDIA's."""
        return "cuda" if self.name == "cpu" else self.name

    @property
    def cores(self) -> int:
        """Return the number of streaming multiprocessors, or of vector cores on an NPU."""
        return self.properties.get("num_vectorcore") or self.properties["multiprocessor_count"]


_CUDA = Vendor(
    "cuda",
    "cuda",
    ("cuda", 90, 32),
    {"multiprocessor_count": 132, "max_shared_mem": 232448},
    Limits(grid_axes=(_INT32_MAX, 65535, 65535), warps=32, ptx=True),
    visible_devices=("CUDA_VISIBLE_DEVICES",),
    device_files=("/dev/nvidiactl", "/proc/driver/nvidia/version"),
    cache_bytes=50 * 2**20,
    architectures=("sm_80", "sm_90", "sm_100"),
    has_tf32=True,
    tested_on_hardware=True,
    device_name="NVIDIA H100",
    tool="nvidia-smi",
    torch_versions={"cuda": "12.8"},
)
# In the order of detection: Ascend and MetaX can both pose as CUDA.
_VENDORS = (
    Vendor(
        "ascend",
        "npu",
        ("npu", "Ascend910B3", 0),
        {"num_aicore": 20, "num_vectorcore": 40},
        Limits(grid_product=65535, buffer_bytes=192 * 1024),
        missing_dtypes=("float64",),
        visible_devices=("ASCEND_RT_VISIBLE_DEVICES",),
        device_files=("/dev/davinci_manager",),
        cache_bytes=192 * 2**20,
        architectures=("Ascend910B3",),
        ray_resource="NPU",
        device_name="Ascend910B3",
        tool="npu-smi",
        triton_extras=("ascend", "cann"),
    ),
    Vendor(
        "metax",
        "cuda",
        ("maca", 80, 64),
        {"multiprocessor_count": 104, "max_shared_mem": 65536},
        Limits(warps=8, thread_bytes=4096),
        visible_devices=("MACA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        device_files=("/dev/mxcd",),
        cache_bytes=8 * 2**20,
        device_name="MetaX C500",
        tool="mx-smi",
        torch_versions={"maca": "emulated"},
        has_tf32=True,
    ),
    Vendor(
        "rocm",
        "cuda",
        ("hip", "gfx942", 64),
        {"multiprocessor_count": 304, "max_shared_mem": 65536},
        Limits(warps=16),
        visible_devices=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        device_files=("/dev/kfd",),
        cache_bytes=256 * 2**20,
        architectures=("gfx942",),
        device_name="AMD Instinct MI300X",
        tool="rocm-smi",
    ),
    _CUDA,
    # With no GPU and no `--vendor`, kernels meet the compiler and the limits of NVIDIA's.
    Vendor(
        "cpu",
        "cpu",
        _CUDA.target,
        _CUDA.properties,
        _CUDA.limits,
        cache_bytes=_CUDA.cache_bytes,
        ray_resource="CPU",
        has_tf32=True,
        device_name=_CUDA.device_name,
        tool=_CUDA.tool,
        torch_versions=_CUDA.torch_versions,
    ),
)
VENDORS = {vendor.name: vendor for vendor in _VENDORS}


def vendor_named(name: str) -> Vendor:
    if name not in VENDORS:
        raise HarnessError(f"no vendor {name!r}; there are {', '.join(sorted(VENDORS))}")
    return VENDORS[name]

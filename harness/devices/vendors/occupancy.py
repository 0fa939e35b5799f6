"""How much of a GPU a kernel can fill."""

from typing import Any

from .adapters import Cuda, Gpu

# The most programs on one SM, for the compute capabilities where that is not 32.
_MAX_PROGRAMS = {(7, 5): 16, (8, 6): 16, (8, 7): 16, (8, 9): 24, (12, 0): 24, (12, 1): 24}
_SCHEDULERS = 4  # Each has a quarter of an SM's registers, and a warp lives in one quarter.


def _properties(gpu: Gpu) -> Any:
    return gpu.module.get_device_properties(gpu.module.current_device())


def _rounded_up(value: int, step: int) -> int:
    return -(-value // step) * step


def core_count(gpu: Gpu) -> int | None:
    """Return the number of SMs or compute units, if torch gives it."""
    return getattr(_properties(gpu), "multi_processor_count", None)


def occupancy_of(gpu: Gpu, threads: int, registers: int, shared_bytes: int) -> float | None:
    """Return the share of an SM's warps that a kernel can fill, or None on a GPU not NVIDIA's.

    `threads` and `shared_bytes` are those of one program, and `registers` those of one thread.

    On an H100, programs of 256 threads with 128 registers each fit two to an SM, which is 0.25.
    """
    if not isinstance(gpu, Cuda):
        return None
    device = _properties(gpu)
    warps, most_warps = -(-threads // 32), device.max_threads_per_multi_processor // 32
    warp_registers = _rounded_up(max(registers, 1) * 32, 256)
    reserved_bytes = 1024 if device.major >= 8 else 0  # by the driver, for each program
    program_bytes = _rounded_up(max(shared_bytes + reserved_bytes, 1), 128)
    programs = min(
        _MAX_PROGRAMS.get((device.major, device.minor), 32),
        most_warps // warps,
        device.regs_per_multiprocessor // _SCHEDULERS // warp_registers * _SCHEDULERS // warps,
        device.shared_memory_per_multiprocessor // program_bytes,
    )
    return round(programs * warps / most_warps, 4)

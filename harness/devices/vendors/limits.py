"""Checking a launch against a vendor's limits.

`vendor.poses_as` names the vendor whose limits apply, which for the CPU is "cuda".
`vendor.target[2]` is the number of threads in a warp.
"""

import enum
import math
from collections.abc import Sequence

from .facts import Vendor


class Limit(enum.Enum):
    """The part of a launch that a vendor refuses."""

    GRID = enum.auto()
    WARPS = enum.auto()
    TILE = enum.auto()
    FEATURE = enum.auto()  # a dtype, or inline assembly


class LimitError(Exception):
    """The vendor's GPU or compiler would refuse this launch.

    `launch` describes the launch in words. If the grid is too large, `excess` is its size as a
    multiple of the limit.
    """

    def __init__(self, message: str, limit: Limit, launch: str = "", excess: float = 0.0) -> None:
        super().__init__(message)
        self.limit, self.launch, self.excess = limit, launch, excess


def check_launch(vendor: Vendor, grid: Sequence[int], warps: int) -> None:
    """Raise LimitError if the grid or the number of warps is too large for `vendor`."""
    limits = vendor.limits
    for axis, (size, max_size) in enumerate(zip(grid, limits.grid_axes or (), strict=False)):
        if size > max_size:
            raise LimitError(
                f"grid axis {axis} is {size:,}; {vendor.poses_as}'s limit is {max_size:,}",
                Limit.GRID,
                excess=size / max_size,
            )
    if limits.grid_product and math.prod(grid) > limits.grid_product:
        raise LimitError(
            f"the grid has {math.prod(grid):,} programs; "
            f"{vendor.poses_as}'s limit is {limits.grid_product:,}",
            Limit.GRID,
            excess=math.prod(grid) / limits.grid_product,
        )
    if limits.warps and warps > limits.warps:
        raise LimitError(
            f"num_warps is {warps}; {vendor.poses_as}'s limit is {limits.warps} warps "
            f"({limits.warps * vendor.target[2]:,} threads)",
            Limit.WARPS,
        )


def check_tile(vendor: Vendor, size_bytes: int, warps: int) -> None:
    """Raise LimitError if a program of `vendor` cannot hold `size_bytes` of tiles at once."""
    limits = vendor.limits
    # The unified buffer is the on-chip memory in which an Ascend core holds a program's tiles.
    if limits.buffer_bytes and size_bytes > limits.buffer_bytes:
        raise LimitError(
            f"a program's tiles take at least {size_bytes // 1024:,} KiB; "
            f"{vendor.poses_as}'s limit is the unified buffer of {limits.buffer_bytes // 1024} KiB",
            Limit.TILE,
        )
    if limits.thread_bytes and size_bytes >= limits.thread_bytes * warps * vendor.target[2]:
        raise LimitError(
            f"tiles of {size_bytes // 1024:,} KiB over {warps} warps reach {vendor.name}'s limit "
            f"of {limits.thread_bytes // 1024} KB of private memory a thread",
            Limit.TILE,
        )


def check_dtype(vendor: Vendor, dtype: str) -> None:
    if dtype in vendor.missing_dtypes:
        raise LimitError(
            f"the kernel computes in {dtype}, which {vendor.poses_as} lacks", Limit.FEATURE
        )


def check_assembly(vendor: Vendor) -> None:
    """Raise LimitError if `vendor` cannot compile a kernel that holds inline assembly."""
    if not vendor.limits.ptx and vendor.name != "rocm":  # AMD's compiler takes its own assembly
        raise LimitError(
            f"the kernel holds inline assembly, and {vendor.poses_as} has no PTX", Limit.FEATURE
        )

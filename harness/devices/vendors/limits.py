"""A launch against a vendor's limits."""

import math
from collections.abc import Sequence

from .facts import Vendor


class LimitError(Exception):
    """The vendor's card or compiler would refuse this launch."""


def check_launch(vendor: Vendor, grid: Sequence[int], warps: int) -> None:
    limits = vendor.limits
    for axis, (size, most) in enumerate(zip(grid, limits.grid_axes or (), strict=False)):
        if size > most:
            raise LimitError(f"grid axis {axis} is {size:,}; {vendor.poses_as}'s limit is {most:,}")
    if limits.grid_product and math.prod(grid) > limits.grid_product:
        raise LimitError(
            f"the grid has {math.prod(grid):,} programs; "
            f"{vendor.poses_as}'s limit is {limits.grid_product:,}"
        )
    if limits.warps and warps > limits.warps:
        raise LimitError(
            f"num_warps is {warps}; {vendor.poses_as}'s limit is {limits.warps} warps "
            f"({limits.warps * vendor.target[2]:,} threads)"
        )


def check_tile(vendor: Vendor, size_bytes: int, warps: int) -> None:
    """`size_bytes` is the least that a program must hold at once."""
    limits = vendor.limits
    if limits.buffer_bytes and size_bytes > limits.buffer_bytes:
        raise LimitError(
            f"a program's tiles take at least {size_bytes // 1024:,} KiB; "
            f"{vendor.poses_as}'s limit is the unified buffer of {limits.buffer_bytes // 1024} KiB"
        )
    if limits.thread_bytes and size_bytes >= limits.thread_bytes * warps * vendor.target[2]:
        raise LimitError(
            f"tiles of {size_bytes // 1024:,} KiB over {warps} warps reach {vendor.name}'s limit "
            f"of {limits.thread_bytes // 1024} KB of private memory a thread"
        )


def check_dtype(vendor: Vendor, dtype: str) -> None:
    if dtype in vendor.missing_dtypes:
        raise LimitError(f"the kernel computes in {dtype}, which {vendor.poses_as} lacks")


def check_assembly(vendor: Vendor) -> None:
    if not vendor.limits.ptx and vendor.name != "rocm":
        raise LimitError(f"the kernel holds inline assembly, and {vendor.poses_as} has no PTX")

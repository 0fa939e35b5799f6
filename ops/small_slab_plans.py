"""The launch of `kernels.small_slabs`, which explains slabs and groups. It uses no tuning table.

The kernel spends as many instructions on a tile's padding as on its elements. So its speed follows
a group's *fill*, which is the share of the tile that the group takes up.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .geometry import SECTOR_BYTES, VECTOR_BYTES, RowGeometry
from .integers import cdiv, next_power_of_2
from .kernels import small_slabs
from .plans import LaunchPlan
from .rows import RowView
from .scheduling import KernelFormula, LaunchBuilder, Launches
from .targets import Target

_ELEMENTS_PER_THREAD = 32
_LARGEST_SLAB = 2560  # elements; strips suit a larger one
# The speed of a full tile, by the warps of a program and by the bytes that a thread loads at once.
_SPEED_BY_WARPS = {4: 1.0, 8: 0.92}
_SPEED_BY_VECTOR = {16: 1.0, 8: 0.9, 4: 0.78, 2: 0.6}


class Group(NamedTuple):
    """A program's work: `slabs` slabs, in a tile of `block_rows` rows.

    `speed` is the group's fill, scaled down for a large program and for short vectors.
    """

    speed: float
    slabs: int
    block_rows: int
    warps: int


def _groups(geometry: RowGeometry, target: Target) -> Iterator[Group]:
    """Yield the largest group that fits each size of tile and starts on each size of vector."""
    slab_size, size = geometry.slab_size, geometry.element_bytes
    for warps, full_speed in _SPEED_BY_WARPS.items():
        elements = warps * target.warp_size * _ELEMENTS_PER_THREAD
        block_rows = elements // next_power_of_2(geometry.length)
        for vector_bytes, vector_speed in _SPEED_BY_VECTOR.items():
            multiple = vector_bytes // math.gcd(vector_bytes, slab_size * size)
            if slabs := block_rows // geometry.inner // multiple * multiple:
                fill = slabs * slab_size / elements
                yield Group(fill * full_speed * vector_speed, slabs, block_rows, warps)


def _tiles_suffice(geometry: RowGeometry) -> bool:
    """Return whether tiles load whole vectors, and enough of them from each line."""
    if not geometry.loads_whole_vectors:
        return False
    if geometry.family == "reduce":
        return geometry.inner >= 16 or geometry.element_bytes == 2
    return geometry.inner >= 16 or geometry.length > 32


def _least_speed(geometry: RowGeometry) -> float:
    """Return the `Group.speed` from which groups are faster than tiles or strips."""
    inner, length = geometry.inner, geometry.length
    if _tiles_suffice(geometry):
        return math.inf
    if geometry.family == "reduce":  # A reduction has no scattered stores, so tiles lose little.
        is_small = (inner <= 64 and length <= 32) or (inner <= 8 and length <= 128)
        return 0.6 if is_small else math.inf
    if geometry.slab_size > _LARGEST_SLAB or inner > (40 if geometry.is_half_softmax else 128):
        return math.inf
    if not geometry.is_half_softmax:
        return 0.45 if length <= 32 else 0.6
    if inner * geometry.element_bytes >= SECTOR_BYTES:
        return 0.6
    return 0.4 if length <= 64 else 0.5  # Each store of a tile would write only parts of sectors.


def group_for(geometry: RowGeometry, target: Target) -> Group | None:
    """Return the best group of adjoining slabs, or None if it is slow or leaves cores idle."""
    if geometry.length < 2 or not (best := max(_groups(geometry, target), default=None)):
        return None
    fills_the_gpu = geometry.rows >= target.cores * best.slabs * geometry.inner
    return best if fills_the_gpu and best.speed >= _least_speed(geometry) else None


def magic_number(divisor: int) -> int:
    """Return a multiplier and, in the lowest 5 bits, a shift that divide numbers under 2^14."""
    shift = 14 + (divisor - 1).bit_length()
    return cdiv(2**shift, divisor) << 5 | shift


def schedule(
    formula: KernelFormula, rows: RowView, geometry: RowGeometry, target: Target
) -> Launches | None:
    """Return the launch that reads adjoining slabs in groups, or None if they do not suit."""
    if formula.cast or (formula.reduces and not rows.has_results_in_order):
        return None
    if not (group := group_for(geometry, target)):
        return None
    inner, length, size = geometry.inner, geometry.length, geometry.element_bytes
    group_rows = group.slabs * inner
    vector = math.gcd(group_rows * length, VECTOR_BYTES // size)
    input_registers = _ELEMENTS_PER_THREAD * geometry.inputs * size // 4
    plan = LaunchPlan(group.block_rows, next_power_of_2(length), group.warps)
    launch = LaunchBuilder(formula, rows, geometry, plan, target).launch(
        small_slabs.in_groups,
        cdiv(geometry.rows, group_rows),
        # Without a limit, the code for a ragged end would take registers from every program.
        max_registers=input_registers + 48,
        n_rows=geometry.rows,
        group_rows=group_rows,
        inner_magic=magic_number(inner),
        slab_magic=magic_number(inner * length),
        DIVISOR=vector,
        RAGGED_END=geometry.rows * length % vector > 0,
        SWIZZLE=inner * length * size % 32 == 0,
    )
    return (launch,), 0

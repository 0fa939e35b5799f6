"""The launches of `kernels.strips`, for the shapes on which they beat the table's schedules.

A slab is a contiguous matrix whose columns are the op's rows. The kernel folds it into lines of
`period` elements, each of which holds `groups` elements of every row. A program takes a strip: the
same few positions of every line.

A strip is 128 or 256 bytes wide and some hundreds of lines long. A shorter one does not repay the
exchange of statistics between programs, and a longer one leaves the cache before its second pass.
"""

from typing import NamedTuple

from .integers import cdiv
from .kernels import slabs, strips
from .plans import CACHED_BYTES, LaunchPlan, RowGeometry, group_count
from .rows import RowView
from .scheduling import MAX_POLLS, KernelFormula, LaunchBuilder, Launches
from .targets import Target

_CACHE_LINE_BYTES = 128
_ROW_LENGTHS = range(2000, 2**14 + 1)
_FEW_ROWS = 16  # With fewer rows in a slab, the table's tiles load only a few bytes at a time.


class StripSizes(NamedTuple):
    """The kernel's BLOCK_P, `n_groups`, number of warps and BLOCK_N."""

    positions: int
    groups: int
    warps: int
    lines_per_step: int


def _sizes(geometry: RowGeometry) -> StripSizes | None:
    """Return the sizes of the strips, or None if another schedule is as fast.

    `geometry.inner` is the number of rows in a slab. A `divisor` above 1 says that accesses across
    those rows are aligned already, and an input below CACHED_BYTES stays in L2 between two passes.
    """
    if geometry.family == "reduce" or geometry.divisor > 1 or geometry.nbytes < CACHED_BYTES:
        return None
    if geometry.length not in _ROW_LENGTHS or geometry.length * geometry.inner >= 2**30:
        return None
    is_half, is_backward = geometry.element_bytes == 2, geometry.family == "backward"
    positions = _CACHE_LINE_BYTES // geometry.element_bytes
    most_lines = 768 if is_half and not is_backward else 512
    # 16 groups halve the number of lines. A line must also be as long as a slab's unaligned ends.
    needs_16 = geometry.length > 8 * most_lines or 8 * geometry.inner < slabs.ALIGN.value
    groups = 16 if needs_16 else 8
    if geometry.inner < _FEW_ROWS:
        return StripSizes(positions, groups, warps=4, lines_per_step=8)
    if is_backward:
        return StripSizes(2 * positions, groups, warps=8, lines_per_step=4) if is_half else None
    if geometry.length <= 4096:
        return None
    return StripSizes(positions, groups, warps=8, lines_per_step=4)


def schedule(
    formula: KernelFormula, rows: RowView, geometry: RowGeometry, target: Target
) -> Launches | None:
    """Return the launches for slabs of long unaligned rows, or None if strips do not suit them.

    A slab needs an 8-byte word of scratch for each position. If the words of all slabs do not fit,
    the slabs are done in several batches.
    """
    # `pipelining` says that a program may wait for others of its launch. A `group_count` above 1
    # says that the rows are to be cut into groups for the kernel `streamed` instead.
    if not (target.pipelining and (sizes := _sizes(geometry))) or group_count(geometry, target) > 1:
        return None
    inner, slab_count = geometry.inner, geometry.rows // geometry.inner
    period, threads = sizes.groups * inner, sizes.warps * target.warp_size
    slabs_that_fit = geometry.max_scratch_bytes // (8 * period)
    # A program waits for up to three others in each group, which must all be running.
    if not slabs_that_fit or 3 * sizes.groups > target.cores or period < slabs.ALIGN.value:
        return None
    batch_size = cdiv(slab_count, cdiv(slab_count, slabs_that_fit))
    vector = 16 // geometry.element_bytes
    lanes = threads * vector // sizes.positions
    arguments = {
        "n_steps": cdiv(geometry.length, sizes.groups * lanes * sizes.lines_per_step),
        "n_groups": sizes.groups,
        "slab_size": geometry.length * inner,
        "max_polls": MAX_POLLS,
        "BLOCK_P": sizes.positions,
        "LANES": lanes,
        "BLOCK_GROUPS": max(sizes.groups, threads // sizes.positions),
        "DIVISOR": vector,
    }
    # `keeps` asks the cache to keep a strip until its second pass.
    plan = LaunchPlan(1, sizes.lines_per_step, sizes.warps, keeps=True)
    builder = LaunchBuilder(formula, rows, geometry, plan, target)
    programs_per_slab = sizes.groups * cdiv(inner, sizes.positions)
    scratch, launches = 2 * batch_size * period, []  # A word is two float32 elements.
    for first in range(0, slab_count, batch_size):
        programs = min(batch_size, slab_count - first) * programs_per_slab
        launches.append(builder.clearing(0, scratch))
        launches.append(builder.launch(strips.in_strips, programs, first_slab=first, **arguments))
    return tuple(launches), scratch

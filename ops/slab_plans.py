"""The launches of `kernels.slabs`. Their sizes follow from the GPU's, and come from no table.

A slab is a contiguous matrix whose columns are the op's rows. The kernels read it as one array,
folded into lines in which each position always belongs to the same row.
"""

from .geometry import CACHED_BYTES, LOOSE, VECTOR_BYTES, RowGeometry
from .integers import cdiv, next_power_of_2
from .kernels import slabs, splits
from .kernels.tiles import PADDED
from .plans import LaunchPlan
from .rows import RowView
from .scheduling import KernelFormula, LaunchBuilder, Launches
from .targets import Target

_FEW_ROWS, _MOST_ROWS = 32, 64  # in a slab
_LEAST_SLAB_BYTES = 2**23
_WARPS, _WARPS_PER_CORE = 4, 16
_LINES = 8  # in a tile; a thread loads one vector of 16 bytes from each


def _tiles_are_slower(geometry: RowGeometry) -> bool:
    """Return whether tiles of rows would be partly empty, or would load too little at a time.

    A backward op's first pass is only a sum, so it suffers less from either. In float32 and with
    few rows, its tiles are the slower only if they are both loose and unaligned.
    """
    # `inner` is the number of rows in one slab, and `vector` is how many of them one load covers.
    fill = geometry.inner / next_power_of_2(geometry.inner)
    if geometry.family != "backward":
        return fill < 1 or geometry.vector * geometry.element_bytes < 8
    if geometry.element_bytes == 4 and geometry.inner <= _FEW_ROWS:
        return fill < LOOSE and not geometry.loads_whole_vectors
    return fill < 1


def schedule(
    formula: KernelFormula, rows: RowView, geometry: RowGeometry, target: Target
) -> Launches | None:
    """Return the launches for large slabs of a few rows, or None if the table's tiles will do.

    The table is the tuning table. None is also returned if there are more rows than the GPU runs
    programs at once. `Launches` is the launches, with the number of scratch elements they need.
    """
    inner, slab_count = geometry.inner, geometry.rows // geometry.inner
    is_large = geometry.nbytes >= max(CACHED_BYTES, slab_count * _LEAST_SLAB_BYTES)
    if not (inner <= _MOST_ROWS and _tiles_are_slower(geometry) and is_large):
        return None
    programs = target.cores * _WARPS_PER_CORE // _WARPS
    positions = _WARPS * target.warp_size * VECTOR_BYTES // geometry.element_bytes
    blocks = cdiv(geometry.length, positions * _LINES)  # the tiles at the same positions
    # A strip is all the tiles at the same positions. `per_strip` programs share each one.
    if not (per_strip := min(blocks, programs // geometry.rows)):
        return None
    n_splits, block_rows = per_strip * inner, next_power_of_2(inner)
    builder = LaunchBuilder(formula, rows, geometry, LaunchPlan(block_rows, _LINES, _WARPS), target)
    arguments = {
        "n_tiles": slab_count,
        "n_splits": n_splits,
        "n_steps": cdiv(blocks, per_strip),
        "slab_size": geometry.length * inner,
        "ROW_TILING": PADDED.value,
        "BLOCK_P": positions,
        "SLICE": 1,
        "BLOCK_SPLITS": next_power_of_2(programs),
    }
    grids = {slabs.flat_stats: slab_count * n_splits, splits.merged: slab_count * block_rows}
    if not formula.reduces:
        grids[slabs.flat_finished] = geometry.rows * blocks
    launches = (builder.launch(kernel, grid, _WARPS, **arguments) for kernel, grid in grids.items())
    return tuple(launches), slab_count * (1 + n_splits) * 2 * block_rows

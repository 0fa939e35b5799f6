"""The launches of `kernels.bands`, which explains slabs and bands. They use no tuning table."""

from typing import NamedTuple

from .geometry import VECTOR_BYTES, RowGeometry
from .integers import cdiv
from .kernels import bands
from .kernels.tiles import INNER_ONLY
from .plans import LaunchPlan
from .rows import RowView
from .scheduling import BYTES_IN_FLIGHT, STATS_PER_PROGRAM, KernelFormula, LaunchBuilder, Launches
from .targets import Target

_WARPS = 4
_LEAST_BYTES = 2**24
# The speed of a full band, by the bytes that a program loads from each line.
_SPEED_BY_WIDTH = {256: 1.0, 128: 0.92, 64: 0.8}
# The least share of the loaded positions that must belong to a band's rows.
_LEAST_PRODUCT_FILL, _LEAST_LOGSUMEXP_FILL = 0.55, 0.7
_MERGED_ROWS = 128  # the size of a tile for `splits.merged`


class Bands(NamedTuple):
    """How a slab is cut into `per_slab` bands, of which each loads `positions` elements of a line.

    In a step, a thread loads `vectors` vectors that are `lines` lines apart.
    """

    per_slab: int
    positions: int
    lines: int
    vectors: int


def _tiles_suffice(geometry: RowGeometry) -> bool:
    """Return whether a tile's loads are wide enough, or the rows too short to repay a band's merge.

    Narrow loads cost instructions, of which a half-precision logsumexp has the fewest to spare.
    """
    is_half = geometry.element_bytes == 2
    if geometry.is_product:
        return geometry.vector > 1 or geometry.length < (64 if is_half else 256)
    return geometry.loads_whole_vectors or not is_half or geometry.length < 256


def bands_for(geometry: RowGeometry, target: Target) -> Bands | None:
    """Return the best bands for adjoining slabs, or None if tiles are as fast."""
    inner, size = geometry.inner, geometry.element_bytes
    if geometry.family != "reduce" or geometry.nbytes < _LEAST_BYTES or _tiles_suffice(geometry):
        return None
    if not geometry.has_32_bit_slabs:
        return None
    # An online sum of exps rescales once in each step, which longer steps make cheaper.
    vectors = 4 if geometry.is_product else 8
    least_fill = _LEAST_PRODUCT_FILL if geometry.is_product else _LEAST_LOGSUMEXP_FILL
    largest_shift, speeds = VECTOR_BYTES // size - geometry.vector, {}
    for width, speed in _SPEED_BY_WIDTH.items():
        positions, lines = width // size, _WARPS * target.warp_size * VECTOR_BYTES // width
        count = cdiv(inner, positions - largest_shift)
        fill = inner / (count * positions)
        if fill >= least_fill and geometry.length >= 2 * lines * vectors:
            speeds[Bands(count, positions, lines, vectors)] = fill * speed
    return max(speeds, key=speeds.__getitem__, default=None)


def schedule(
    formula: KernelFormula, rows: RowView, geometry: RowGeometry, target: Target
) -> Launches | None:
    """Return the launches that reduce adjoining slabs in bands, or None if they do not suit."""
    if formula.cast or not rows.has_results_in_order:
        return None
    if not (chosen := bands_for(geometry, target)):
        return None
    all_bands = geometry.slabs * chosen.per_slab
    steps = cdiv(geometry.length - 1, chosen.lines * chosen.vectors)
    step_bytes = chosen.lines * chosen.vectors * chosen.positions * geometry.element_bytes
    tiles = cdiv(geometry.rows, _MERGED_ROWS)
    scratch_per_split = tiles * 2 * _MERGED_ROWS
    splits_that_fit = geometry.max_scratch_bytes // (scratch_per_split * geometry.accumulator_bytes)
    wanted_splits = cdiv(target.cores * BYTES_IN_FLIGHT, all_bands * step_bytes)
    # The scratch buffer starts with room for the merged statistics, which is one split's worth.
    n_splits = max(1, min(wanted_splits, splits_that_fit - 1, steps // 2, STATS_PER_PROGRAM))
    plan = LaunchPlan(_MERGED_ROWS, chosen.vectors, _WARPS)
    builder = LaunchBuilder(formula, rows, geometry, plan, target)
    reduction = builder.launch(
        bands.in_bands,
        all_bands * n_splits,
        n_tiles=tiles,
        n_splits=n_splits,
        n_steps=cdiv(steps, n_splits),
        n_bands=chosen.per_slab,
        # If this is a multiple of `geometry.vector`, so is every shift.
        band_rows=cdiv(geometry.inner, chosen.per_slab * geometry.vector) * geometry.vector,
        DIVISOR=VECTOR_BYTES // geometry.element_bytes,
        BLOCK_P=chosen.positions,
        LINES=chosen.lines,
    )
    if n_splits == 1:
        return (reduction,), 0
    merge = builder.merging(tiles, n_splits, n_inner=geometry.rows, ROW_TILING=INNER_ONLY.value)
    return (reduction, merge), scratch_per_split * (1 + n_splits)

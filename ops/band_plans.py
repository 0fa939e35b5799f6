"""The launches of `kernels.bands`, which explains slabs, bands and lines. They use no table."""

from typing import NamedTuple

from .geometry import VECTOR_BYTES, RowGeometry
from .integers import cdiv, next_power_of_2
from .kernels import bands, splits
from .kernels.tiles import INNER_ONLY
from .plans import LaunchPlan
from .rows import RowView
from .scheduling import KernelFormula, LaunchBuilder, Launches
from .targets import Target

_MERGED_ROWS = 128  # by each program of `splits.merged`


class BandSizes(NamedTuple):
    positions: int
    warps: int
    unrolled: int
    fill: int


def sizes_for(geometry: RowGeometry, target: Target) -> BandSizes | None:
    return None


def schedule(
    formula: KernelFormula, rows: RowView, geometry: RowGeometry, target: Target
) -> Launches | None:
    if formula.cast or not (sizes := sizes_for(geometry, target)):
        return None
    inner, vector = geometry.inner, VECTOR_BYTES // geometry.element_bytes
    n_bands = cdiv(inner, sizes.positions - vector + geometry.vector)
    lines = sizes.warps * target.warp_size * vector // sizes.positions
    programs = geometry.rows // inner * n_bands
    steps, tiles = (
        cdiv(geometry.length - 1, lines * sizes.unrolled),
        cdiv(geometry.rows, _MERGED_ROWS),
    )
    entry_size = tiles * 2 * _MERGED_ROWS
    splits_that_fit = geometry.max_scratch_bytes // (entry_size * geometry.accumulator_bytes) - 1
    wanted = cdiv(target.cores * sizes.fill, programs * sizes.warps)
    n_splits = max(1, min(wanted, splits_that_fit, steps // 2, 64))
    plan = LaunchPlan(_MERGED_ROWS, sizes.unrolled, sizes.warps)
    builder = LaunchBuilder(formula, rows, geometry, plan, target)
    shared = {"n_tiles": tiles, "n_splits": n_splits}
    first = builder.launch(
        bands.in_bands,
        programs * n_splits,
        **shared,
        n_steps=cdiv(steps, n_splits),
        n_bands=n_bands,
        band_rows=cdiv(cdiv(inner, n_bands), geometry.vector) * geometry.vector,
        DIVISOR=vector,
        BLOCK_P=sizes.positions,
        LINES=lines,
    )
    if n_splits == 1:
        return (first,), 0
    block_splits = next_power_of_2(n_splits)
    slice_rows = min(_MERGED_ROWS, 512 // block_splits)
    merge = builder.launch(
        splits.merged,
        tiles * _MERGED_ROWS // slice_rows,
        4,
        **shared,
        n_inner=geometry.rows,
        ROW_TILING=INNER_ONLY.value,
        SLICE=slice_rows,
        BLOCK_SPLITS=block_splits,
    )
    return (first, merge), entry_size * (1 + n_splits)

"""The launches of `kernels.slabs`. Their sizes follow from the GPU's, and come from no table.

A slab is a contiguous matrix whose columns are the op's rows. The kernels read it as one array,
folded into lines in which each position always belongs to the same row.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .geometry import CACHED_BYTES, VECTOR_BYTES, RowGeometry
from .integers import cdiv, next_power_of_2
from .kernels import slabs
from .kernels.tiles import PADDED
from .plans import LaunchPlan
from .rows import RowView
from .scheduling import BYTES_IN_FLIGHT, KernelFormula, LaunchBuilder, Launches
from .targets import Target

# The most rows in a slab, for a softmax or its backward and for a reduction.
_MOST_SOFTMAX_ROWS, _MOST_REDUCED_ROWS = 64, 255
_LEAST_SOFTMAX_SLAB_BYTES = 2**23
_WARPS = (2, 4, 8)  # With one warp, Triton would gather by shuffles, which is far slower.
_MOST_SPLITS = 1024  # One program merges a row's statistics from them all.
_MERGE_COST = 4  # Merging a program's positions into rows takes as long as loading so many lines.
# The `Fold.speed` from which a reduction is faster than in tiles or bands.
_LEAST_PRODUCT_SPEED, _LEAST_LOGSUMEXP_SPEED = 0.4, 0.55
_SECOND_PASS_WARPS, _SECOND_PASS_LINES = 4, 8


class Fold(NamedTuple):
    """The first pass's sizes. On 132 SMs, 200 bfloat16 slabs of shape (6000, 27) get these:

        Fold(speed=0.82, warps=8, positions=2048, period=1944, lines=4, splits=2)

    Each is folded into 84 lines of 1,944 = 72 * 27 positions. Two programs take turns to load 4 of
    those lines, in a tile that is 2,048 positions wide. `speed` is the share of their time that
    goes on the slab's elements, scaled down if there are too few programs to keep the memory busy.
    It comes first, so that the `max` of several folds is the fastest.
    """

    speed: float
    warps: int
    positions: int
    period: int
    lines: int
    splits: int


def _folds(geometry: RowGeometry, target: Target) -> Iterator[Fold]:
    """Yield a fold for each size of program in which a line of whole rows and vectors fits."""
    vector = VECTOR_BYTES // geometry.element_bytes
    # A float32 logsumexp has the registers for longer steps, in which it rescales its sum less.
    is_logsumexp = geometry.family == "reduce" and not geometry.is_product
    lines = 8 if is_logsumexp and geometry.element_bytes == 4 else 4
    split_bytes = geometry.slabs * 2 * next_power_of_2(geometry.inner) * geometry.accumulator_bytes
    # The scratch buffer starts with room for the merged statistics, which is one split's worth.
    splits_that_fit = geometry.max_scratch_bytes // split_bytes - 1
    for warps in _WARPS:
        positions = warps * target.warp_size * vector
        if not (period := positions - positions % math.lcm(geometry.inner, vector)):
            continue
        step_bytes = positions * lines * geometry.element_bytes
        wanted_splits = target.cores * BYTES_IN_FLIGHT / (geometry.slabs * step_bytes)
        blocks = cdiv(geometry.slab_size, period * lines)
        splits = max(1, min(int(wanted_splits), blocks // 2, splits_that_fit, _MOST_SPLITS))
        time_in_lines = cdiv(blocks, splits) * lines + _MERGE_COST
        share = geometry.slab_size / (splits * time_in_lines * positions)
        busy = min(1, 2 * splits / wanted_splits)  # Half the wanted programs are enough.
        yield Fold(share * busy, warps, positions, period, lines, splits)


def _suits_a_reduction(geometry: RowGeometry) -> bool:
    """Return whether rows have over 32 elements, and tiles would be narrow or partly empty."""
    fills_a_wide_tile = geometry.inner == next_power_of_2(geometry.inner) >= 16
    return geometry.length > 32 and geometry.inner <= _MOST_REDUCED_ROWS and not fills_a_wide_tile


def _suits_a_softmax(geometry: RowGeometry, target: Target) -> bool:
    """Return whether there are a few huge rows, whose tiles would be partly empty or too narrow.

    Other schedules read shorter or more rows from memory only once. A backward op's first pass is
    only a sum, so narrow loads hardly slow it.
    """
    if geometry.inner > _MOST_SOFTMAX_ROWS or geometry.rows > 4 * target.cores:
        return False
    if geometry.slab_size * geometry.element_bytes < _LEAST_SOFTMAX_SLAB_BYTES:
        return False
    has_narrow_loads = geometry.vector * geometry.element_bytes < 8
    has_padding = geometry.inner < next_power_of_2(geometry.inner)
    return has_padding or (has_narrow_loads and geometry.family != "backward")


def fold_for(geometry: RowGeometry, target: Target) -> Fold | None:
    """Return the best fold for adjoining slabs, or None if another schedule is as fast."""
    if geometry.nbytes < CACHED_BYTES:
        return None
    if geometry.family != "reduce":
        return max(_folds(geometry, target)) if _suits_a_softmax(geometry, target) else None
    if not _suits_a_reduction(geometry):
        return None
    least_speed = _LEAST_PRODUCT_SPEED if geometry.is_product else _LEAST_LOGSUMEXP_SPEED
    return max((f for f in _folds(geometry, target) if f.speed >= least_speed), default=None)


def schedule(
    formula: KernelFormula, rows: RowView, geometry: RowGeometry, target: Target
) -> Launches | None:
    """Return the launches that read adjoining slabs as flat arrays, or None if that is slower."""
    if not (fold := fold_for(geometry, target)):
        return None
    n_slabs, block_rows = geometry.slabs, next_power_of_2(geometry.inner)
    vector = VECTOR_BYTES // geometry.element_bytes
    plan = LaunchPlan(block_rows, fold.lines, fold.warps)
    builder = LaunchBuilder(formula, rows, geometry, plan, target)
    launch = functools.partial(builder.launch, n_tiles=n_slabs, slab_size=geometry.slab_size)
    first_pass = launch(
        slabs.flat_stats,
        n_slabs * fold.splits,
        n_splits=fold.splits,
        n_steps=cdiv(geometry.slab_size, fold.period * fold.lines * fold.splits),
        period=fold.period,
        DIVISOR=vector,
        BLOCK_P=fold.positions,
    )
    if formula.reduces and fold.splits == 1:
        return (first_pass,), 0
    launches = [first_pass, builder.merging(n_slabs, fold.splits, ROW_TILING=PADDED.value)]
    if not formula.reduces:
        positions = _SECOND_PASS_WARPS * target.warp_size * vector
        second_pass = launch(
            slabs.flat_finished,
            geometry.rows * cdiv(geometry.length, positions * _SECOND_PASS_LINES),
            _SECOND_PASS_WARPS,
            BLOCK_P=positions,
            BLOCK_N=_SECOND_PASS_LINES,
        )
        launches.append(second_pass)
    return tuple(launches), n_slabs * (1 + fold.splits) * 2 * block_rows

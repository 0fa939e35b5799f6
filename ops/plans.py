"""Launch plans: how a call is cut into tiles on a target.

`choose` finds the kind of a call's shape, looks up that kind's tile in a tuning table, and fits the
tile to the call and the target. This is plain arithmetic with no tensors, so any machine can
compute the plan for any device. A `Target` describes the device, and its `cores` are its SMs.

`geometry` explains rows and tiles. A long row takes two passes: one reduces it, and one writes its
results. The passes are *pipelined* if one launch makes both, the second `lag` blocks behind the
first; this is unrelated to Triton's `num_stages`.
"""

import functools
from dataclasses import dataclass

from .geometry import CACHED_BYTES, LOOSE, SCRATCH_BYTES, SHORT_ROW, RowGeometry, peeled_length
from .integers import next_power_of_2
from .targets import Target
from .tile_sizes import (
    CHANNELS_LAST,
    LAST_DIM,
    OUTER_DIM,
    PIPELINED,
    ShapeKind,
    Table,
    Tile,
    entry_for,
)

_MEDIUM_ROW = 4096  # Contiguous rows up to this length are never split.
_WIDE_ROW = 32768  # Contiguous rows up to this length are never pipelined.
_MAX_PIPELINED_BLOCKS = 512  # for each row, since one program merges the statistics of them all


@dataclass(frozen=True)
class LaunchPlan:
    """The tile and the schedule for one call on one target.

    A tile that spans the row means a single pass, and a narrower one means a loop over the row.
    `LaunchPlan(1, 4096, 8, splits=4)` has 4 programs share each row, 4,096 columns at a time.

    Attributes:
        block_rows: The number of rows in a tile, which is the kernels' BLOCK_M.
        block_cols: The number of columns in a tile, which is the kernels' BLOCK_N.
        warps: The number of warps in a program.
        splits: The number of programs that share a row.
        lanes: The number of threads that share a row of a tile. A value of 1 leaves that to
            Triton, or means one thread for short unaligned rows.
        lag: If above 0, the passes are pipelined, this many blocks apart.
        hints: Whether loads have eviction policies.
        overlaps: Whether the last pipelined blocks overlap their neighbours, and so need no masks.
        keeps: Whether the cache is asked to keep a row until its second pass.
    """

    block_rows: int
    block_cols: int
    warps: int
    splits: int = 1
    lanes: int = 1
    lag: int = 0
    hints: bool = True
    overlaps: bool = False
    keeps: bool = False

    def ring_size(self, geometry: RowGeometry, target: Target) -> int:
        """Return how many tiles' statistics the pipelined kernel holds before it reuses space."""
        tiles = geometry.tiles(self.block_rows, target)
        if self.block_rows == 1:
            return tiles
        return min(tiles, 3 + 2 * self.lag // geometry.column_blocks(self.block_cols, target))

    def scratch_size(self, geometry: RowGeometry, target: Target) -> int:
        """Return the number of elements in the scratch buffer that `kernels.stats` lays out."""
        tiles = geometry.tiles(self.block_rows, target)
        blocks = geometry.column_blocks(self.block_cols, target)
        if self.lag:  # The pipelined kernel also needs a counter for each tile.
            return (tiles + self.ring_size(geometry, target) * blocks) * 2 * self.block_rows + tiles
        return tiles * (1 + min(self.splits, blocks)) * 2 * self.block_rows


def choose(
    geometry: RowGeometry, target: Target, table: Table
) -> tuple[ShapeKind | None, LaunchPlan]:
    """Return the kind of `geometry` and its plan. The kind is None if the target uses no table."""
    max_elements = target.max_tile * 4 // geometry.accumulator_bytes
    cols = max(next_power_of_2(geometry.body_length(target)), 2)
    # With a `fixed_grid`, as on Ascend, a launch has at most one program for each core.
    if target.fixed_grid:
        return None, _fixed_grid_plan(geometry, target, cols, max_elements)
    if target.cores == 1:  # The interpreter takes as long for a small tile as for a large one.
        rows = min(next_power_of_2(geometry.inner), 32) if geometry.outer_dim else 1
        cols = min(cols, max_elements // rows)
        return None, LaunchPlan(min(max_elements // cols, next_power_of_2(geometry.rows)), cols, 4)

    def fitted(kind: ShapeKind) -> tuple[ShapeKind, LaunchPlan]:
        """Complete `kind` with the family and the element size, and return it with its plan."""
        family = "product" if geometry.is_product else geometry.family
        kind = kind._replace(family=family, bytes=2 if geometry.element_bytes <= 2 else 4)
        tile = table[entry_for(kind, table) or kind]
        if geometry.outer_dim and cached:
            tile = tile._replace(lag=0)
        return kind, _fit(tile, geometry, target, cols)

    cached = geometry.nbytes < CACHED_BYTES
    if geometry.outer_dim:
        kind = _outer_dim_kind(geometry, target, cols)
    else:
        kind = _last_dim_kind(geometry, target, cols)
    if geometry.family != "reduce" and (pipelined_kind := _pipelined_kind(kind, geometry, cols)):
        pipelined_kind, plan = fitted(pipelined_kind)
        # With fewer tiles than this, the two passes have no room to overlap.
        if plan.lag and not cached and geometry.rows >= 4 * plan.block_rows:
            return pipelined_kind, plan
    return fitted(kind)


def shape_class_of(rows: int, length: int, reduces: bool) -> tuple[object, ...] | None:
    """Return a key that is equal for contiguous shapes that share a plan and compiled kernels.

    Return None for rows that may be pipelined or may need 64-bit offsets, and for a tensor that
    is empty or has rows of one element.
    """
    if length < 2 or not 0 < rows * length < 2**29 or (length > _WIDE_ROW and not reduces):
        return None
    may_split = length > _MEDIUM_ROW and rows < (2**14 if reduces else 2**8)  # on up to 512 cores
    # A split plan depends on the exact row count. The sign keeps that apart from a bit length.
    return -rows if may_split else (rows - 1).bit_length(), not rows % 16, _class_of_length(length)


@functools.lru_cache(maxsize=4096)
def _class_of_length(length: int) -> tuple[int, ...]:
    """Return every property of a row's length that a plan or a compiled kernel depends on."""
    body_length = peeled_length(length)
    cols, body_cols = next_power_of_2(length), next_power_of_2(body_length)
    return (
        cols,
        body_cols,
        not length % 16,
        length < LOOSE * cols,
        body_length < LOOSE * body_cols,
    )


def allows(plan: LaunchPlan, geometry: RowGeometry, target: Target) -> bool:
    """Return whether the kernels can run `plan` within the target's limits."""
    sizes = (plan.block_rows, plan.block_cols, plan.warps, plan.lanes)
    if min(*sizes, plan.splits, plan.lag + 1) < 1 or any(n & (n - 1) for n in sizes):
        return False
    tile_elements = plan.block_rows * plan.block_cols * geometry.accumulator_bytes // 4
    splits_fit = not target.fixed_grid or plan.splits <= target.cores
    fits = tile_elements <= target.max_tile and plan.warps <= target.max_warps and splits_fit
    lanes_fit = plan.lanes == 1 or _may_use_lanes(geometry, target, plan.block_cols, plan.lanes)
    return fits and lanes_fit and (not plan.lag or _may_pipeline(plan, geometry, target))


def _may_pipeline(plan: LaunchPlan, geometry: RowGeometry, target: Target) -> bool:
    """Return whether the pipelined kernel can run `plan` with little enough scratch."""
    blocks = geometry.column_blocks(plan.block_cols, target)
    if not (target.nvidia and target.pipelining) or geometry.family == "reduce":
        return False
    if not 1 < blocks <= _MAX_PIPELINED_BLOCKS:
        return False
    scratch_bytes = plan.scratch_size(geometry, target) * geometry.accumulator_bytes
    return scratch_bytes < geometry.max_scratch_bytes


def _may_use_lanes(geometry: RowGeometry, target: Target, cols: int, lanes: int) -> bool:
    """Return whether the kernels can share each row of a `cols`-wide tile among `lanes` threads."""
    # A kernel streams a row if it loops over several blocks of it.
    streams = (
        target.nvidia
        and geometry.accumulator_bytes == 4
        and geometry.column_blocks(cols, target) > 1
    )
    return 1 < lanes < cols and (streams or geometry.loads_by_element(target))


def _fixed_grid_plan(
    geometry: RowGeometry, target: Target, cols: int, max_elements: int
) -> LaunchPlan:
    """Return a plan for Ascend's vector cores, with a tile that fills their on-chip buffer.

    There are only a few tile shapes, so that every one can be shown to compile. `y` is the op's
    second input.
    """
    if geometry.y_per_row:  # A broadcast `y` takes as much of the buffer as a strided tensor.
        max_elements //= 4 if geometry.dense else 2
    if not geometry.dense:  # A strided element takes 32 bytes of the buffer.
        max_elements //= 4
    if cols <= 8:
        cols = 8
    elif cols <= 64 or not geometry.dense:
        cols = 64
    else:
        cols = max_elements
    rows = max_elements // cols
    return LaunchPlan(rows, cols, 4, max(1, target.cores // geometry.tiles(rows, target)))


def _outer_dim_kind(geometry: RowGeometry, target: Target, cols: int) -> ShapeKind:
    """Classify an `outer_dim` call whose rows fit in `cols` columns, a power of two.

    A kind with no `size` is for long rows, which the kernel loops over.
    """
    many_rows = geometry.rows >= 32 * target.cores
    size = "short" if cols <= 32 else "narrow" if cols <= 256 else "medium"
    if geometry.channels_last and cols <= 1024:
        alignment = "odd" if geometry.loads_by_element(target) else ""
        return ShapeKind(CHANNELS_LAST, "tiny" if cols <= 4 else size, alignment, cols=cols)
    if cols > (1024 if many_rows else 128):
        return ShapeKind(OUTER_DIM, alignment=geometry.alignment)
    loose = cols > 64 and geometry.length < LOOSE * cols
    # A "skewed" tile would share these few columns among warps, whose merge is slow for vectors of
    # 8 rows, because they meet in the same banks of shared memory.
    acts_aligned = size == "short" and geometry.family == "reduce" and geometry.vector == 8
    alignment = "" if acts_aligned else geometry.alignment
    return ShapeKind(OUTER_DIM, size, alignment, loose, cols=cols)


def _last_dim_kind(geometry: RowGeometry, target: Target, cols: int) -> ShapeKind:
    """Classify a call that is not `outer_dim`, whose rows fit in `cols` columns, a power of two."""
    loose = geometry.body_length(target) < LOOSE * cols
    if cols <= SHORT_ROW and geometry.ragged:
        return ShapeKind(LAST_DIM, "short", "odd", packed=geometry.packs(target), cols=max(cols, 4))
    if cols <= SHORT_ROW:
        return ShapeKind(LAST_DIM, "short", loose=loose and cols > 64)
    if cols <= _MEDIUM_ROW:
        return ShapeKind(LAST_DIM, "medium", loose=loose and cols >= 1024, cols=max(cols, 1024))
    if geometry.rows < target.cores // 2:
        # Up to this length, a second launch would cost the host more than splitting saves the GPU.
        longest_unsplit = 2**16 if geometry.is_product else 2**14
        return ShapeKind(LAST_DIM, "few" if cols > longest_unsplit else "unsplit")
    if cols <= _WIDE_ROW:
        return ShapeKind(LAST_DIM, "wider" if cols > 16384 else "wide", loose=loose, cols=cols)
    return ShapeKind(LAST_DIM, "long", "odd" if geometry.ragged else "")


def _pipelined_kind(kind: ShapeKind, geometry: RowGeometry, cols: int) -> ShapeKind | None:
    """Return the kind whose table entry is to be tried for a pipelined plan, in place of `kind`.

    Return None unless the input would otherwise come from memory twice.
    """
    # Unaligned tiles share cache sectors, which on a longer row leave L2 before they are reused.
    is_long = not kind.size or (kind.size, kind.alignment) == ("medium", "odd")
    if kind.layout == OUTER_DIM and is_long and (not geometry.alignment or cols <= 16384):
        along_rows = ""
        if geometry.mixed:
            along_rows = "reads" if geometry.channels_last else "writes"
        return ShapeKind(PIPELINED, alignment=geometry.alignment, along_rows=along_rows)
    return ShapeKind(LAST_DIM, "long") if kind.size == "few" and cols > _WIDE_ROW else None


def _fit(tile: Tile, geometry: RowGeometry, target: Target, row_width: int) -> LaunchPlan:
    """Fit a tuning table's entry to the call and the target. `Tile` describes its fields.

    `row_width` is a row's length, rounded up to a power of 2. The plan is pipelined if the entry
    has a lag and the scratch buffer allows it. Otherwise rows are split until the GPU is full.
    """
    words_per_element = geometry.accumulator_bytes // 4
    max_elements = target.max_tile // words_per_element
    elements = tile.elements // words_per_element
    if tile.rows:
        if row_width <= 32:  # Such tiles wrap past the inner axis, or they would be too small.
            available_rows = geometry.rows
        else:
            available_rows = max(geometry.inner, min(1024 // row_width, geometry.rows))
        rows = min(tile.rows, next_power_of_2(available_rows))
        cols = min(max(min(elements, max_elements) // rows, 1), row_width)
    else:
        cols = min(row_width, max_elements)
        rows = max(min(elements, max_elements) // cols, 1)
    # Keep the entry's number of elements for each thread.
    threads = tile.warps * 32 * rows * cols // elements
    if geometry.y_per_row and not tile.rows:  # A reduction's backward needs more registers.
        threads *= 2
    warps = min(max(threads // target.warp_size, 1), target.max_warps)
    # `depth` is the number of columns that one thread reduces by itself.
    lanes = cols // tile.depth if tile.depth else 1
    overlaps = tile.overlaps and geometry.outer_dim
    pipelined_lanes = lanes if overlaps and _may_use_lanes(geometry, target, cols, lanes) else 1
    for share in (1, 0.7, 0.5):  # A shorter lag needs less scratch.
        lag = int(tile.lag * share * target.cores)
        plan = LaunchPlan(rows, cols, warps, 1, pipelined_lanes, lag, tile.hints, overlaps)
        if plan.lag and _may_pipeline(plan, geometry, target):
            return plan
    if geometry.outer_dim and cols < row_width and (not tile.depth or tile.lag):
        # Use as many lanes as there are columns that the loads spread the threads over.
        lanes = warps * target.warp_size * geometry.vector // rows
    # `fill` is the number of warps that each core should get.
    wanted_programs = target.cores * tile.fill * 32 // (warps * target.warp_size)
    tiles = geometry.tiles(rows, target)
    splits_that_fit = SCRATCH_BYTES // (tiles * 2 * rows * geometry.accumulator_bytes) - 1
    splits = max(1, min(wanted_programs // tiles, splits_that_fit, 4096))
    lanes = lanes if _may_use_lanes(geometry, target, cols, lanes) else 1
    keeps = tile.keeps and tile.hints and cols < row_width and geometry.family != "reduce"
    return LaunchPlan(rows, cols, warps, splits, lanes, hints=tile.hints, keeps=keeps)

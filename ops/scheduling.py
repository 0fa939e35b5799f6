"""Turns a plan into launches: which kernels run, on how many programs, with which arguments."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from .geometry import RowGeometry
from .integers import cdiv, next_power_of_2
from .kernels import pipeline, schedules, splits
from .kernels.tiles import INNER_ONLY, PADDED, WRAPPED
from .launch import MAX_PROGRAMS, Build, Launch
from .plans import LaunchPlan
from .rows import RowView
from .targets import Target

_COUNTERS_PER_PROGRAM = 1024  # in `cleared`
STATS_PER_PROGRAM = 512  # in `merged`; more would make its few programs slow
BYTES_IN_FLIGHT = 2**16  # An SM keeps the memory busy if it loads this much at once.
MAX_POLLS = 2**16  # about 40 ms, while most waits take microseconds
TENSOR_ARGUMENTS = 4  # Every row-wise kernel begins with x_ptr, y_ptr, out_ptr and stats_ptr.

# The launches of a call, and the number of scratch elements that they need.
Launches = tuple[tuple[Launch, ...], int]
Arguments = dict[str, object]
_STRIDE_NAMES = [
    f"stride_{tensor}{axis}" for tensor in "xyo" for axis in ("_outer", "_middle", "_inner", "n")
]


class KernelFormula(NamedTuple):
    """What a kernel computes: its arguments OP, REDUCES, ACC_DTYPE and CAST_DTYPE."""

    op: int
    reduces: bool
    accumulator: tl.dtype
    cast: tl.dtype | None


def schedule(
    formula: KernelFormula, rows: RowView, geometry: RowGeometry, plan: LaunchPlan, target: Target
) -> Launches:
    """Return the launches that carry out `plan`, and the number of scratch elements they need.

    The classes of `geometry` and of `plan` describe their fields.
    """
    builder = LaunchBuilder(formula, rows, geometry, plan, target)
    if builder.column_blocks == 1:
        # With a multiple of 8 rows, each tile starts on a 16-byte boundary.
        return (
            _packed(builder)
            if geometry.packs(target) and plan.block_rows >= 8
            else _single_pass(builder)
        )
    # `lag` is how many blocks the second pass runs behind the first, or 0 if it is not pipelined.
    if plan.lag:
        return _pipelined(builder)
    return _split(builder) if plan.splits > 1 else _streamed(builder)


@dataclass(frozen=True)
class LaunchBuilder:
    """Works out the kernel arguments of one call. `kernels.schedules` explains each of them."""

    formula: KernelFormula
    rows: RowView
    geometry: RowGeometry
    plan: LaunchPlan
    target: Target

    @property
    def tiles(self) -> int:
        return self.geometry.tiles(self.plan.block_rows, self.target)

    @property
    def column_blocks(self) -> int:
        return self.geometry.column_blocks(self.plan.block_cols, self.target)

    @property
    def wraps(self) -> bool:
        """Whether a tile's rows carry on past the end of the inner axis, into the next one."""
        return self.geometry.wraps(self.plan.block_rows, self.target)

    def _sizes(self) -> Arguments:
        rows = self.rows
        return {
            "n_tiles": self.tiles,
            "n_splits": 1,
            "n_steps": self.column_blocks,
            "n_rows": rows.count if self.wraps else 0,
            "n_middle": rows.middle.size,
            "n_inner": rows.inner.size,
            "n_cols": rows.reduced.size,
        }

    def _strides(self) -> Arguments:
        rows = self.rows
        # An axis has a stride for each tensor: x, then the second input y if there is one, and out.
        y = rows.strides(1) if len(rows.reduced.strides) == 3 else (0, 0, 0, 0)
        return dict(zip(_STRIDE_NAMES, (*rows.strides(0), *y, *rows.strides(-1)), strict=True))

    def _constants(self) -> Arguments:
        geometry, plan, target = self.geometry, self.plan, self.target
        if self.wraps:
            row_tiling = WRAPPED
        elif geometry.rows == geometry.inner and not target.fixed_grid:
            row_tiling = INNER_ONLY
        else:
            row_tiling = PADDED
        return {
            "OP": self.formula.op,
            "REDUCES": self.formula.reduces,
            "ACC_DTYPE": self.formula.accumulator,
            "CAST_DTYPE": self.formula.cast,
            "USE_INT64": self.rows.max_offset >= 2**30,
            "ROW_TILING": row_tiling.value,
            "PEEL": geometry.peels(target),
            # Triton notices multiples of 16 itself, and a fixed grid gains nothing from others.
            "DIVISOR": 1 if geometry.divisor == 16 or target.fixed_grid else geometry.divisor,
            "BLOCK_M": plan.block_rows,
            "BLOCK_N": plan.block_cols,
            "LANES": plan.lanes if plan.lanes > 1 else 0,
            # These are the eviction policies for data that is read again, and for data that is not.
            "KEEP": "evict_last" if target.nvidia and plan.keeps else "",
            "EVICT": "evict_first" if target.nvidia and plan.hints else "",
            "CHAINED": target.chaining,
        }

    def launch(
        self,
        kernel: Any,
        programs: int,
        warps: int = 0,
        max_registers: int = 0,
        **overrides: object,
    ) -> Launch:
        """Return a launch of `kernel`, which gets by name each argument that it declares.

        With 0 `warps`, the launch has the plan's. `max_registers` limits the registers of a thread,
        on NVIDIA; with 0, the compiler decides.
        """
        arguments = {**self._sizes(), **self._strides(), **self._constants(), **overrides}
        arguments["GRID_STRIDE"] = self.target.fixed_grid or programs > MAX_PROGRAMS
        options: Arguments = {"num_warps": warps or self.plan.warps}
        if max_registers:
            options["maxnreg"] = max_registers
        if self.target.chaining:
            options["launch_pdl"] = True
        scalars = tuple(arguments[name] for name in kernel.arg_names[TENSOR_ARGUMENTS:])
        return Build(kernel, self.target, **options).launch_for(programs, scalars)

    def clearing(self, start: int, count: int) -> Launch:
        """Return a launch that zeroes `count` elements of the scratch buffer, from `start` on."""
        sizes = {"counters_start": start, "n_counters": count, "BLOCK": _COUNTERS_PER_PROGRAM}
        return self.launch(pipeline.cleared, cdiv(count, _COUNTERS_PER_PROGRAM), 4, **sizes)

    def block_splits(self, n_splits: int) -> int:
        """Return BLOCK_SPLITS. A fixed grid has few splits, and one compiled size serves all."""
        return next_power_of_2(self.target.cores if self.target.fixed_grid else n_splits)

    def merging(self, n_tiles: int, n_splits: int, **overrides: Any) -> Launch:
        """Return a launch that merges the statistics of each tile's `n_splits` splits."""
        block_splits, block_rows = self.block_splits(n_splits), self.plan.block_rows
        slice_rows = min(block_rows, max(1, STATS_PER_PROGRAM // block_splits))
        return self.launch(
            splits.merged,
            n_tiles * block_rows // slice_rows,
            min(4, cdiv(slice_rows * block_splits, 128)),
            n_tiles=n_tiles,
            n_splits=n_splits,
            SLICE=slice_rows,
            BLOCK_SPLITS=block_splits,
            **overrides,
        )


def _single_pass(builder: LaunchBuilder) -> Launches:
    """Schedule rows that fit in one tile."""
    geometry, plan, target = builder.geometry, builder.plan, builder.target
    reduces, cols = builder.formula.reduces, plan.block_cols
    # One thread may hold a whole row only if the results of adjacent rows are few and adjacent.
    results_adjoin = reduces or (geometry.channels_last and cols <= 4)
    one_lane_allowed = results_adjoin and geometry.loads_by_element(target)
    lanes = plan.lanes if one_lane_allowed or plan.lanes > 1 else 0
    # A reduction skips the tile's last quarter if the rows end before it.
    trims = reduces and 0 < 4 * lanes <= cols and geometry.is_loose_in(cols)
    rows_across_threads = plan.warps * 32 * geometry.vector
    strided = target.nvidia and geometry.outer_dim and not geometry.mixed
    row_per_thread = (
        strided and rows_across_threads <= plan.block_rows and cols < 2 * geometry.length
    )
    launch = builder.launch(
        schedules.single_pass, builder.tiles, LANES=lanes, TRIM=trims, ROW_PER_THREAD=row_per_thread
    )
    return (launch,), 0


def _packed(builder: LaunchBuilder) -> Launches:
    """Schedule short unaligned rows that are written as one flat array."""
    launch = builder.launch(
        schedules.packed,
        builder.tiles,
        n_rows=builder.rows.count,
        reciprocal=cdiv(2**32, builder.geometry.length),
        LANES=builder.plan.lanes,
        BLOCK_FLAT=builder.plan.warps * 256,
    )
    return (launch,), 0


def _streamed(builder: LaunchBuilder) -> Launches:
    """Schedule long rows, each of which one program loops over."""
    return (builder.launch(schedules.streamed, builder.tiles),), 0


def _split(builder: LaunchBuilder) -> Launches:
    """Schedule long rows that several programs share: the first pass, a merge, the second pass."""
    plan, target, tiles = builder.plan, builder.target, builder.tiles
    n_splits = min(plan.splits, builder.column_blocks)
    launch = functools.partial(builder.launch, n_splits=n_splits)
    launches = [
        launch(schedules.streamed, tiles * n_splits, n_steps=cdiv(builder.column_blocks, n_splits))
    ]
    block_splits = builder.block_splits(n_splits)
    # With few splits, each program of the second pass merges them, which saves a launch.
    if builder.formula.reduces or 4 * block_splits > plan.block_cols:
        launches.append(builder.merging(tiles, n_splits))
        block_splits = 0
    if not builder.formula.reduces:
        launches.append(
            launch(
                splits.finished, tiles * builder.column_blocks, LANES=0, BLOCK_SPLITS=block_splits
            )
        )
    return tuple(launches), plan.scratch_size(builder.geometry, target)


def _pipelined(builder: LaunchBuilder) -> Launches:
    """Schedule both passes as one launch, after a launch that zeroes its counters.

    The programs that write results run `write_lag` blocks behind those that reduce. If a tile has
    several rows, `slices` programs in between merge its statistics, `merge_lag` blocks behind.
    """
    geometry, plan = builder.geometry, builder.plan
    tiles, n_splits = builder.tiles, builder.column_blocks
    block_splits = max(next_power_of_2(n_splits), 32 // plan.block_rows)
    if plan.block_rows == 1:
        slices, merge_lag, write_lag = 0, 0, max(plan.lag, n_splits + plan.lag // 2)
    else:  # A slice has as many statistics as a quarter of a block has elements.
        wanted_slices = max(1, 4 * block_splits // plan.block_cols)
        slices = min(wanted_slices, plan.block_rows, next_power_of_2(n_splits) // 2)
        merge_lag = n_splits + plan.lag
        write_lag = merge_lag + slices + plan.lag
    scratch = plan.scratch_size(geometry, builder.target)
    # A tile can only be moved back if there are enough rows to fill it.
    overlaps = (
        plan.overlaps and (geometry.rows if builder.wraps else geometry.inner) >= plan.block_rows
    )
    both_passes = builder.launch(
        pipeline.pipelined,
        2 * (tiles * n_splits + write_lag),
        n_splits=n_splits,
        write_lag=write_lag,
        merge_lag=merge_lag,
        ring_size=plan.ring_size(geometry, builder.target),
        max_polls=MAX_POLLS,
        OVERLAP=overlaps,
        LANES=plan.lanes if overlaps and plan.lanes > 1 else 0,
        BLOCK_SPLITS=block_splits,
        SLICES=slices,
        # The columns that a program takes at a time if its wait times out and it reduces alone.
        FALLBACK_N=min(max(2, 32 * plan.warps // plan.block_rows), plan.block_cols),
    )
    return (builder.clearing(scratch - tiles, tiles), both_passes), scratch

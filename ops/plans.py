"""Launch plans: how a problem is cut into tiles on a target. Plain arithmetic, no tensors."""

import dataclasses
from dataclasses import dataclass

from triton import cdiv, next_power_of_2

from .targets import Target
from .tile_sizes import PRODUCT_TILES, TILES, Tile

_MOST_STAGGERED = 512  # parts of a row; each part's second pass reads the pairs of them all


@dataclass(frozen=True)
class Problem:
    family: str  # "reduce" (a value a row), "normalise" (one input) or "backward" (two inputs)
    rows: int
    inner: int  # how many rows lie one stride apart
    length: int
    element_bytes: int
    accumulator_bytes: int
    across: bool  # in some tensor, neighbours in memory belong to different rows
    dense: bool  # in every tensor, a row's elements are neighbours
    ragged: bool  # rows are dense but start or end off a 16-byte boundary
    spreads: bool = False  # a second input has one value a row
    multiplies: bool = False  # a product, which has far less arithmetic than a sum of exps

    def peels(self, target: Target) -> bool:
        """Whether a row's unaligned ends are handled apart, so that its body moves in vectors."""
        return self.ragged and target.gathers and self.length > 256

    def body(self, target: Target) -> int:
        return self.length // 8 * 8 if self.peels(target) else self.length

    def wraps(self, block_rows: int, target: Target) -> bool:
        """Whether a tile's rows run on past the inner axis, which would leave it part empty."""
        wasteful = cdiv(self.inner, block_rows) * block_rows > 1.25 * self.inner
        return target.gathers and self.inner < self.rows and wasteful

    def tiles(self, block_rows: int, target: Target) -> int:
        if self.wraps(block_rows, target):
            return cdiv(self.rows, block_rows)
        return self.rows // self.inner * cdiv(self.inner, block_rows)

    def chunks(self, block_cols: int, target: Target) -> int:
        return max(1, cdiv(self.body(target), block_cols))


@dataclass(frozen=True)
class Plan:
    """A tile that spans the row means a single pass; a narrower one, a streamed reduction."""

    block_rows: int
    block_cols: int
    warps: int
    splits: int = 1  # the programs that share a streamed row
    lanes: int = 1  # the columns of a tile that threads share; 1 leaves that to Triton
    lag: int = 0  # above 0, the passes are staggered, this many tiles apart


def choose(problem: Problem, target: Target) -> Plan:
    """The plan for `problem`."""
    limit = target.max_tile * 4 // problem.accumulator_bytes
    # Row lengths are rounded up in few steps at the short end, to spare compiles.
    cols = max(next_power_of_2(problem.body(target)), 4)
    if target.fixed_grid:
        return _for_vector_cores(problem, target, cols, limit)
    if target.cores == 1:  # the interpreter pays by the tile, whatever its size
        rows = min(next_power_of_2(problem.inner), 32) if problem.across else 1
        cols = min(cols, limit // rows)
        return Plan(min(limit // cols, next_power_of_2(problem.rows)), cols, 4)
    key = (_kind(problem, target, cols), problem.family, 2 if problem.element_bytes <= 2 else 4)
    tile = PRODUCT_TILES.get(key, TILES[key]) if problem.multiplies else TILES[key]
    return _fit(tile, problem, target, cols)


def allows(plan: Plan, problem: Problem, target: Target) -> bool:
    """Whether the kernels can run `plan`, within the target's limits."""
    sizes = (plan.block_rows, plan.block_cols, plan.warps, plan.lanes)
    if min(*sizes, plan.splits) < 1 or any(n & (n - 1) for n in sizes):
        return False
    tile = plan.block_rows * plan.block_cols * problem.accumulator_bytes // 4
    splits_fit = not target.fixed_grid or plan.splits <= target.cores
    fits = tile <= target.max_tile and plan.warps <= target.max_warps and splits_fit
    folds = plan.lanes == 1 or _may_fold(problem, target, plan.block_cols, plan.lanes)
    return fits and folds and (not plan.lag or _may_stagger(problem, target, plan.block_cols))


def _may_stagger(problem: Problem, target: Target, cols: int) -> bool:
    parts = problem.chunks(cols, target)
    return target.nvidia and problem.family != "reduce" and 1 < parts <= _MOST_STAGGERED


def _may_fold(problem: Problem, target: Target, cols: int, lanes: int) -> bool:
    # A single pass folds only the rows that it reads element by element.
    suits = problem.chunks(cols, target) > 1 or (problem.ragged and not problem.peels(target))
    small = problem.accumulator_bytes == 4
    return target.nvidia and small and 1 < lanes < cols and suits


def neighbours(problem: Problem, target: Target) -> list[Plan]:
    """The chosen plan, and then those that differ from it by a factor of two in a size or two."""
    plan = choose(problem, target)
    spans = plan.block_cols >= problem.body(target)
    side = "block_rows" if spans else "block_cols"
    changes = [("warps",), (side,), (side, "warps")]
    changes += [] if spans else [("lag",) if plan.lag else ("splits",), ("block_rows",)]
    plans = [plan]
    for names in changes:
        for factor in (2, 0.5):
            scaled = {name: int(getattr(plan, name) * factor) for name in names}
            plans.append(dataclasses.replace(plan, **scaled))  # type: ignore[arg-type]
    rows = next_power_of_2(problem.rows)
    useful = (p for p in plans[1:] if allows(p, problem, target) and p.block_rows <= rows)
    return list(dict.fromkeys([plan, *useful]))


def _for_vector_cores(problem: Problem, target: Target, cols: int, limit: int) -> Plan:
    """A tile that fills the buffer, in one of a few shapes, so that all can be shown to compile."""
    if problem.spreads:  # the buffer holds it as it holds a strided tensor
        limit //= 4 if problem.dense else 2
    if not problem.dense:  # the buffer gives a strided element 32 bytes
        limit //= 4
    cols = 8 if cols <= 8 else 64 if cols <= 64 or not problem.dense else limit
    rows = limit // cols
    return Plan(rows, cols, 4, max(1, target.cores // problem.tiles(rows, target)))


def _kind(problem: Problem, target: Target, cols: int) -> str:
    """The shape of a problem, as `tile_sizes` names it."""
    if problem.across:
        many = problem.rows >= 32 * target.cores
        return (
            "across short" if cols <= 128 else "across" if many and cols <= 1024 else "across long"
        )
    if cols <= 256:
        return "short odd" if problem.ragged else "short"
    if cols > 4096 and problem.rows < target.cores // 2:
        return "few"
    if 1024 < cols <= 16384 and problem.body(target) < 0.7 * cols:
        return "medium loose" if cols <= 4096 else "wide loose"
    if cols <= 16384:
        return "medium" if cols <= 4096 else "wide"
    return "wider" if cols == 32768 else "long odd" if problem.ragged else "long"


def _fit(tile: Tile, problem: Problem, target: Target, row: int) -> Plan:
    """`tile` within the target's limits, for rows that a tile `row` wide would span."""
    shrink = problem.accumulator_bytes // 4
    limit, size = target.max_tile // shrink, tile.size // shrink
    if tile.rows:
        rows = min(tile.rows, next_power_of_2(problem.inner if row > 128 else problem.rows))
        cols = min(max(min(size, limit) // rows, 1), row)
    else:
        cols = min(row, limit)
        rows = max(min(size, limit) // cols, 1)
    threads = tile.warps * 32 * rows * cols // size
    warps = min(max(threads // target.warp_size, 1), target.max_warps)
    if tile.lag and _may_stagger(problem, target, cols):
        return Plan(rows, cols, warps, lag=tile.lag * target.cores)
    lanes = cols // tile.depth if tile.depth else 1
    wanted = target.cores * tile.fill * 32 // (warps * target.warp_size)
    splits = max(1, min(wanted // problem.tiles(rows, target), 4096 // rows))
    return Plan(rows, cols, warps, splits, lanes if _may_fold(problem, target, cols, lanes) else 1)

"""Launch plans: how a problem is cut into tiles on a target. Plain arithmetic, no tensors."""

import functools
from dataclasses import dataclass

from .integers import cdiv, next_power_of_2
from .targets import Target
from .tile_sizes import (
    CHANNELS_LAST,
    GROUPED,
    LAST_DIM,
    OUTER_DIM,
    PIPELINED,
    Kind,
    Table,
    Tile,
    entry_for,
)

_SHORT = 256  # elements of a row
_MEDIUM, _WIDE = 4096, 32768  # no row is split up to the first, or pipelined up to the second
_LOOSE = 0.7  # a row that fills less of a power of two is loose
_MOST_PIPELINED = 512  # parts of a row; one program merges the pairs of them all
_CACHED_BYTES = 2**25  # a smaller input is still in L2 when a second launch reads it
_MOST_GROUPED = 1024  # rows of a tile
_GROUPED_BYTES = range(2**16, 2**18 + 1)  # of a slab: worth merging the groups, and yet kept in L2
_SCRATCH_BYTES = 990_000  # with the allocator's rounding, under 1 MB


@dataclass(frozen=True)
class Problem:
    family: str  # "reduce" (a value a row), "normalise" (one input) or "backward" (two inputs)
    rows: int
    inner: int  # how many rows lie one stride apart
    length: int
    element_bytes: int
    accumulator_bytes: int
    outer_dim: bool  # in some tensor, neighbours in memory belong to different rows
    dense: bool  # in every tensor, a row's elements are neighbours
    ragged: bool  # rows are dense, but their length or steps are no multiples of 16
    spreads: bool = False  # a second input has one value a row
    multiplies: bool = False  # a product, which has far less arithmetic than a sum of exps
    gapless: bool = False  # in every tensor, each row starts where the one before it ends
    unit: int = 16  # if `outer_dim`, how many neighbours at a time are aligned in every tensor
    mixed: bool = False  # `outer_dim`, though some tensor's rows are dense
    channels_last: bool = False  # `mixed`, and that tensor is the first input
    groups: int = 1  # above 1, so many of these rows are parts of one; see `Rows.grouped`

    @property
    def nbytes(self) -> int:
        return self.rows * self.length * self.element_bytes

    @property
    def alignment(self) -> str:
        """Of an `outer_dim` problem. Skewed rows move in vectors, but tiles share cache sectors."""
        return "" if self.unit == 16 else "odd" if self.unit == 1 else "skewed"

    @property
    def vector(self) -> int:
        """Of an `outer_dim` problem, the rows that one access takes."""
        return min(self.unit, 16 // self.element_bytes)

    @property
    def is_one_run(self) -> bool:
        """Whether short odd rows, and the elements that they give, follow on without gaps."""
        elements = self.family != "reduce" and not self.spreads
        return elements and self.ragged and self.gapless and self.length <= _SHORT

    def is_loose_in(self, cols: int) -> bool:
        return cols / 2 < self.length < _LOOSE * cols

    def peels(self, target: Target) -> bool:
        """Whether a row's unaligned ends are handled apart, so that its body moves in vectors."""
        return self.ragged and target.gathers and self.length > _SHORT

    def by_element(self, target: Target) -> bool:
        """Whether short odd rows are read an element at a time, each by few threads."""
        small = self.accumulator_bytes == 4
        odd = self.ragged or (self.channels_last and self.length % 16 > 0)
        return target.nvidia and small and odd and self.length <= _SHORT

    def packs(self, target: Target) -> bool:
        """Whether such rows are written in vectors that run on from one row into the next."""
        return target.looks_up and self.is_one_run and self.by_element(target)

    def body(self, target: Target) -> int:
        return _peeled(self.length) if self.peels(target) else self.length

    def wraps(self, block_rows: int, target: Target) -> bool:
        """Whether a tile's rows run on past the inner axis, which would leave it part empty."""
        wasteful = cdiv(self.inner, block_rows) * block_rows > 1.25 * self.inner
        return target.gathers and self.inner < self.rows and wasteful and self.groups == 1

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
    lanes: int = 1  # the columns of a tile that threads share; 1 is Triton's choice, or one thread
    lag: int = 0  # above 0, the passes are pipelined, this many tiles apart
    hints: bool = True  # these three are as in `Tile`
    overlaps: bool = False
    keeps: bool = False

    def ring(self, problem: Problem, target: Target) -> int:
        """For how many tiles the pipelined schedule keeps the parts' pairs at one time."""
        tiles = problem.tiles(self.block_rows, target)
        if self.block_rows == 1:
            return tiles
        return min(tiles, 3 + 2 * self.lag // problem.chunks(self.block_cols, target))

    def scratch(self, problem: Problem, target: Target) -> int:
        """The elements that rows of several parts need; `kernels.pairs` has their layout."""
        tiles = problem.tiles(self.block_rows, target)
        parts = problem.chunks(self.block_cols, target)
        if self.lag:  # and a counter for each tile
            return (tiles + self.ring(problem, target) * parts) * 2 * self.block_rows + tiles
        return tiles * (1 + min(self.splits, parts)) * 2 * self.block_rows


def choose(problem: Problem, target: Target, table: Table) -> tuple[Kind | None, Plan]:
    """The plan for `problem`, after its kind, if the plan is of a tile in `table`."""
    limit = target.max_tile * 4 // problem.accumulator_bytes
    cols = max(next_power_of_2(problem.body(target)), 2)
    if target.fixed_grid:
        return None, _for_vector_cores(problem, target, cols, limit)
    if target.cores == 1:  # the interpreter pays by the tile, whatever its size
        rows = min(next_power_of_2(problem.inner), 32) if problem.outer_dim else 1
        cols = min(cols, limit // rows)
        return None, Plan(min(limit // cols, next_power_of_2(problem.rows)), cols, 4)

    def fitted(kind: Kind) -> tuple[Kind, Plan]:
        family = "product" if problem.multiplies else problem.family
        kind = kind._replace(family=family, bytes=2 if problem.element_bytes <= 2 else 4)
        tile = table[entry_for(kind, table) or kind]
        if problem.groups > 1:
            tile = tile._replace(rows=next_power_of_2(problem.inner), fill=0, lag=0)
        tile = tile._replace(lag=0) if problem.outer_dim and cached else tile
        return kind, _fit(tile, problem, target, cols)

    cached = problem.nbytes < _CACHED_BYTES
    kind = (_outer_dim_kind if problem.outer_dim else _last_dim_kind)(problem, target, cols)
    if problem.family != "reduce" and (other := _pipelined_kind(kind, problem, cols)):
        other, plan = fitted(other)
        # Few tiles leave the passes no room to overlap.
        if plan.lag and not cached and problem.rows >= 4 * plan.block_rows:
            return other, plan
    return fitted(kind)


def groups_of(problem: Problem, target: Target) -> int:
    """Into how many `Rows.grouped` should cut each row of many slabs, for wider accesses."""
    slabs, slab_bytes = (
        problem.rows // problem.inner,
        problem.nbytes * problem.inner // problem.rows,
    )
    writes = problem.outer_dim and problem.family != "reduce" and not problem.spreads
    narrow = problem.unit == 1 and problem.element_bytes == 2 and problem.accumulator_bytes == 4
    if not (target.looks_up and writes and narrow):
        return 1
    if slabs < target.cores or slab_bytes not in _GROUPED_BYTES:
        return 1
    fitting = (n for n in (8, 4, 2) if n * problem.inner <= _MOST_GROUPED)
    return next((n for n in fitting if not problem.length % n), 1)


def class_of(rows: int, length: int, reduces: bool) -> tuple[object, ...] | None:
    """Contiguous rows of one class get one plan and one build of each kernel.

    Rows that may be pipelined, or need 64-bit offsets, have no class.
    """
    if length < 2 or not 0 < rows * length < 2**29 or (length > _WIDE and not reduces):
        return None
    may_split = length > _MEDIUM and rows < (2**14 if reduces else 2**8)  # on up to 512 cores
    return -rows if may_split else (rows - 1).bit_length(), not rows % 16, _class_of_length(length)


def _peeled(length: int) -> int:
    """What is left of a row whose unaligned ends are handled apart."""
    return length - length % 8 if length > _SHORT else length


@functools.lru_cache(maxsize=4096)
def _class_of_length(length: int) -> tuple[int, ...]:
    body = _peeled(length)
    cols, body_cols = next_power_of_2(length), next_power_of_2(body)
    return cols, body_cols, not length % 16, length < _LOOSE * cols, body < _LOOSE * body_cols


def allows(plan: Plan, problem: Problem, target: Target) -> bool:
    """Whether the kernels can run `plan`, within the target's limits."""
    sizes = (plan.block_rows, plan.block_cols, plan.warps, plan.lanes)
    if min(*sizes, plan.splits, plan.lag + 1) < 1 or any(n & (n - 1) for n in sizes):
        return False
    if problem.groups > 1 and plan.block_rows < problem.inner:
        return False
    tile = plan.block_rows * plan.block_cols * problem.accumulator_bytes // 4
    splits_fit = not target.fixed_grid or plan.splits <= target.cores
    fits = tile <= target.max_tile and plan.warps <= target.max_warps and splits_fit
    folds = plan.lanes == 1 or _may_fold(problem, target, plan.block_cols, plan.lanes)
    return fits and folds and (not plan.lag or _may_pipeline(plan, problem, target))


def _may_pipeline(plan: Plan, problem: Problem, target: Target) -> bool:
    parts = problem.chunks(plan.block_cols, target)
    if not (target.nvidia and target.pipelines) or problem.family == "reduce":
        return False
    if not 1 < parts <= _MOST_PIPELINED:
        return False
    scratch_bytes = plan.scratch(problem, target) * problem.accumulator_bytes
    return scratch_bytes < max(problem.nbytes // 100, _SCRATCH_BYTES)


def _may_fold(problem: Problem, target: Target, cols: int, lanes: int) -> bool:
    streams = target.nvidia and problem.accumulator_bytes == 4 and problem.chunks(cols, target) > 1
    return 1 < lanes < cols and (streams or problem.by_element(target))


def _for_vector_cores(problem: Problem, target: Target, cols: int, limit: int) -> Plan:
    """A tile that fills the buffer, in one of a few shapes, so that all can be shown to compile."""
    if problem.spreads:  # the buffer holds it as it holds a strided tensor
        limit //= 4 if problem.dense else 2
    if not problem.dense:  # the buffer gives a strided element 32 bytes
        limit //= 4
    cols = 8 if cols <= 8 else 64 if cols <= 64 or not problem.dense else limit
    rows = limit // cols
    return Plan(rows, cols, 4, max(1, target.cores // problem.tiles(rows, target)))


def _outer_dim_kind(problem: Problem, target: Target, cols: int) -> Kind:
    if problem.groups > 1:
        return Kind(GROUPED)
    many = problem.rows >= 32 * target.cores
    size = "short" if cols <= 32 else "narrow" if cols <= 256 else "medium"
    if problem.channels_last and cols <= 1024:
        alignment = "odd" if problem.by_element(target) else ""
        return Kind(CHANNELS_LAST, "tiny" if cols <= 4 else size, alignment, cols=cols)
    if cols > (1024 if many else 128):
        return Kind(OUTER_DIM, alignment=problem.alignment)
    loose = cols > 64 and problem.length < _LOOSE * cols
    return Kind(OUTER_DIM, size, problem.alignment, loose, cols=cols)


def _last_dim_kind(problem: Problem, target: Target, cols: int) -> Kind:
    loose = problem.body(target) < _LOOSE * cols
    if cols <= _SHORT and problem.ragged:
        return Kind(LAST_DIM, "short", "odd", packed=problem.packs(target), cols=max(cols, 4))
    if cols <= _SHORT:
        return Kind(LAST_DIM, "short", loose=loose and cols > 64)
    if cols <= _MEDIUM:
        return Kind(LAST_DIM, "medium", loose=loose and cols >= 1024, cols=max(cols, 1024))
    if problem.rows < target.cores // 2:
        # A second launch costs the host more than one program then loses on the card.
        return Kind(
            LAST_DIM, "few" if cols > (2**16 if problem.multiplies else 2**14) else "unsplit"
        )
    if cols <= _WIDE:
        return Kind(LAST_DIM, "wider" if cols > 16384 else "wide", loose=loose, cols=cols)
    return Kind(LAST_DIM, "long", "odd" if problem.ragged else "")


def _pipelined_kind(kind: Kind, problem: Problem, cols: int) -> Kind | None:
    """For a problem that would otherwise be read twice from memory."""
    # Unaligned tiles share sectors, which on a longer row leave L2 before the next tile comes.
    long = not kind.size or (kind.size, kind.alignment) == ("medium", "odd")
    if kind.layout == OUTER_DIM and long and (not problem.alignment or cols <= 16384):
        along_rows = "reads" if problem.channels_last else "writes" if problem.mixed else ""
        return Kind(PIPELINED, alignment=problem.alignment, along_rows=along_rows)
    return Kind(LAST_DIM, "long") if kind.size == "few" and cols > _WIDE else None


def _fit(tile: Tile, problem: Problem, target: Target, row: int) -> Plan:
    """`tile` within the target's limits, for rows that a tile `row` wide would span."""
    shrink = problem.accumulator_bytes // 4
    limit, size = target.max_tile // shrink, tile.elements // shrink
    if tile.rows:
        # Very short rows run on past the inner axis, or their tiles would be too small.
        near = problem.rows if row <= 32 else max(problem.inner, min(1024 // row, problem.rows))
        rows = min(tile.rows, next_power_of_2(near))
        cols = min(max(min(size, limit) // rows, 1), row)
    else:
        cols = min(row, limit)
        rows = max(min(size, limit) // cols, 1)
    threads = tile.warps * 32 * rows * cols // size
    if problem.spreads and not tile.rows:  # a reduction's gradient keeps more in registers
        threads *= 2
    warps = min(max(threads // target.warp_size, 1), target.max_warps)
    lanes = cols // tile.depth if tile.depth else 1
    overlaps = tile.overlaps and problem.outer_dim
    folded = lanes if overlaps and _may_fold(problem, target, cols, lanes) else 1
    for share in (1, 0.7, 0.5):  # a shorter lag needs less scratch
        lag = int(tile.lag * share * target.cores)
        plan = Plan(rows, cols, warps, 1, folded, lag, tile.hints, overlaps)
        if plan.lag and _may_pipeline(plan, problem, target):
            return plan
    if problem.outer_dim and cols < row and (not tile.depth or tile.lag):
        # As many as the loads spread threads over.
        lanes = warps * target.warp_size * problem.vector // rows
    wanted = target.cores * tile.fill * 32 // (warps * target.warp_size)
    tiles = problem.tiles(rows, target)
    room = _SCRATCH_BYTES // (tiles * 2 * rows * problem.accumulator_bytes) - 1
    splits = max(1, min(wanted // tiles, room, 4096))
    lanes = lanes if _may_fold(problem, target, cols, lanes) else 1
    keeps = tile.keeps and tile.hints and cols < row and problem.family != "reduce"
    return Plan(rows, cols, warps, splits, lanes, hints=tile.hints, keeps=keeps)

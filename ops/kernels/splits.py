"""The kernels for rows that several programs share. `schedules` explains their arguments."""

import triton
import triton.language as tl

from .chaining import admit_next_launch, await_last_launch
from .formulas import extend, settle, summarise
from .pairs import fetch, gather, publish
from .schedules import COUNTS
from .tiles import (
    body,
    ends,
    first_item,
    in_units,
    locate,
    read,
    start,
    starts,
    write_elements,
    write_rows,
)

# fmt: off


@triton.jit(do_not_specialize=[*COUNTS, "rows", "inners", "out_outer", "out_middle"])
def merged(
    x_ptr, y_ptr, out_ptr, pairs_ptr, tiles, splits, rows, middles, inners, out_outer, out_middle, out_inner,
    OP: tl.constexpr, REDUCES: tl.constexpr, CAST: tl.constexpr, WIDE: tl.constexpr, WRAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, SLICE: tl.constexpr, BLOCK_SPLITS: tl.constexpr, CHAINED: tl.constexpr,
):
    """The pairs of whole rows from those of their splits, SLICE rows of a tile at a time."""
    if not REDUCES:
        admit_next_launch(CHAINED)
    await_last_launch(CHAINED)
    for item in range(first_item(WIDE), tiles * (BLOCK_ROWS // SLICE), tl.num_programs(0)):
        tile = item // (BLOCK_ROWS // SLICE)
        slots = item % (BLOCK_ROWS // SLICE) * SLICE + tl.arange(0, SLICE)
        top, total = gather(OP, pairs_ptr, tiles + tile * splits, slots, splits, BLOCK_ROWS, BLOCK_SPLITS, "")
        if REDUCES:
            outer, middle, inner, live = locate(tile, slots, rows, middles, inners, BLOCK_ROWS, WRAP)
            out_at, _ = start(outer, middle, inner, out_outer, out_middle, out_inner, False)
            write_rows(OP, out_ptr, out_at, live, top, total)
        else:
            top, total = settle(OP, top, total, CAST)
            publish(pairs_ptr, tile, slots, top, total, BLOCK_ROWS)


@triton.jit(do_not_specialize=COUNTS)
def finished(
    x_ptr, y_ptr, out_ptr, pairs_ptr, tiles, splits, steps, rows, middles, inners, length,
    x_outer, x_middle, x_inner, x_col, y_outer, y_middle, y_inner, y_col,
    out_outer, out_middle, out_inner, out_col,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC: tl.constexpr, CAST: tl.constexpr,
    WIDE: tl.constexpr, WRAP: tl.constexpr, PEEL: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr,
    EVICT: tl.constexpr, CHAINED: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
):
    """The second pass over split rows of `steps` tiles, backwards, from what is still cached.

    With no BLOCK_SPLITS, `merged` has run. With them, each program merges for itself.
    """
    await_last_launch(CHAINED)
    x_col, y_col, out_col = in_units(x_col, y_col, out_col, UNIT)
    slots = tl.arange(0, BLOCK_ROWS)
    for turn in range(first_item(WIDE), tiles * steps, tl.num_programs(0)):
        tile = tiles - 1 - turn % tiles
        step = steps - 1 - turn // tiles
        live, head, x_at, y_at, out_at = starts(
            tile, rows, middles, inners, x_outer, x_middle, x_inner, y_outer, y_middle, y_inner,
            out_outer, out_middle, out_inner, OP, REDUCES, WRAP, PEEL, UNIT, BLOCK_ROWS,
        )
        cols, mask = body(step * BLOCK_COLS, live, head, length, BLOCK_COLS, PEEL)
        x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, EVICT)
        if PEEL:
            end_cols, end_mask = ends(live & (step == 0), head, length)
            end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")
        if BLOCK_SPLITS > 0:
            top, total = gather(OP, pairs_ptr, tiles + tile * splits, slots, splits, BLOCK_ROWS, BLOCK_SPLITS, "")
            top, total = settle(OP, top, total, CAST)
        else:
            top, total = fetch(pairs_ptr, tile, BLOCK_ROWS, "")
        write_elements(OP, out_ptr, out_at, out_col, cols, mask, x, y, top, total, EVICT)
        if PEEL:
            write_elements(OP, out_ptr, out_at, out_col, end_cols, end_mask, end_x, end_y, top, total, "")


@triton.jit(do_not_specialize=["first", "count"])
def cleared(x_ptr, y_ptr, out_ptr, pairs_ptr, first, count, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """Zeros for the counters of `pipelined`."""
    await_last_launch(CHAINED)
    admit_next_launch(CHAINED)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pairs_ptr + first + at, 0, at < count)


@triton.jit
def _await_count(counter_ptr, count):
    while tl.atomic_add(counter_ptr, 0.0, sem="acquire") < count:
        pass


@triton.jit
def _count(counter_ptr):
    """Count one more, once all that this program has written can be seen."""
    tl.debug_barrier()
    tl.atomic_add(counter_ptr, 1.0, sem="release")


@triton.jit(do_not_specialize=[*COUNTS, "lead", "ring"])
def pipelined(
    x_ptr, y_ptr, out_ptr, pairs_ptr, tiles, splits, steps, rows, middles, inners, length,
    x_outer, x_middle, x_inner, x_col, y_outer, y_middle, y_inner, y_col,
    out_outer, out_middle, out_inner, out_col,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC: tl.constexpr, CAST: tl.constexpr,
    WIDE: tl.constexpr, WRAP: tl.constexpr, PEEL: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr,
    EVICT: tl.constexpr, CHAINED: tl.constexpr, BLOCK_SPLITS: tl.constexpr, SLICES: tl.constexpr,
    lead, ring,
):
    """Many long rows, on NVIDIA: the second pass follows `steps` parts behind the first, in cache.

    A row has `splits` parts of one tile each. Even programs summarise a part, and odd ones finish
    one. With no SLICES, each of those merges the parts' pairs for itself. A tile of many rows has
    too many pairs for that: SLICES odd programs, `lead` parts behind the first pass, each merge
    some of its rows, and its parts' places then serve the tile `ring` further on.

    `pairs` ends with a counter for each tile, of the parts and then the slices that are done.
    A program waits only for programs before it. So this needs a card that starts programs in order,
    which CUDA does not promise, though CUB's scan needs it too.
    """
    await_last_launch(CHAINED)
    x_col, y_col, out_col = in_units(x_col, y_col, out_col, UNIT)
    program = first_item(WIDE)
    finishes = program % 2 == 1
    parts = tiles * splits
    counters = pairs_ptr + (tiles + ring * splits) * (2 * BLOCK_ROWS)
    if SLICES > 0:
        duty = program // 2 - lead
        if finishes & (duty >= 0) & (duty < parts) & (duty % splits < SLICES):
            due = duty // splits
            some = duty % splits * (BLOCK_ROWS // SLICES) + tl.arange(0, BLOCK_ROWS // SLICES)
            _await_count(counters + due, splits)
            whole_top, whole_total = gather(OP, pairs_ptr, tiles + due % ring * splits, some, splits, BLOCK_ROWS, BLOCK_SPLITS, ".cg")
            whole_top, whole_total = settle(OP, whole_top, whole_total, CAST)
            publish(pairs_ptr, due, some, whole_top, whole_total, BLOCK_ROWS)
            _count(counters + due)

    part = program // 2 - tl.where(finishes, steps, 0)
    if (part >= 0) & (part < parts):
        tile = part // splits
        split = part % splits
        slots = tl.arange(0, BLOCK_ROWS)
        live, head, x_at, y_at, out_at = starts(
            tile, rows, middles, inners, x_outer, x_middle, x_inner, y_outer, y_middle, y_inner,
            out_outer, out_middle, out_inner, OP, REDUCES, WRAP, PEEL, UNIT, BLOCK_ROWS,
        )
        cols, mask = body(split * BLOCK_COLS, live, head, length, BLOCK_COLS, PEEL)
        if finishes:
            x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, EVICT)
            if PEEL:
                end_cols, end_mask = ends(live & (split == 0), head, length)
                end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")
            _await_count(counters + tile, splits + SLICES)
            if SLICES > 0:
                top, total = fetch(pairs_ptr, tile, BLOCK_ROWS, ".cg")
            else:
                top, total = gather(OP, pairs_ptr, tiles + tile * splits, slots, splits, BLOCK_ROWS, BLOCK_SPLITS, ".cg")
                top, total = settle(OP, top, total, CAST)
            write_elements(OP, out_ptr, out_at, out_col, cols, mask, x, y, top, total, EVICT)
            if PEEL:
                write_elements(OP, out_ptr, out_at, out_col, end_cols, end_mask, end_x, end_y, top, total, "")
        else:
            x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, "evict_last")
            if PEEL:
                end_cols, end_mask = ends(live & (split == 0), head, length)
                end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")
            if (tile >= ring) if SLICES > 0 else False:
                _await_count(counters + tile - ring, splits + SLICES)
            top, total = summarise(OP, x, y)
            if PEEL:
                top, total = extend(OP, top, total, end_x, end_y)
            publish(pairs_ptr, tiles + tile % ring * splits + split, slots, top, total, BLOCK_ROWS)
            _count(counters + tile)

"""The later launches over rows that several programs share. `schedules` explains their arguments."""

import triton
import triton.language as tl

from .chaining import admit_next_launch, await_last_launch
from .formulas import settle
from .pairs import fetch, gather, publish
from .schedules import COUNTS
from .tiles import (
    body,
    ends,
    first_item,
    in_units,
    items,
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
    OP: tl.constexpr, REDUCES: tl.constexpr, CAST: tl.constexpr, WIDE: tl.constexpr, RUNS: tl.constexpr,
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
            outer, middle, inner, live = locate(tile, slots, rows, middles, inners, BLOCK_ROWS, RUNS)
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
    WIDE: tl.constexpr, RUNS: tl.constexpr, PEEL: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr,
    EVICT: tl.constexpr, LOOPS: tl.constexpr, CHAINED: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
):
    """The second pass over split rows of `steps` tiles, backwards, from what is still cached.

    With no BLOCK_SPLITS, `merged` has run. With them, each program merges for itself.
    """
    await_last_launch(CHAINED)
    x_col, y_col, out_col = in_units(x_col, y_col, out_col, UNIT)
    slots = tl.arange(0, BLOCK_ROWS)
    first = first_item(WIDE)
    end, stride = items(first, tiles * steps, LOOPS)
    for turn in range(first, end, stride):
        tile = tiles - 1 - turn % tiles
        step = steps - 1 - turn // tiles
        live, head, x_at, y_at, out_at = starts(
            tile, rows, middles, inners, x_outer, x_middle, x_inner, y_outer, y_middle, y_inner,
            out_outer, out_middle, out_inner, OP, REDUCES, RUNS, PEEL, UNIT, BLOCK_ROWS,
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

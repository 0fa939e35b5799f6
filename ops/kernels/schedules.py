"""The three ways to walk rows. Each serves every op of `formulas`.

All take the same arguments. The first two loop over their work, so a grid of any size is right.

    x, y, out    the tensors, with four strides each; `y` is None for an op with one input
    pairs        scratch for the pairs of a split row
    REDUCES      whether the result is one value a row
    WIDE         whether offsets need 64 bits
    WRAP, PEEL   see `tiles`
    LANES        above 1, the columns that threads share. A thread holds every LANES-th column
                 of a tile, and so does most of a reduction with no exchange
    EVICT        the cache policy of the second pass, after which nothing is read again
"""

import triton
import triton.language as tl

from .formulas import SOFTMAX_SUMMARY, extend, merge_all, neutral, summarise
from .tiles import (
    body,
    ends,
    locate,
    read,
    start,
    start_of_y,
    write_elements,
    write_rows,
)

# The stages of `streamed`. A row that is split takes a launch of each of the last two.
WHOLE = tl.constexpr(0)
SUMMARISE = tl.constexpr(1)
FINISH = tl.constexpr(2)

# Specialising on these would cost compiles and buy nothing.
_COUNTS = ["tiles", "splits", "steps"]

# fmt: off


@triton.jit
def _first_item(WIDE: tl.constexpr):
    item = tl.program_id(0)
    if WIDE:
        item = item.to(tl.int64)
    return item


@triton.jit
def _publish(pairs_ptr, part, top, total, BLOCK_ROWS: tl.constexpr):
    slots = pairs_ptr + part * (2 * BLOCK_ROWS) + tl.arange(0, BLOCK_ROWS)
    tl.store(slots, top)
    tl.store(slots + BLOCK_ROWS, total)


@triton.jit
def _gather(
    OP: tl.constexpr, pairs_ptr, tile, splits,
    BLOCK_ROWS: tl.constexpr, BLOCK_SPLITS: tl.constexpr, CACHE: tl.constexpr,
):
    """The pair of each whole row of a tile, from those that its splits have published."""
    split = tl.arange(0, BLOCK_SPLITS)[None, :]
    slots = pairs_ptr + (tile * splits + split) * (2 * BLOCK_ROWS) + tl.arange(0, BLOCK_ROWS)[:, None]
    present = tl.broadcast_to(split < splits, (BLOCK_ROWS, BLOCK_SPLITS))
    tops = tl.load(slots, present, other=0, cache_modifier=CACHE)
    totals = tl.load(slots + BLOCK_ROWS, present, other=0, cache_modifier=CACHE)
    top, total = merge_all(OP, tops, totals, present)
    if BLOCK_ROWS == 1:  # by way of scalars, or Triton gives the whole tile the pairs' layout
        top = tl.full((1,), tl.sum(top, 0), top.dtype)
        total = tl.full((1,), tl.sum(total, 0), total.dtype)
    return top, total


@triton.jit(do_not_specialize=_COUNTS)
def single_pass(
    x_ptr, y_ptr, out_ptr, pairs_ptr, tiles, splits, steps, rows, middles, inners, length,
    x_outer, x_middle, x_inner, x_col, y_outer, y_middle, y_inner, y_col,
    out_outer, out_middle, out_inner, out_col,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC: tl.constexpr, CAST: tl.constexpr,
    WIDE: tl.constexpr, WRAP: tl.constexpr, PEEL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr,
):
    """Rows that fit a tile: read once, kept in registers."""
    first = _first_item(WIDE)
    for tile in range(first, tiles, tl.num_programs(0)):
        outer, middle, inner, live = locate(tile, rows, middles, inners, BLOCK_ROWS, WRAP)
        x_at, head = start(outer, middle, inner, x_outer, x_middle, x_inner, PEEL)
        y_at = start_of_y(OP, outer, middle, inner, y_outer, y_middle, y_inner, PEEL)
        out_at, _ = start(outer, middle, inner, out_outer, out_middle, out_inner, False if REDUCES else PEEL)

        if LANES > 1:  # (rows, depth, lanes): Triton 3.6 spreads threads over lanes, then rows
            cols = tl.arange(0, BLOCK_COLS // LANES)[None, :, None] * LANES + tl.arange(0, LANES)[None, None, :]
            mask = live[:, None, None] & (cols < length)
            x_at, y_at = x_at[:, None], y_at[:, None]
        else:
            cols, mask = body(tl.zeros_like(first), live, head, length, BLOCK_COLS, PEEL)
        x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, "")
        if PEEL:
            end_cols, end_mask = ends(live, head, length)
            end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")
        top, total = summarise(OP, x, y)
        if LANES > 1:  # not as one reshaped axis, which Triton 3.6 reduces wrongly in some layouts
            top, total = merge_all(OP, top, total, tl.full(top.shape, 1, tl.int1))
        if PEEL:
            top, total = extend(OP, top, total, end_x, end_y)

        if REDUCES:
            write_rows(OP, out_ptr, out_at, live, top, total)
        elif LANES > 1:
            write_elements(OP, out_ptr, out_at[:, None], out_col, cols, mask, x, y, top[:, None], total[:, None], CAST, "")
        else:
            write_elements(OP, out_ptr, out_at, out_col, cols, mask, x, y, top, total, CAST, "")
            if PEEL:
                write_elements(OP, out_ptr, out_at, out_col, end_cols, end_mask, end_x, end_y, top, total, CAST, "")


@triton.jit(do_not_specialize=_COUNTS)
def streamed(
    x_ptr, y_ptr, out_ptr, pairs_ptr, tiles, splits, steps, rows, middles, inners, length,
    x_outer, x_middle, x_inner, x_col, y_outer, y_middle, y_inner, y_col,
    out_outer, out_middle, out_inner, out_col,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC: tl.constexpr, CAST: tl.constexpr,
    WIDE: tl.constexpr, WRAP: tl.constexpr, PEEL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr,
    EVICT: tl.constexpr, BLOCK_SPLITS: tl.constexpr, STAGE: tl.constexpr,
):
    """Longer rows: an online reduction, then a second pass backwards, over what is still cached.

    Split s of a row takes the tiles s, s + splits, and so on, `steps` of them: all programs then
    move through memory together, and end where the second pass begins.
    """
    first = _first_item(WIDE)
    items = tiles * splits
    if STAGE == FINISH:
        items = tiles if REDUCES else items
    for turn in range(first, items, tl.num_programs(0)):
        item = items - 1 - turn if STAGE == FINISH else turn
        tile = item % tiles
        split = item // tiles
        outer, middle, inner, live = locate(tile, rows, middles, inners, BLOCK_ROWS, WRAP)
        x_at, head = start(outer, middle, inner, x_outer, x_middle, x_inner, PEEL)
        y_at = start_of_y(OP, outer, middle, inner, y_outer, y_middle, y_inner, PEEL)
        out_at, _ = start(outer, middle, inner, out_outer, out_middle, out_inner, False if REDUCES else PEEL)
        if PEEL:
            end_cols, end_mask = ends(live & (split == 0), head, length)
            end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")

        if STAGE == FINISH:
            top, total = _gather(OP, pairs_ptr, tile, splits, BLOCK_ROWS, BLOCK_SPLITS, "")
        else:
            if LANES > 1:
                top, total = neutral(OP, tl.zeros((BLOCK_ROWS, LANES), ACC))
            else:
                top, total = neutral(OP, tl.zeros((BLOCK_ROWS,), ACC))
            for step in range(steps):
                cols, mask = body((step * splits + split) * BLOCK_COLS, live, head, length, BLOCK_COLS, PEEL)
                x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, "")
                if LANES > 1:
                    x = tl.reshape(x, (BLOCK_ROWS, BLOCK_COLS // LANES, LANES))
                    y = tl.reshape(y, (BLOCK_ROWS, BLOCK_COLS // LANES, LANES))
                top, total = extend(OP, top, total, x, y)
                if (LANES == 1 if BLOCK_ROWS > 1 else False) if OP > SOFTMAX_SUMMARY else False:
                    # Triton 3.6 rewrites a plain running sum or product, and may mix its rows.
                    total = tl.where(live, total, 0)
            if LANES > 1:
                top, total = merge_all(OP, top, total, tl.full(top.shape, 1, tl.int1))
            if PEEL:
                top, total = extend(OP, top, total, end_x, end_y)

        if STAGE == SUMMARISE:
            _publish(pairs_ptr, tile * splits + split, top, total, BLOCK_ROWS)
        elif REDUCES:
            write_rows(OP, out_ptr, out_at, live, top, total)
        else:
            for back in range(steps):
                last = (steps - 1 - back) * splits + split
                cols, mask = body(last * BLOCK_COLS, live, head, length, BLOCK_COLS, PEEL)
                x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, EVICT)
                write_elements(OP, out_ptr, out_at, out_col, cols, mask, x, y, top, total, CAST, EVICT)
            if PEEL:
                write_elements(OP, out_ptr, out_at, out_col, end_cols, end_mask, end_x, end_y, top, total, CAST, "")


@triton.jit(do_not_specialize=_COUNTS)
def staggered(
    x_ptr, y_ptr, out_ptr, pairs_ptr, tiles, splits, steps, rows, middles, inners, length,
    x_outer, x_middle, x_inner, x_col, y_outer, y_middle, y_inner, y_col,
    out_outer, out_middle, out_inner, out_col,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC: tl.constexpr, CAST: tl.constexpr,
    WIDE: tl.constexpr, WRAP: tl.constexpr, PEEL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr,
    EVICT: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
):
    """Many long rows: the second pass follows `steps` parts behind the first, within the cache.

    A row has `splits` parts of one tile each. Even programs summarise a part, and odd ones finish
    one. `pairs` starts as zeros, and ends with a count of the published parts of each row.

    A program waits only for programs before it, and those never wait. So this needs a card that
    starts programs in order, as CUB's scan does.
    """
    program = _first_item(WIDE)
    finishes = program % 2 == 1
    part = program // 2 - tl.where(finishes, steps, 0)
    if (part >= 0) & (part < tiles * splits):
        tile = part // splits
        split = part % splits
        published = pairs_ptr + tiles * splits * (2 * BLOCK_ROWS) + tile
        outer, middle, inner, live = locate(tile, rows, middles, inners, BLOCK_ROWS, WRAP)
        x_at, head = start(outer, middle, inner, x_outer, x_middle, x_inner, PEEL)
        y_at = start_of_y(OP, outer, middle, inner, y_outer, y_middle, y_inner, PEEL)
        out_at, _ = start(outer, middle, inner, out_outer, out_middle, out_inner, PEEL)
        cols, mask = body(split * BLOCK_COLS, live, head, length, BLOCK_COLS, PEEL)
        if finishes:
            x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, EVICT)
            if PEEL:
                end_cols, end_mask = ends(live & (split == 0), head, length)
                end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")
            while tl.atomic_add(published, 0.0, sem="acquire") < splits:
                pass
            top, total = _gather(OP, pairs_ptr, tile, splits, BLOCK_ROWS, BLOCK_SPLITS, ".cg")
            write_elements(OP, out_ptr, out_at, out_col, cols, mask, x, y, top, total, CAST, EVICT)
            if PEEL:
                write_elements(OP, out_ptr, out_at, out_col, end_cols, end_mask, end_x, end_y, top, total, CAST, "")
        else:
            x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, "")
            if PEEL:
                end_cols, end_mask = ends(live & (split == 0), head, length)
                end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")
            top, total = summarise(OP, x, y)
            if PEEL:
                top, total = extend(OP, top, total, end_x, end_y)
            _publish(pairs_ptr, part, top, total, BLOCK_ROWS)
            tl.debug_barrier()
            tl.atomic_add(published, 1.0, sem="release")

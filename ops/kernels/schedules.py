"""The ways for one program to walk rows. Each serves every op of `formulas`.

Most of these, and of the kernels in `splits`, begin with the same arguments:

    x, y, out    the tensors, with four strides each; `y` is None for an op with one input
    pairs        scratch for the pairs of a split row
    REDUCES      whether the result is one value a row
    WIDE         whether offsets need 64 bits
    RUNS, PEEL   see `tiles`
    UNIT         a divisor of the inner size, and of every stride but the inner one
    LANES        above 0, the columns that threads share. A thread holds every LANES-th column
                 of a tile, and so does most of a reduction with no exchange
    EVICT        the cache policy of a reduction or a second pass, after which nothing is read again.
                 Triton 3.6 spends five instructions on it at each load
    LOOPS        whether there may be fewer programs than items of work
    CHAINED      whether a launch may start before the last one has ended; see `chaining`
"""

import triton
import triton.language as tl

from .chaining import admit_next_launch, await_last_launch
from .formulas import SOFTMAX_SUMMARY, extend, merge, merge_all, neutral, settle, summarise
from .pairs import publish
from .tiles import (
    VECTOR,
    body,
    ends,
    first_item,
    folded,
    in_units,
    items,
    read,
    starts,
    whole,
    write_elements,
    write_rows,
)

# Specialising on these would cost compiles and buy nothing.
COUNTS = ["tiles", "splits", "steps"]

# fmt: off


if hasattr(tl, "gather"):

    @triton.jit
    def _look_up(values, at):
        return tl.gather(values, at, 0)

else:  # no plan needs it there, but Triton hashes all that a kernel names

    @triton.jit
    def _look_up(values, at):
        tl.static_assert(False, "this Triton has no tl.gather")


@triton.jit(do_not_specialize=COUNTS)
def single_pass(
    x_ptr, y_ptr, out_ptr, pairs_ptr, tiles, splits, steps, rows, middles, inners, length,
    x_outer, x_middle, x_inner, x_col, y_outer, y_middle, y_inner, y_col,
    out_outer, out_middle, out_inner, out_col,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC: tl.constexpr, CAST: tl.constexpr,
    WIDE: tl.constexpr, RUNS: tl.constexpr, PEEL: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr,
    TRIM: tl.constexpr, WHOLE: tl.constexpr, EVICT: tl.constexpr, LOOPS: tl.constexpr, CHAINED: tl.constexpr,
):
    """Rows that fit a tile: read once, kept in registers.

    With TRIM, folded rows that are reduced end in the third quarter, and the last is left out.
    With WHOLE, a thread holds whole strided rows.
    """
    await_last_launch(CHAINED)
    x_col, y_col, out_col = in_units(x_col, y_col, out_col, UNIT)
    first = first_item(WIDE)
    width: tl.constexpr = BLOCK_COLS // 2 if TRIM else BLOCK_COLS
    end, stride = items(first, tiles, LOOPS)
    for tile in range(first, end, stride):
        live, head, x_at, y_at, out_at = starts(
            tile, rows, middles, inners, x_outer, x_middle, x_inner, y_outer, y_middle, y_inner,
            out_outer, out_middle, out_inner, OP, REDUCES, RUNS, PEEL, UNIT, BLOCK_ROWS,
        )

        if LANES > 0:
            cols, mask = folded(live, width if TRIM else length, width, LANES)
            if WIDE:
                cols = cols.to(tl.int64)
            x_at, y_at = x_at[:, None], y_at[:, None]
        elif WHOLE:
            cols, mask = whole(live, length, BLOCK_COLS)
        else:
            cols, mask = body(tl.zeros_like(first), live, head, length, BLOCK_COLS, PEEL)
        x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, EVICT if REDUCES else "")
        if PEEL:
            end_cols, end_mask = ends(live, head, length)
            end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")
        if TRIM:
            end_cols, end_mask = folded(live, length - width, width // 2, LANES)
            end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, width + end_cols, end_mask, ACC, CAST, EVICT)
        top, total = summarise(OP, x, y)
        if TRIM:
            top, total = extend(OP, top, total, end_x, end_y)
        if LANES > 0:  # not as one reshaped axis, which Triton 3.6 reduces wrongly in some layouts
            top, total = merge_all(OP, top, total, tl.full(top.shape, 1, tl.int1))
        if PEEL:
            top, total = extend(OP, top, total, end_x, end_y)

        top, total = settle(OP, top, total, CAST)
        if REDUCES:
            write_rows(OP, out_ptr, out_at, live, top, total)
        elif LANES > 0:
            write_elements(OP, out_ptr, out_at[:, None], out_col, cols, mask, x, y, top[:, None], total[:, None], "")
        else:
            write_elements(OP, out_ptr, out_at, out_col, cols, mask, x, y, top, total, "")
            if PEEL:
                write_elements(OP, out_ptr, out_at, out_col, end_cols, end_mask, end_x, end_y, top, total, "")


@triton.jit
def _write_run(
    OP: tl.constexpr, x_ptr, y_ptr, out_ptr, at, count, reciprocal, top, total,
    ACC: tl.constexpr, CAST: tl.constexpr,
):
    """The elements `at`, counted from the start of a tile's first row."""
    row = tl.minimum(tl.umulhi(at.to(tl.uint32), reciprocal).to(tl.int32), top.shape[0] - 1)
    col, mask = tl.zeros((1, 1), tl.int32), (at < count)[:, None]
    x, y = read(OP, x_ptr, at, 0, y_ptr, at, 0, col, mask, ACC, CAST, "")
    write_elements(OP, out_ptr, at, 0, col, mask, x, y, _look_up(top, row), _look_up(total, row), "")


@triton.jit(do_not_specialize=["rows", "length", "reciprocal"])
def packed(
    x_ptr, y_ptr, out_ptr, pairs_ptr, rows, length, reciprocal,
    OP: tl.constexpr, ACC: tl.constexpr, CAST: tl.constexpr, WIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr, RUN: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Short rows of odd width with no gaps between them, on NVIDIA.

    No row is aligned, but a tile is. So it is written as one run, RUN elements at a time, and each
    element looks up its row's pair. `reciprocal` is 2^32 / length, rounded up.
    """
    await_last_launch(CHAINED)
    first = first_item(WIDE) * BLOCK_ROWS
    x_ptr += first * length
    out_ptr += first * length
    if y_ptr is not None:
        y_ptr += first * length
    here = tl.minimum(rows - first, BLOCK_ROWS).to(tl.int32)
    slots = tl.arange(0, BLOCK_ROWS)
    cols, mask = folded(slots < here, length, BLOCK_COLS, LANES)
    at = (slots * length)[:, None]
    x, y = read(OP, x_ptr, at, 1, y_ptr, at, 1, cols, mask, ACC, CAST, "")
    top, total = summarise(OP, x, y)
    top, total = merge_all(OP, top, total, tl.full(top.shape, 1, tl.int1))
    top, total = settle(OP, top, total, CAST)

    reciprocal = reciprocal.to(tl.uint32)
    count = here * length
    aligned = count // VECTOR * VECTOR
    for begin in range(0, aligned, RUN):
        _write_run(OP, x_ptr, y_ptr, out_ptr, begin + tl.arange(0, RUN), aligned, reciprocal, top, total, ACC, CAST)
    if aligned < count:
        _write_run(OP, x_ptr, y_ptr, out_ptr, aligned + tl.arange(0, VECTOR), count, reciprocal, top, total, ACC, CAST)


@triton.jit(do_not_specialize=COUNTS)
def streamed(
    x_ptr, y_ptr, out_ptr, pairs_ptr, tiles, splits, steps, rows, middles, inners, length,
    x_outer, x_middle, x_inner, x_col, y_outer, y_middle, y_inner, y_col,
    out_outer, out_middle, out_inner, out_col,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC: tl.constexpr, CAST: tl.constexpr,
    WIDE: tl.constexpr, RUNS: tl.constexpr, PEEL: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr,
    GROUPS: tl.constexpr, KEEP: tl.constexpr, EVICT: tl.constexpr, LOOPS: tl.constexpr, CHAINED: tl.constexpr,
):
    """Longer rows: an online reduction, then a second pass backwards, over what is still cached.

    With `pairs`, rows are split, and this is their first pass alone. Split s takes the tiles s,
    s + splits, and so on, `steps` of them: all programs then move through memory together, and end
    where the second pass begins.

    With GROUPS, a tile holds the whole inner axis, and so many of its rows, evenly spaced, are
    parts of one row. `Rows.grouped` makes such rows, which are aligned where the true ones are not.

    KEEP is the cache policy of a first pass that a second one follows.
    """
    await_last_launch(CHAINED)
    if pairs_ptr is not None:
        admit_next_launch(CHAINED)
    x_col, y_col, out_col = in_units(x_col, y_col, out_col, UNIT)
    slots = tl.arange(0, BLOCK_ROWS)
    first = first_item(WIDE)
    end, stride = items(first, tiles * splits, LOOPS)
    for item in range(first, end, stride):
        tile, split = item, 0 * item
        if pairs_ptr is not None:
            tile, split = item % tiles, item // tiles
        live, head, x_at, y_at, out_at = starts(
            tile, rows, middles, inners, x_outer, x_middle, x_inner, y_outer, y_middle, y_inner,
            out_outer, out_middle, out_inner, OP, REDUCES, RUNS, PEEL, UNIT, BLOCK_ROWS,
        )
        if PEEL:
            end_cols, end_mask = ends(live & (split == 0), head, length)
            end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")

        if LANES > 0:
            top, total = neutral(OP, tl.zeros((BLOCK_ROWS, LANES), ACC))
        else:
            top, total = neutral(OP, tl.zeros((BLOCK_ROWS,), ACC))
        for step in range(steps):
            cols, mask = body((step * splits + split) * BLOCK_COLS, live, head, length, BLOCK_COLS, PEEL)
            x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, EVICT if REDUCES else KEEP)
            if LANES > 0:
                x = tl.reshape(x, (BLOCK_ROWS, BLOCK_COLS // LANES, LANES))
                y = tl.reshape(y, (BLOCK_ROWS, BLOCK_COLS // LANES, LANES))
            top, total = extend(OP, top, total, x, y)
            if (LANES == 0 if BLOCK_ROWS > 1 else False) if OP > SOFTMAX_SUMMARY else False:
                # Triton 3.6 rewrites a plain running sum or product, and may mix its rows.
                total = tl.where(live, total, 0)
        if LANES > 0:
            top, total = merge_all(OP, top, total, tl.full(top.shape, 1, tl.int1))
        if PEEL:
            top, total = extend(OP, top, total, end_x, end_y)

        for doubling in tl.static_range(3):
            if GROUPS >> doubling > 1:
                partners = (slots + (inners // GROUPS << doubling)) % inners
                top, total = merge(OP, top, total, _look_up(top, partners), _look_up(total, partners))

        if pairs_ptr is not None:
            publish(pairs_ptr, tiles + tile * splits + split, slots, top, total, BLOCK_ROWS)
        elif REDUCES:
            write_rows(OP, out_ptr, out_at, live, top, total)
        else:
            top, total = settle(OP, top, total, CAST)
            for back in range(steps):
                last = steps - 1 - back + tl.zeros_like(first)  # in 64 bits if WIDE
                cols, mask = body(last * BLOCK_COLS, live, head, length, BLOCK_COLS, PEEL)
                x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, EVICT)
                write_elements(OP, out_ptr, out_at, out_col, cols, mask, x, y, top, total, EVICT)
            if PEEL:
                write_elements(OP, out_ptr, out_at, out_col, end_cols, end_mask, end_x, end_y, top, total, "")

"""Both passes over many long rows in one launch, on NVIDIA. `schedules` explains the arguments."""

import triton
import triton.language as tl

from .chaining import admit_next_launch, await_last_launch
from .formulas import extend, merge_all, neutral, settle, summarise
from .pairs import fetch, gather, publish
from .schedules import COUNTS
from .tiles import body, ends, first_item, in_units, read, starts, without, write_elements

# fmt: off


@triton.jit(do_not_specialize=["first", "count"])
def cleared(x_ptr, y_ptr, out_ptr, pairs_ptr, first, count, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """Zeros for the counters of `pipelined`."""
    await_last_launch(CHAINED)
    admit_next_launch(CHAINED)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pairs_ptr + first + at, 0, at < count)


@triton.jit
def _reaches(counter_ptr, count, polls):
    """Whether the counter comes to `count` within so many looks at it."""
    seen = 0.0
    while (seen < count) & (polls > 0):
        seen = tl.atomic_add(counter_ptr, 0.0, sem="acquire").to(tl.float32)
        polls -= 1
    return seen >= count


@triton.jit
def _count(counter_ptr):
    """Count one more, once all that this program has written can be seen."""
    tl.debug_barrier()
    tl.atomic_add(counter_ptr, 1.0, sem="release")


@triton.jit
def _finish_alone(
    OP: tl.constexpr, x_ptr, x_at, x_col, y_ptr, y_at, y_col, out_ptr, out_at, out_col, live, head, length, begin,
    ACC: tl.constexpr, CAST: tl.constexpr, PEEL: tl.constexpr, BLOCK_COLS: tl.constexpr, COLS: tl.constexpr,
):
    """The part from `begin` on, with no help from other programs: slowly, and in few registers."""
    top, total = neutral(OP, tl.zeros((live.shape[0], COLS), ACC))
    for first in range(tl.zeros_like(begin), length, COLS):
        cols, mask = body(first, live, head, length, COLS, False)
        x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols - head[:, None], mask, ACC, CAST, "")
        top, total = extend(OP, top, total, x[:, None, :], y[:, None, :])
    whole_top, whole_total = merge_all(OP, top, total, tl.full(top.shape, 1, tl.int1))
    whole_top, whole_total = settle(OP, whole_top, whole_total, CAST)
    for first in range(begin, begin + BLOCK_COLS, COLS):
        cols, mask = body(first, live, head, length, COLS, PEEL)
        x, y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask, ACC, CAST, "")
        write_elements(OP, out_ptr, out_at, out_col, cols, mask, x, y, whole_top, whole_total, "")
    if PEEL:
        end_cols, end_mask = ends(live & (begin == 0), head, length)
        end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")
        write_elements(OP, out_ptr, out_at, out_col, end_cols, end_mask, end_x, end_y, whole_top, whole_total, "")


@triton.jit
def _part_cols(live, head, left, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr, PEEL: tl.constexpr, OVERLAP: tl.constexpr):
    """A part's columns from its own start, in 64 bits: each then costs one instruction to address."""
    cols, mask = body(0, live, head, left, BLOCK_COLS, PEEL)
    if LANES > 0:
        cols = tl.arange(0, BLOCK_COLS // LANES)[None, :, None] * LANES + tl.arange(0, LANES)[None, None, :]
    if OVERLAP:
        mask = tl.full(cols.shape, 1, tl.int1)
    return cols.to(tl.int64), mask


@triton.jit(do_not_specialize=[*COUNTS, "lead", "ring", "polls"])
def pipelined(
    x_ptr, y_ptr, out_ptr, pairs_ptr, tiles, splits, steps, rows, middles, inners, length,
    x_outer, x_middle, x_inner, x_col, y_outer, y_middle, y_inner, y_col,
    out_outer, out_middle, out_inner, out_col, lead, ring, polls,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC: tl.constexpr, CAST: tl.constexpr,
    WIDE: tl.constexpr, RUNS: tl.constexpr, PEEL: tl.constexpr, UNIT: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
    SLICES: tl.constexpr, ALONE_COLS: tl.constexpr, EVICT: tl.constexpr, CHAINED: tl.constexpr,
):
    """The second pass follows `steps` parts behind the first, and so reads from the cache.

    A row has `splits` parts of one tile each. Even programs summarise a part, and odd ones finish
    one. With no SLICES, each of those merges the parts' pairs for itself. A tile of many rows has
    too many pairs for that: SLICES odd programs, `lead` parts behind the first pass, each merge
    some of its rows, and its parts' places then serve the tile `ring` further on.

    `pairs` ends with a counter for each tile, of the parts and then the slices that are done.
    Programs wait for those before them, but CUDA does not promise that these have started. So a
    wait ends after `polls` looks: a summary or a merge is then left undone, and a program that
    is to finish a part first reads its whole rows itself. Only the speed depends on the order.

    With OVERLAP, the last tile along each axis steps back until it is whole, and none has a mask.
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
            if _reaches(counters + due, splits, polls):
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
            out_outer, out_middle, out_inner, OP, REDUCES, RUNS, PEEL, UNIT, BLOCK_ROWS, OVERLAP,
        )
        begin = split * BLOCK_COLS
        if OVERLAP:
            begin = tl.minimum(begin, length - BLOCK_COLS)
        x_part, y_part = x_at + begin * x_col, y_at + begin * y_col
        if finishes:
            cols, mask = _part_cols(live, head, length - begin, BLOCK_COLS, 0, PEEL, OVERLAP)
            x, y = read(OP, x_ptr, x_part, x_col, y_ptr, y_part, y_col, cols, mask, ACC, CAST, EVICT)
            if PEEL:
                end_cols, end_mask = ends(live & (split == 0), head, length)
                end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")
            if _reaches(counters + tile, splits + SLICES, polls):
                if SLICES > 0:
                    top, total = fetch(pairs_ptr, tile, BLOCK_ROWS, ".cg")
                else:
                    top, total = gather(OP, pairs_ptr, tiles + tile * splits, slots, splits, BLOCK_ROWS, BLOCK_SPLITS, ".cg")
                    top, total = settle(OP, top, total, CAST)
                write_elements(OP, out_ptr, out_at + begin * out_col, out_col, cols, mask, x, y, top, total, "evict_first")
                if PEEL:
                    write_elements(OP, out_ptr, out_at, out_col, end_cols, end_mask, end_x, end_y, top, total, "")
            else:
                _finish_alone(
                    OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, out_ptr, out_at, out_col, live, head, length, begin,
                    ACC, CAST, PEEL, BLOCK_COLS, ALONE_COLS,
                )
        else:
            first_cols, first_mask = _part_cols(live, head, length - begin, BLOCK_COLS, LANES, PEEL, OVERLAP)
            first_x, first_y = read(
                OP, x_ptr, x_part[:, None] if LANES > 0 else x_part, x_col, y_ptr, y_part[:, None] if LANES > 0 else y_part,
                y_col, first_cols, first_mask, ACC, CAST, "evict_last" if EVICT != "" else "",
            )
            if PEEL:
                end_cols, end_mask = ends(live & (split == 0), head, length)
                end_x, end_y = read(OP, x_ptr, x_at, x_col, y_ptr, y_at, y_col, end_cols, end_mask, ACC, CAST, "")
            has_place = tile >= 0
            if (tile >= ring) if SLICES > 0 else False:
                has_place = _reaches(counters + tile - ring, splits + SLICES, polls)
            if (begin < split * BLOCK_COLS) if OVERLAP else False:
                first_x, first_y = without(OP, first_x, first_y, first_cols.to(tl.int32) < (split * BLOCK_COLS - begin).to(tl.int32))
            part_top, part_total = summarise(OP, first_x, first_y)
            if LANES > 0:
                part_top, part_total = merge_all(OP, part_top, part_total, tl.full(part_top.shape, 1, tl.int1))
            if PEEL:
                part_top, part_total = extend(OP, part_top, part_total, end_x, end_y)
            if has_place:
                publish(pairs_ptr, tiles + tile % ring * splits + split, slots, part_top, part_total, BLOCK_ROWS)
                _count(counters + tile)

"""Where a tile lies in memory, and how it is read and written.

A tile is BLOCK_ROWS rows by some columns. A row is named by (outer, middle, inner), and each
tensor brings a stride for each of those and one for the columns.
"""

import triton
import triton.language as tl

from .formulas import (
    LOGSUMEXP_BACKWARD,
    PROD,
    SAFE_SOFTMAX,
    SOFTMAX_SUMMARY,
    element_result,
    lowest,
    row_result,
)

# The elements of the narrowest float that one 16-byte access moves.
VECTOR = tl.constexpr(8)
# How tiles take the rows that run along the inner axis: there is no other axis; a tile ends with
# its run; or it goes on into the next.
ONE_RUN, OWN_RUN, WRAPPED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def first_item(WIDE: tl.constexpr):
    item = tl.program_id(0)
    if WIDE:
        item = item.to(tl.int64)
    return item


@triton.jit
def items(first, count, LOOPS: tl.constexpr):
    """The end and step of a program's loop over `count` items.

    Without LOOPS it has one item. The loop is then compiled away, and with it the offsets that
    would be worked out ahead of it and kept in registers.
    """
    return count if LOOPS else first + 1, tl.num_programs(0) if LOOPS else 1


@triton.jit
def locate(
    tile, slots, rows, middles, inners,
    BLOCK_ROWS: tl.constexpr, RUNS: tl.constexpr, OVERLAP: tl.constexpr = False,
):  # fmt: skip
    """The rows at `slots` of a tile, and which exist.

    With OVERLAP the last tile steps back until all exist.
    """
    tiles_across = tl.cdiv(inners, BLOCK_ROWS)
    first = (tile % tiles_across if RUNS == OWN_RUN else tile) * BLOCK_ROWS
    count = rows if RUNS == WRAPPED else inners
    if OVERLAP:
        first = tl.minimum(first, count - BLOCK_ROWS)
    row = first + slots
    live = tl.full(row.shape, 1, tl.int1) if OVERLAP else row < count
    if RUNS == WRAPPED:
        rest, row = row // inners, row % inners
    else:
        rest = tile // tiles_across if RUNS == OWN_RUN else 0 * tile
    return rest // middles, rest % middles, row, live


@triton.jit
def start(outer, middle, inner, outer_stride, middle_stride, inner_stride, PEEL: tl.constexpr):
    """The offset of each row's body. With PEEL that is the row's first aligned element."""
    offset = outer * outer_stride + middle * middle_stride + inner * inner_stride
    head = tl.zeros_like(offset)
    if PEEL:
        aligned = (offset + (VECTOR - 1)) // VECTOR * VECTOR
        head = aligned - offset
        offset = aligned
    return offset, head


@triton.jit
def in_units(a, b, c, UNIT: tl.constexpr):
    """Multiples of UNIT, in a form that shows it. Of an argument, Triton notes only 16."""
    if UNIT > 1:
        a, b, c = a // UNIT * UNIT, b // UNIT * UNIT, c // UNIT * UNIT
    return a, b, c


@triton.jit
def starts(
    tile, rows, middles, inners, x_outer, x_middle, x_inner, y_outer, y_middle, y_inner,
    out_outer, out_middle, out_inner, OP: tl.constexpr, REDUCES: tl.constexpr,
    RUNS: tl.constexpr, PEEL: tl.constexpr, UNIT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    OVERLAP: tl.constexpr = False,
):  # fmt: skip
    """Which rows of a tile exist, the columns that PEEL takes off, and `start` in each tensor."""
    rows, inners, _ = in_units(rows, inners, inners, UNIT)
    x_outer, y_outer, out_outer = in_units(x_outer, y_outer, out_outer, UNIT)
    x_middle, y_middle, out_middle = in_units(x_middle, y_middle, out_middle, UNIT)
    slots = tl.arange(0, BLOCK_ROWS)
    outer, middle, inner, live = locate(
        tile, slots, rows, middles, inners, BLOCK_ROWS, RUNS, OVERLAP
    )
    # A tensor with one value a row has no body to align.
    peels_y: tl.constexpr = False if OP == LOGSUMEXP_BACKWARD else False if OP >= PROD else PEEL
    peels_out: tl.constexpr = False if REDUCES else PEEL
    x_at, head = start(outer, middle, inner, x_outer, x_middle, x_inner, PEEL)
    y_at, _y_head = start(outer, middle, inner, y_outer, y_middle, y_inner, peels_y)
    out_at, _out_head = start(outer, middle, inner, out_outer, out_middle, out_inner, peels_out)
    return live, head, x_at, y_at, out_at


@triton.jit
def body(first, live, head, length, BLOCK_COLS: tl.constexpr, PEEL: tl.constexpr):
    """The columns from `first` on, and their mask. PEEL keeps the mask whole across a vector."""
    cols = (first + tl.arange(0, BLOCK_COLS))[None, :]
    if PEEL:
        mask = live[:, None] & (cols < ((length - head) // VECTOR * VECTOR)[:, None])
    else:
        mask = live[:, None] & (cols < length)
    return cols, mask


@triton.jit
def whole(live, length, BLOCK_COLS: tl.constexpr):
    """`body` of strided rows that one thread holds, and that fill over half of the tile.

    Its columns are constants. In 64 bits, each costs one instruction to address, and not three.
    """
    cols = tl.arange(0, BLOCK_COLS)[None, :]
    return cols.to(tl.int64), live[:, None] & ((cols <= BLOCK_COLS // 2) | (cols < length))


@triton.jit
def folded(live, length, BLOCK_COLS: tl.constexpr, LANES: tl.constexpr):
    """Columns as (rows, depth, lanes): Triton 3.6 spreads threads over lanes, then over rows."""
    depth = tl.arange(0, BLOCK_COLS // LANES)[None, :, None]
    if LANES == 1:  # backwards, so that Triton sees no run of columns to spread threads over
        depth = BLOCK_COLS - 1 - depth
    cols = depth * LANES + tl.arange(0, LANES)[None, None, :]
    return cols, live[:, None, None] & (cols < length)


@triton.jit
def ends(live, head, length):
    """The few columns that PEEL leaves before and after the body, counted from its start."""
    slot = tl.arange(0, 2 * VECTOR)[None, :] - VECTOR
    cols = tl.where(slot < 0, slot, slot + ((length - head) // VECTOR * VECTOR)[:, None])
    return cols, live[:, None] & (cols >= -head[:, None]) & (cols < (length - head)[:, None])


@triton.jit
def convert(x, DTYPE: tl.constexpr):
    """A cast as aten makes it: to half precision by way of float32, to integers by int64."""
    if x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    if DTYPE == tl.int1:
        x = x != 0
    elif DTYPE == tl.float64:
        x = x.to(tl.float64)
    elif tl.zeros((1,), DTYPE).dtype.is_floating():  # Triton 3.2 hides a constant's methods
        x = x.to(tl.float32).to(DTYPE)
    else:
        x = x.to(tl.int64).to(DTYPE)
    return x


@triton.jit
def _read_first(
    OP: tl.constexpr, pointers, mask, ACC: tl.constexpr, CAST: tl.constexpr, EVICT: tl.constexpr
):
    """Values in the accumulator's type, cast first if asked; masked lanes change no result."""
    if CAST is not None:
        raw = tl.load(pointers, mask, other=0, eviction_policy=EVICT)
        x = convert(convert(raw, CAST), ACC)
        if OP == SAFE_SOFTMAX:
            became_masked = (x == float("-inf")) & (convert(raw, ACC) != float("-inf"))
            x = tl.where(became_masked, lowest(x), x)
        x = tl.where(mask, x, 1) if OP >= PROD else tl.where(mask, x, float("-inf"))
    elif OP <= SOFTMAX_SUMMARY:
        x = convert(tl.load(pointers, mask, other=float("-inf"), eviction_policy=EVICT), ACC)
    elif OP >= PROD:
        x = convert(tl.load(pointers, mask, other=1, eviction_policy=EVICT), ACC)
    else:
        x = convert(tl.load(pointers, mask, other=0, eviction_policy=EVICT), ACC)
    return x


@triton.jit
def read(
    OP: tl.constexpr, x_ptr, x_at, x_col, y_ptr, y_at, y_col, cols, mask,
    ACC: tl.constexpr, CAST: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """A tile of each input; `x` stands in for a missing `y`. An unused load is compiled away."""
    x = _read_first(OP, x_ptr + x_at[:, None] + cols * x_col, mask, ACC, CAST, EVICT)
    y = x
    if y_ptr is not None:
        y_ptrs = y_ptr + y_at[:, None] + cols * y_col
        y = convert(tl.load(y_ptrs, mask, other=0, eviction_policy=EVICT), ACC)
    return x, y


@triton.jit
def without(OP: tl.constexpr, x, y, dropped):
    """A tile in which the `dropped` elements change no result."""
    if OP <= SOFTMAX_SUMMARY:
        x = tl.where(dropped, float("-inf"), x)
    else:
        x = tl.where(dropped, 1 if OP >= PROD else 0, x)
    return x, tl.where(dropped, 0, y)


@triton.jit
def write_elements(
    OP: tl.constexpr, out_ptr, out_at, out_col, cols, mask, x, y, top, total, EVICT: tl.constexpr
):
    result = convert(element_result(OP, x, y, top, total), out_ptr.dtype.element_ty)
    tl.store(out_ptr + out_at[:, None] + cols * out_col, result, mask, eviction_policy=EVICT)


@triton.jit
def write_rows(OP: tl.constexpr, out_ptr, out_at, live, top, total):
    tl.store(out_ptr + out_at, convert(row_result(OP, top, total), out_ptr.dtype.element_ty), live)

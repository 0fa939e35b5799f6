"""The kernel for rows that are the columns of small contiguous matrices, on NVIDIA.

A *slab* is one such matrix, of shape (`n_cols`, `n_inner`). Each of its columns is one of the op's
rows, so its own rows are called *lines*. If it is small, a tile of rows makes short and scattered
accesses. A program therefore loads a *group* of whole slabs as one array, in vectors, and gathers a
tile of rows from that array through shared memory. With two slabs of shape (2, 3):

    element   0  1  2  3  4  5 | 6  7  8  9 10 11
    row       0  1  2  0  1  2 | 3  4  5  3  4  5

Each element then gathers the statistics of its row, and the results are stored as one array too.
A reduction's results must lie in the order of the rows. `formulas` says what `x`, `y`, `row_max`
and `acc` are for each OP.
"""

import triton
import triton.language as tl

from .chaining import wait_for_previous_launch
from .exchange import as_word, from_word
from .formulas import element_result, finalise_stats, tile_stats
from .schedules import gather
from .tiles import convert, drop_elements, store_rows

# fmt: off


@triton.jit
def _divided(n, magic):
    """Return `n // d` in two instructions. `small_slab_plans.magic_number` makes `magic` from `d`."""
    return (n * (magic >> 5)) >> (magic & 31)


@triton.jit
def _stats_of_group(OP: tl.constexpr, x, y, rows_here, n_inner, n_cols, inner_magic, SWIZZLE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return the statistics of the `rows_here` rows in a group, whose elements are `x` and `y`.

    `n_cols` is more than half of BLOCK_N. With SWIZZLE, each slab takes the lines of either half in
    its own order. Slabs of a multiple of 32 bytes would otherwise read the same shared memory banks.
    """
    slots = tl.arange(0, BLOCK_N * BLOCK_M)
    row = tl.minimum(slots % BLOCK_M, rows_here - 1)
    slab = _divided(row, inner_magic)
    line = slots // BLOCK_M
    if SWIZZLE:
        line ^= slab & (BLOCK_N // 2 - 1)
    index = row + slab * (n_cols - 1) * n_inner + line * n_inner
    x, y = convert(gather(x, index), tl.float32), convert(gather(y, index), tl.float32)
    x, y = drop_elements(OP, x, y, (slots >= BLOCK_N // 2 * BLOCK_M) & (line >= n_cols))
    # In a tile of this shape, Triton spreads the threads over the rows, and few of them share one.
    row_max, acc = tile_stats(OP, tl.reshape(x, (1, BLOCK_N, BLOCK_M)), tl.reshape(y, (1, BLOCK_N, BLOCK_M)))
    return finalise_stats(OP, tl.reshape(row_max, (BLOCK_M,)), tl.reshape(acc, (BLOCK_M,)), None)


@triton.jit
def _group(
    OP: tl.constexpr, x_ptr, y_ptr, out_ptr, first_row, rows_here, n_inner, n_cols, inner_magic, slab_magic,
    REDUCES: tl.constexpr, DIVISOR: tl.constexpr, SWIZZLE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    """Compute and store the results of a group. DIVISOR divides its start and its size."""
    start, size = first_row * n_cols // DIVISOR * DIVISOR, rows_here * n_cols // DIVISOR * DIVISOR
    offs = tl.arange(0, BLOCK_M * BLOCK_N)
    x = tl.load(x_ptr + start + offs, offs < size)
    y = x
    if y_ptr is not None:
        y = tl.load(y_ptr + start + offs, offs < size)
    row_max, acc = _stats_of_group(OP, x, y, rows_here, n_inner, n_cols, inner_magic, SWIZZLE, BLOCK_M, BLOCK_N)
    if REDUCES:
        offs_m = tl.arange(0, BLOCK_M)
        store_rows(OP, out_ptr + first_row, offs_m, offs_m < rows_here, row_max, acc)
    else:
        # Vectors past the group's end stand in for its last one, so that each finds a row.
        element = tl.minimum(offs // DIVISOR * DIVISOR, size - DIVISOR) + offs % DIVISOR
        row = element + (_divided(element, slab_magic) - _divided(element, inner_magic)) * n_inner
        row_max, acc = from_word(gather(as_word(OP, row_max, acc), row))
        result = element_result(OP, convert(x, tl.float32)[:, None], convert(y, tl.float32)[:, None], row_max, acc)
        tl.store(out_ptr + start + offs, tl.reshape(convert(result, out_ptr.dtype.element_ty), offs.shape), offs < size)


@triton.jit(do_not_specialize=["n_rows", "group_rows", "n_inner", "n_cols", "inner_magic", "slab_magic"])
def in_groups(
    x_ptr, y_ptr, out_ptr, stats_ptr, n_rows, group_rows, n_inner, n_cols, inner_magic, slab_magic,
    OP: tl.constexpr, REDUCES: tl.constexpr, DIVISOR: tl.constexpr, RAGGED_END: tl.constexpr, SWIZZLE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
):
    """Give each program a group of slabs with `group_rows` rows in all, which is at most BLOCK_M.

    DIVISOR divides the size of a whole group. With RAGGED_END it does not divide that of the last
    one, which is then moved element by element. The magic numbers let `_divided` divide by `n_inner`
    and by a slab's size.
    """
    wait_for_previous_launch(CHAINED)
    first_row = tl.program_id(0).to(tl.int64) * group_rows
    rows_here = tl.minimum(n_rows - first_row, group_rows).to(tl.int32)
    if rows_here < group_rows if RAGGED_END else False:
        _group(OP, x_ptr, y_ptr, out_ptr, first_row, rows_here, n_inner, n_cols, inner_magic, slab_magic, REDUCES, 1, SWIZZLE, BLOCK_M, BLOCK_N)
    else:
        _group(OP, x_ptr, y_ptr, out_ptr, first_row, rows_here, n_inner, n_cols, inner_magic, slab_magic, REDUCES, DIVISOR, SWIZZLE, BLOCK_M, BLOCK_N)

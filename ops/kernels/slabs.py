"""The kernels for rows that are the columns of contiguous matrices, on NVIDIA.

A *slab* is one such matrix, of `slab_size` elements with `n_inner` rows interleaved in it. If
`n_inner` is small, a tile of rows is narrow and often unaligned. These kernels therefore treat a
slab as a flat array, which they read in vectors. They fold its aligned *body* into lines whose
length, the *period*, is a multiple of `n_inner`, so that each *position* in a line always meets the
same row. With 3 rows and a period of 12:

    position   0  1  2  3  4  5  6  7  8  9 10 11
    row        0  1  2  0  1  2  0  1  2  0  1  2

A tile is BLOCK_P positions by BLOCK_N lines. The body starts and ends at multiples of ALIGN
elements, and the few elements outside it are the slab's edges. The first edge has `n_head`
elements, and the body `n_body`. A program holds each row's statistics in an *entry* of a vector.
Entries are numbered from the body's start, so entry 0 is that of row `n_head % n_inner`.

`schedules` explains the other arguments, of which `n_tiles` is here the number of slabs. `formulas`
says what the inputs `x` and `y`, and a row's two statistics `row_max` and `acc`, are for each op.
"""

import triton
import triton.language as tl

from .chaining import allow_next_launch, wait_for_previous_launch
from .formulas import empty_stats, update_stats
from .schedules import gather
from .stats import merge_lanes, store_stats
from .tiles import get_pid, load_tile, store_elements, store_rows

ALIGN = tl.constexpr(32)
_SIZES = ["n_tiles", "n_splits", "n_steps", "n_inner", "slab_size"]

# fmt: off


@triton.jit
def slab_body(slab, slab_size):
    """Return the offset of a slab's body, the number of elements before it, and its length."""
    start = slab * slab_size
    body = (start + ALIGN - 1) // ALIGN * ALIGN
    n_head = body - start
    return body, n_head, (slab_size - n_head) // ALIGN * ALIGN


@triton.jit
def _lines(offs_p, period, block, n_body, BLOCK_N: tl.constexpr):
    """Return the indices of the BLOCK_N lines in block number `block`, and the tile's mask."""
    offs_n = (block * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    return offs_n, offs_p[:, None] + offs_n * period < n_body


@triton.jit
def _edges(slab_size, n_head, n_body):
    """Return the offsets of a slab's edges from its body, and their mask."""
    offs = tl.arange(0, 2 * ALIGN) - ALIGN
    offs = tl.where(offs < 0, offs, offs + n_body)
    return offs, (offs >= -n_head) & (offs < slab_size - n_head)


@triton.jit
def edges_of_entries(entries, is_entry, n_entries, n_head, n_body, slab_size, BLOCK_M: tl.constexpr):
    """Return the offsets from the body of each entry's elements in the slab's edges, and their mask.

    Entry `i` takes the offsets that equal `i` modulo `n_entries`, which is more than BLOCK_M / 2.
    """
    each_side: tl.constexpr = (2 * ALIGN + BLOCK_M - 1) // BLOCK_M
    slots = tl.arange(0, 2 * each_side)[None, :] - each_side
    first_in_tail = n_body + (entries + n_entries - n_body % n_entries) % n_entries
    offs = tl.where(slots < 0, entries[:, None], first_in_tail[:, None]) + slots * n_entries
    return offs, is_entry[:, None] & (offs >= -n_head) & (offs < slab_size - n_head)


@triton.jit
def merge_positions(OP: tl.constexpr, maxes, accs, n_inner, period, BLOCK_M: tl.constexpr):
    """Merge the statistics of a line's `period` positions into an entry for each row.

    Each `n_inner` positions are padded to BLOCK_M slots, which at most doubles their number. The
    entries from `n_inner` on mean nothing.
    """
    slots = tl.arange(0, 2 * accs.shape[0])
    positions = slots // BLOCK_M * n_inner + slots % BLOCK_M
    index = tl.minimum(positions, accs.shape[0] - 1)
    return merge_lanes(OP, gather(maxes, index), gather(accs, index), positions < period, BLOCK_M)


@triton.jit(do_not_specialize=[*_SIZES, "period", "stride_o_outer", "stride_o_inner"])
def flat_stats(
    x_ptr, y_ptr, out_ptr, stats_ptr, n_tiles, n_splits, n_steps, n_inner, period, slab_size, stride_o_outer, stride_o_inner,
    OP: tl.constexpr, REDUCES: tl.constexpr, CAST_DTYPE: tl.constexpr, USE_INT64: tl.constexpr, DIVISOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, EVICT: tl.constexpr, CHAINED: tl.constexpr,
):
    """Make the first pass over slabs. The period is a multiple of DIVISOR, and at most BLOCK_P.

    A program loads `n_steps` tiles. If `stats_ptr` is given, those are every `n_splits`-th tile of a
    slab, and it stores its statistics for `splits.merged`. Otherwise it reduces the whole slab, and
    stores the results. BLOCK_M is `n_inner` rounded up to a power of two.
    """
    wait_for_previous_launch(CHAINED)
    pid = get_pid(USE_INT64)
    slab, split, turns = pid, 0 * pid, 1
    if stats_ptr is not None:
        allow_next_launch(CHAINED)
        slab, split, turns = pid // n_splits, pid % n_splits, n_splits
    body, n_head, n_body = slab_body(slab, slab_size)
    period = period // DIVISOR * DIVISOR
    offs_p = tl.arange(0, BLOCK_P)
    maxes, accs = empty_stats(OP, tl.zeros((BLOCK_P,), tl.float32))
    for step in range(n_steps):
        offs_n, mask = _lines(offs_p, period, step * turns + split, n_body, BLOCK_N)
        mask &= (offs_p < period)[:, None]
        x, y = load_tile(OP, x_ptr, body + offs_p, period, y_ptr, body + offs_p, period, offs_n, mask, tl.float32, CAST_DTYPE, EVICT if REDUCES else "")
        maxes, accs = update_stats(OP, maxes, accs, x, y)

    entries = tl.arange(0, BLOCK_M)
    is_entry = entries < n_inner
    offs_edge, mask_edge = edges_of_entries(entries, is_entry & (split == 0), n_inner, n_head, n_body, slab_size, BLOCK_M)
    x_edge, y_edge = load_tile(OP, x_ptr, body + 0 * entries, 1, y_ptr, body + 0 * entries, 1, offs_edge, mask_edge, tl.float32, CAST_DTYPE, "")
    row_max, acc = merge_positions(OP, maxes, accs, n_inner, period, BLOCK_M)
    row_max, acc = update_stats(OP, row_max, acc, x_edge, y_edge)
    row = (entries + n_head) % n_inner
    if stats_ptr is None:
        store_rows(OP, out_ptr, slab * stride_o_outer + row * stride_o_inner, is_entry, row_max, acc)
    else:  # The scratch buffer starts with room for the merged statistics of `n_tiles` slabs.
        store_stats(stats_ptr, n_tiles + pid, row, row_max, acc, BLOCK_M, is_entry)


@triton.jit
def _write_flat(
    OP: tl.constexpr, x_ptr, y_ptr, out_ptr, slab_stats_ptr, body, offs_p, period, offs_n, mask, n_head, n_inner,
    CAST_DTYPE: tl.constexpr, BLOCK_M: tl.constexpr, EVICT: tl.constexpr,
):
    """Compute and store a tile's results, with the statistics of the row at each position."""
    x, y = load_tile(OP, x_ptr, body + offs_p, period, y_ptr, body + offs_p, period, offs_n, mask, tl.float32, CAST_DTYPE, EVICT)
    # A slab's statistics are BLOCK_M values of `row_max`, and then BLOCK_M values of `acc`.
    max_ptrs = slab_stats_ptr + tl.maximum(offs_p + n_head, 0) % n_inner
    store_elements(OP, out_ptr, body + offs_p, period, offs_n, mask, x, y, tl.load(max_ptrs), tl.load(max_ptrs + BLOCK_M), EVICT)


@triton.jit(do_not_specialize=_SIZES)
def flat_finished(
    x_ptr, y_ptr, out_ptr, stats_ptr, n_tiles, n_inner, slab_size,
    OP: tl.constexpr, CAST_DTYPE: tl.constexpr, USE_INT64: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, EVICT: tl.constexpr, CHAINED: tl.constexpr,
):
    """Make the second pass after `flat_stats`, with a period that is `n_inner` tiles wide.

    Program 0 writes the last tile, which may still be cached.
    """
    wait_for_previous_launch(CHAINED)
    item = tl.num_programs(0) - 1 - get_pid(USE_INT64)
    # `strip` says which BLOCK_P positions of a line the tile covers, and `block` which lines.
    strip, slab, block = item % n_inner, item // n_inner % n_tiles, item // n_inner // n_tiles
    body, n_head, n_body = slab_body(slab, slab_size)
    period = n_inner * BLOCK_P
    offs_p = strip * BLOCK_P + tl.arange(0, BLOCK_P)
    offs_n, mask = _lines(offs_p, period, block, n_body, BLOCK_N)
    stats_ptr += slab * (2 * BLOCK_M)
    _write_flat(OP, x_ptr, y_ptr, out_ptr, stats_ptr, body, offs_p, period, offs_n, mask, n_head, n_inner, CAST_DTYPE, BLOCK_M, EVICT)
    if (strip == 0) & (block == 0):
        offs_edge, mask_edge = _edges(slab_size, n_head, n_body)
        _write_flat(OP, x_ptr, y_ptr, out_ptr, stats_ptr, body, offs_edge, 0, tl.zeros((1, 1), tl.int32), mask_edge[:, None], n_head, n_inner, CAST_DTYPE, BLOCK_M, "")

"""The kernels for rows that are the columns of contiguous matrices, on NVIDIA.

A *slab* is one such matrix, of `slab_size` elements with `n_inner` rows interleaved in it. If
`n_inner` is small, a tile of rows is narrow and often unaligned. These kernels therefore treat a
slab as a flat array, which they read in vectors. They fold its aligned *body* into lines whose
length, the *period*, is a multiple of `n_inner`, so that each *position* in a line always meets the
same row. With 3 rows and a period of 12:

    position   0  1  2  3  4  5  6  7  8  9 10 11
    row        0  1  2  0  1  2  0  1  2  0  1  2

A tile is BLOCK_P positions by BLOCK_N lines. The body starts and ends at multiples of ALIGN
elements, and the few elements outside it are the slab's edges. `schedules` explains the other
arguments, of which `n_tiles` is here the number of slabs. `formulas` says what the inputs `x` and
`y`, and a row's two statistics `row_max` and `acc`, are for each op.
"""

import triton
import triton.language as tl

from .chaining import allow_next_launch, wait_for_previous_launch
from .formulas import empty_stats, reduce_stats, update_stats
from .schedules import gather
from .stats import store_stats
from .tiles import get_pid, load_tile, store_elements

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


@triton.jit(do_not_specialize=_SIZES)
def flat_stats(
    x_ptr, y_ptr, out_ptr, stats_ptr, n_tiles, n_splits, n_steps, n_inner, slab_size,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC_DTYPE: tl.constexpr, CAST_DTYPE: tl.constexpr, USE_INT64: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, EVICT: tl.constexpr, CHAINED: tl.constexpr,
):
    """Make the first pass over slabs of a few long rows, for `splits.merged` to merge.

    The period is `n_inner` tiles wide. `n_splits`, a multiple of `n_inner`, programs share a slab.
    Each loops over `n_steps` tiles at the same positions, and then merges the positions of each row.
    BLOCK_M is `n_inner` rounded up to a power of two.
    """
    wait_for_previous_launch(CHAINED)
    allow_next_launch(CHAINED)
    pid = get_pid(USE_INT64)
    slab, split = pid // n_splits, pid % n_splits
    body, n_head, n_body = slab_body(slab, slab_size)
    period = n_inner * BLOCK_P
    start_p = split % n_inner * BLOCK_P
    offs_p = start_p + tl.arange(0, BLOCK_P)
    lane_max, lane_acc = empty_stats(OP, tl.zeros((BLOCK_P,), ACC_DTYPE))
    for step in range(n_steps):
        offs_n, mask = _lines(offs_p, period, step * (n_splits // n_inner) + split // n_inner, n_body, BLOCK_N)
        x, y = load_tile(OP, x_ptr, body + offs_p, period, y_ptr, body + offs_p, period, offs_n, mask, ACC_DTYPE, CAST_DTYPE, EVICT if REDUCES else "")
        lane_max, lane_acc = update_stats(OP, lane_max, lane_acc, x, y)

    # A lane is one of this program's positions. Gather each row's lanes, which are `n_inner` apart.
    offs_m = tl.arange(0, BLOCK_M)
    first_lane = (offs_m + n_inner - (n_head + start_p) % n_inner) % n_inner
    lanes = (first_lane[:, None] + tl.arange(0, 2 * BLOCK_P // BLOCK_M)[None, :] * n_inner).to(tl.int32)
    index = tl.reshape(tl.minimum(lanes, BLOCK_P - 1), (2 * BLOCK_P,))
    maxes = tl.reshape(gather(lane_max, index), lanes.shape)
    accs = tl.reshape(gather(lane_acc, index), lanes.shape)
    row_max, acc = reduce_stats(OP, maxes, accs, lanes < BLOCK_P)
    if split == 0:
        offs_edge, mask_edge = _edges(slab_size, n_head, n_body)
        in_row = mask_edge[None, :] & ((offs_edge + n_head)[None, :] % n_inner == offs_m[:, None])
        x_edge, y_edge = load_tile(OP, x_ptr, body + 0 * offs_m, 1, y_ptr, body + 0 * offs_m, 1, offs_edge[None, :], in_row, ACC_DTYPE, CAST_DTYPE, "")
        row_max, acc = update_stats(OP, row_max, acc, x_edge, y_edge)
    # The first `n_tiles` entries of the scratch buffer are kept for the merged statistics.
    store_stats(stats_ptr, n_tiles + pid, offs_m, row_max, acc, BLOCK_M)


@triton.jit
def _write_flat(
    OP: tl.constexpr, x_ptr, y_ptr, out_ptr, slab_stats_ptr, body, offs_p, period, offs_n, mask, n_head, n_inner,
    ACC_DTYPE: tl.constexpr, CAST_DTYPE: tl.constexpr, BLOCK_M: tl.constexpr, EVICT: tl.constexpr,
):
    """Compute and store a tile's results, with the statistics of the row at each position."""
    x, y = load_tile(OP, x_ptr, body + offs_p, period, y_ptr, body + offs_p, period, offs_n, mask, ACC_DTYPE, CAST_DTYPE, EVICT)
    # A slab's entry holds BLOCK_M values of `row_max`, and then BLOCK_M values of `acc`.
    max_ptrs = slab_stats_ptr + tl.maximum(offs_p + n_head, 0) % n_inner
    store_elements(OP, out_ptr, body + offs_p, period, offs_n, mask, x, y, tl.load(max_ptrs), tl.load(max_ptrs + BLOCK_M), EVICT)


@triton.jit(do_not_specialize=_SIZES)
def flat_finished(
    x_ptr, y_ptr, out_ptr, stats_ptr, n_tiles, n_inner, slab_size,
    OP: tl.constexpr, ACC_DTYPE: tl.constexpr, CAST_DTYPE: tl.constexpr, USE_INT64: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, EVICT: tl.constexpr, CHAINED: tl.constexpr,
):
    """Make the second pass after `flat_stats`. Program 0 writes the last tile, which may be cached."""
    wait_for_previous_launch(CHAINED)
    item = tl.num_programs(0) - 1 - get_pid(USE_INT64)
    # `strip` says which BLOCK_P positions of a line the tile covers, and `block` which lines.
    strip, slab, block = item % n_inner, item // n_inner % n_tiles, item // n_inner // n_tiles
    body, n_head, n_body = slab_body(slab, slab_size)
    period = n_inner * BLOCK_P
    offs_p = strip * BLOCK_P + tl.arange(0, BLOCK_P)
    offs_n, mask = _lines(offs_p, period, block, n_body, BLOCK_N)
    stats_ptr += slab * (2 * BLOCK_M)
    _write_flat(OP, x_ptr, y_ptr, out_ptr, stats_ptr, body, offs_p, period, offs_n, mask, n_head, n_inner, ACC_DTYPE, CAST_DTYPE, BLOCK_M, EVICT)
    if (strip == 0) & (block == 0):
        offs_edge, mask_edge = _edges(slab_size, n_head, n_body)
        _write_flat(OP, x_ptr, y_ptr, out_ptr, stats_ptr, body, offs_edge, 0, tl.zeros((1, 1), tl.int32), mask_edge[:, None], n_head, n_inner, ACC_DTYPE, CAST_DTYPE, BLOCK_M, "")

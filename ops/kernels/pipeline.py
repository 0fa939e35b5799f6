"""Both passes over many long rows in one launch, on NVIDIA.

The second pass follows a few megabytes behind the first, so it reads from L2 and the input comes
from memory only once. This is what "pipelined" means in this package; it is unrelated to Triton's
`num_stages`. The first pass reduces each row to its statistics, `row_max` and `acc` (see
`formulas`). `schedules` explains the arguments that are not explained here.

Only a backward op has `y`, which is the softmax's output or the reduction's gradient. With PEEL, a
row's unaligned ends are its *edges*, and `n_head` is the length of the first.
"""

import triton
import triton.language as tl

from .chaining import allow_next_launch, wait_for_previous_launch
from .formulas import empty_stats, finalise_stats, reduce_stats, tile_stats, update_stats
from .stats import load_merged_stats, load_stats, store_stats
from .tiles import (
    body_cols,
    drop_elements,
    edge_cols,
    get_pid,
    hint_multiples,
    load_tile,
    store_elements,
    tile_offsets,
)

# fmt: off


@triton.jit(do_not_specialize=["counters_start", "n_counters"])
def cleared(x_ptr, y_ptr, out_ptr, stats_ptr, counters_start, n_counters, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """Zero the scratch elements that `pipelined` or `strips` polls. A program zeroes BLOCK."""
    wait_for_previous_launch(CHAINED)
    allow_next_launch(CHAINED)
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    counter_ptrs = stats_ptr + counters_start + offs
    tl.store(counter_ptrs, 0, mask=offs < n_counters)


@triton.jit
def _wait_for_count(counter_ptr, target, polls_left):
    """Poll a counter at most `polls_left` times, and return whether it reached `target`."""
    count = 0.0
    while (count < target) & (polls_left > 0):
        count = tl.atomic_add(counter_ptr, 0.0, sem="acquire").to(tl.float32)
        polls_left -= 1
    return count >= target


@triton.jit
def _increment(counter_ptr):
    """Add one to a counter, after making all of this program's writes visible."""
    tl.debug_barrier()
    tl.atomic_add(counter_ptr, 1.0, sem="release")


@triton.jit
def _finish_alone(
    OP: tl.constexpr, x_ptr, offs_x, stride_xn, y_ptr, offs_y, stride_yn, out_ptr, offs_out, stride_on,
    mask_m, n_head, n_cols, start_n,
    ACC_DTYPE: tl.constexpr, CAST_DTYPE: tl.constexpr, PEEL: tl.constexpr, BLOCK_N: tl.constexpr, STEP_N: tl.constexpr,
):
    """Write the block that starts at column `start_n`, after reducing its whole rows in this program.

    This is the fallback for a wait that timed out. It takes only STEP_N columns at a time, which is
    slow but adds few registers to the kernel.
    """
    lane_max, lane_acc = empty_stats(OP, tl.zeros((mask_m.shape[0], STEP_N), ACC_DTYPE))
    for start in range(tl.zeros_like(start_n), n_cols, STEP_N):
        offs_n, mask = body_cols(start, mask_m, n_head, n_cols, STEP_N, False)
        x, y = load_tile(
            OP, x_ptr, offs_x, stride_xn, y_ptr, offs_y, stride_yn, offs_n - n_head[:, None], mask,
            ACC_DTYPE, CAST_DTYPE, "",
        )
        lane_max, lane_acc = update_stats(OP, lane_max, lane_acc, x[:, None, :], y[:, None, :])
    row_max, acc = reduce_stats(OP, lane_max, lane_acc, tl.full(lane_max.shape, 1, tl.int1))
    row_max, acc = finalise_stats(OP, row_max, acc, CAST_DTYPE)
    for start in range(start_n, start_n + BLOCK_N, STEP_N):
        offs_n, mask = body_cols(start, mask_m, n_head, n_cols, STEP_N, PEEL)
        x, y = load_tile(OP, x_ptr, offs_x, stride_xn, y_ptr, offs_y, stride_yn, offs_n, mask, ACC_DTYPE, CAST_DTYPE, "")
        store_elements(OP, out_ptr, offs_out, stride_on, offs_n, mask, x, y, row_max, acc, "")
    if PEEL:
        offs_edge, mask_edge = edge_cols(mask_m & (start_n == 0), n_head, n_cols)
        x_edge, y_edge = load_tile(
            OP, x_ptr, offs_x, stride_xn, y_ptr, offs_y, stride_yn, offs_edge, mask_edge,
            ACC_DTYPE, CAST_DTYPE, "",
        )
        store_elements(OP, out_ptr, offs_out, stride_on, offs_edge, mask_edge, x_edge, y_edge, row_max, acc, "")


@triton.jit
def _block_cols(mask_m, n_head, cols_left, BLOCK_N: tl.constexpr, LANES: tl.constexpr, PEEL: tl.constexpr, OVERLAP: tl.constexpr):
    """Return a block's column indices, counted from its own start, and its mask.

    `cols_left` is the number of columns from the block's start to the row's end. With OVERLAP every
    block is full, so the mask is all true. The indices are int64, because each then costs one
    instruction to address.
    """
    offs_n, mask = body_cols(0, mask_m, n_head, cols_left, BLOCK_N, PEEL)
    if LANES > 0:
        offs_n = tl.arange(0, BLOCK_N // LANES)[None, :, None] * LANES + tl.arange(0, LANES)[None, None, :]
    if OVERLAP:
        mask = tl.full(offs_n.shape, 1, tl.int1)
    return offs_n.to(tl.int64), mask


@triton.jit(do_not_specialize=["n_tiles", "n_splits", "write_lag", "merge_lag", "ring_size", "max_polls"])
def pipelined(
    x_ptr, y_ptr, out_ptr, stats_ptr, n_tiles, n_splits, write_lag, n_rows, n_middle, n_inner, n_cols,
    stride_x_outer, stride_x_middle, stride_x_inner, stride_xn,
    stride_y_outer, stride_y_middle, stride_y_inner, stride_yn,
    stride_o_outer, stride_o_middle, stride_o_inner, stride_on,
    merge_lag, ring_size, max_polls,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC_DTYPE: tl.constexpr, CAST_DTYPE: tl.constexpr,
    USE_INT64: tl.constexpr, ROW_TILING: tl.constexpr, PEEL: tl.constexpr, DIVISOR: tl.constexpr,
    OVERLAP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LANES: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, SLICES: tl.constexpr, FALLBACK_N: tl.constexpr, EVICT: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Make both passes in one launch: a program reduces, or writes, one block of BLOCK_M by BLOCK_N.

    A tile of rows has `n_splits` blocks, and blocks are numbered tile by tile. Program 2i stores the
    statistics of block i. Program 2i + 1 writes the result of block i - write_lag. With a lag of 3:

        program   0   1   2   3   4   5   6   7   8   9
        reduces   0       1       2       3       4
        writes        -       -       -       0       1

    If SLICES is 0, each writer merges the statistics of its tile's blocks for itself. A tile of many
    rows has too many statistics for that. SLICES odd programs, `merge_lag` blocks behind the first
    pass, then each merge a slice of its rows, and the blocks' entries in the scratch buffer are
    reused by the tile that comes `ring_size` tiles later.

    The scratch buffer ends with a counter for each tile, which counts its finished blocks and then
    its finished slices. A program waits for programs with lower ids, but CUDA does not promise that
    those have started. So it polls at most `max_polls` times. After that, a program that was to
    store or merge statistics skips its work, and a writer reduces its whole rows itself. The order
    in which programs start therefore decides the speed, but not whether the result is right.

    With OVERLAP, the last block along each axis is moved back until it is full, so none needs a mask.
    A writer that reduces its rows itself takes FALLBACK_N columns at a time.
    """
    wait_for_previous_launch(CHAINED)
    stride_xn, stride_yn, stride_on = hint_multiples(stride_xn, stride_yn, stride_on, DIVISOR)
    pid = get_pid(USE_INT64)
    is_writer = pid % 2 == 1
    n_blocks = n_tiles * n_splits
    counters_ptr = stats_ptr + (n_tiles + ring_size * n_splits) * (2 * BLOCK_M)
    if SLICES > 0:
        merge_id = pid // 2 - merge_lag
        if is_writer & (merge_id >= 0) & (merge_id < n_blocks) & (merge_id % n_splits < SLICES):
            merge_tile = merge_id // n_splits
            offs_slice = merge_id % n_splits * (BLOCK_M // SLICES) + tl.arange(0, BLOCK_M // SLICES)
            if _wait_for_count(counters_ptr + merge_tile, n_splits, max_polls):
                slice_max, slice_acc = load_merged_stats(
                    OP, stats_ptr, n_tiles + merge_tile % ring_size * n_splits, offs_slice, n_splits,
                    BLOCK_M, BLOCK_SPLITS, ".cg",
                )
                slice_max, slice_acc = finalise_stats(OP, slice_max, slice_acc, CAST_DTYPE)
                store_stats(stats_ptr, merge_tile, offs_slice, slice_max, slice_acc, BLOCK_M)
                _increment(counters_ptr + merge_tile)

    block = pid // 2 - tl.where(is_writer, write_lag, 0)
    if (block >= 0) & (block < n_blocks):
        tile = block // n_splits
        split = block % n_splits
        offs_m = tl.arange(0, BLOCK_M)
        mask_m, n_head, offs_x, offs_y, offs_out = tile_offsets(
            tile, n_rows, n_middle, n_inner, stride_x_outer, stride_x_middle, stride_x_inner,
            stride_y_outer, stride_y_middle, stride_y_inner, stride_o_outer, stride_o_middle, stride_o_inner,
            OP, REDUCES, ROW_TILING, PEEL, DIVISOR, BLOCK_M, OVERLAP,
        )
        start_n = split * BLOCK_N
        if OVERLAP:
            start_n = tl.minimum(start_n, n_cols - BLOCK_N)
        offs_x_block, offs_y_block = offs_x + start_n * stride_xn, offs_y + start_n * stride_yn
        if is_writer:
            offs_n, mask = _block_cols(mask_m, n_head, n_cols - start_n, BLOCK_N, 0, PEEL, OVERLAP)
            x, y = load_tile(
                OP, x_ptr, offs_x_block, stride_xn, y_ptr, offs_y_block, stride_yn, offs_n, mask,
                ACC_DTYPE, CAST_DTYPE, EVICT,
            )
            if PEEL:
                offs_edge, mask_edge = edge_cols(mask_m & (split == 0), n_head, n_cols)
                x_edge, y_edge = load_tile(
                    OP, x_ptr, offs_x, stride_xn, y_ptr, offs_y, stride_yn, offs_edge, mask_edge,
                    ACC_DTYPE, CAST_DTYPE, "",
                )
            if _wait_for_count(counters_ptr + tile, n_splits + SLICES, max_polls):
                if SLICES > 0:
                    row_max, acc = load_stats(stats_ptr, tile, BLOCK_M, ".cg")
                else:
                    row_max, acc = load_merged_stats(
                        OP, stats_ptr, n_tiles + tile * n_splits, offs_m, n_splits, BLOCK_M, BLOCK_SPLITS, ".cg"
                    )
                    row_max, acc = finalise_stats(OP, row_max, acc, CAST_DTYPE)
                store_elements(
                    OP, out_ptr, offs_out + start_n * stride_on, stride_on, offs_n, mask, x, y, row_max, acc, "evict_first"
                )
                if PEEL:
                    store_elements(OP, out_ptr, offs_out, stride_on, offs_edge, mask_edge, x_edge, y_edge, row_max, acc, "")
            else:
                _finish_alone(
                    OP, x_ptr, offs_x, stride_xn, y_ptr, offs_y, stride_yn, out_ptr, offs_out, stride_on,
                    mask_m, n_head, n_cols, start_n, ACC_DTYPE, CAST_DTYPE, PEEL, BLOCK_N, FALLBACK_N,
                )
        else:
            # These tensors may differ in shape from the writer's, so Triton needs other names for them.
            offs_block, mask_block = _block_cols(mask_m, n_head, n_cols - start_n, BLOCK_N, LANES, PEEL, OVERLAP)
            x_block, y_block = load_tile(
                OP, x_ptr, offs_x_block[:, None] if LANES > 0 else offs_x_block, stride_xn,
                y_ptr, offs_y_block[:, None] if LANES > 0 else offs_y_block, stride_yn, offs_block, mask_block,
                ACC_DTYPE, CAST_DTYPE, "evict_last" if EVICT != "" else "",
            )
            if PEEL:
                offs_edge, mask_edge = edge_cols(mask_m & (split == 0), n_head, n_cols)
                x_edge, y_edge = load_tile(
                    OP, x_ptr, offs_x, stride_xn, y_ptr, offs_y, stride_yn, offs_edge, mask_edge,
                    ACC_DTYPE, CAST_DTYPE, "",
                )
            entry_is_free = tile >= 0  # always true, but as a tensor
            if (tile >= ring_size) if SLICES > 0 else False:
                entry_is_free = _wait_for_count(counters_ptr + tile - ring_size, n_splits + SLICES, max_polls)
            if (start_n < split * BLOCK_N) if OVERLAP else False:
                in_previous_block = offs_block.to(tl.int32) < (split * BLOCK_N - start_n).to(tl.int32)
                x_block, y_block = drop_elements(OP, x_block, y_block, in_previous_block)
            block_max, block_acc = tile_stats(OP, x_block, y_block)
            if LANES > 0:
                block_max, block_acc = reduce_stats(OP, block_max, block_acc, tl.full(block_max.shape, 1, tl.int1))
            if PEEL:
                block_max, block_acc = update_stats(OP, block_max, block_acc, x_edge, y_edge)
            if entry_is_free:
                store_stats(stats_ptr, n_tiles + tile % ring_size * n_splits + split, offs_m, block_max, block_acc, BLOCK_M)
                _increment(counters_ptr + tile)

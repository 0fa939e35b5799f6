"""The kernels that follow `streamed` when several programs share each row.

`streamed` has stored the statistics of each split. `merged` merges them, and `finished` makes the
second pass, which computes each element's result from them. `schedules` explains the arguments, and
`formulas` says what `x`, `y`, `row_max` and `acc` hold for each op.
"""

import triton
import triton.language as tl

from .chaining import allow_next_launch, wait_for_previous_launch
from .formulas import finalise_stats
from .schedules import COUNTS
from .stats import load_merged_stats, load_stats, store_stats
from .tiles import (
    body_cols,
    edge_cols,
    get_pid,
    hint_multiples,
    load_tile,
    loop_bounds,
    row_indices,
    row_offsets,
    store_elements,
    store_rows,
    tile_offsets,
)

# fmt: off


@triton.jit(do_not_specialize=[*COUNTS, "n_rows", "n_inner", "stride_o_outer", "stride_o_middle"])
def merged(
    x_ptr, y_ptr, out_ptr, stats_ptr, n_tiles, n_splits, n_rows, n_middle, n_inner,
    stride_o_outer, stride_o_middle, stride_o_inner,
    OP: tl.constexpr, REDUCES: tl.constexpr, CAST_DTYPE: tl.constexpr, USE_INT64: tl.constexpr,
    ROW_TILING: tl.constexpr, BLOCK_M: tl.constexpr, SLICE: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Merge the statistics of all splits: a program does so for SLICE rows of one tile.

    For a reduction it stores the result. Otherwise it stores the statistics for `finished`.
    BLOCK_SPLITS is a power of two that is at least `n_splits`.
    """
    if not REDUCES:
        allow_next_launch(CHAINED)
    wait_for_previous_launch(CHAINED)
    slices_per_tile: tl.constexpr = BLOCK_M // SLICE
    for item in range(get_pid(USE_INT64), n_tiles * slices_per_tile, tl.num_programs(0)):
        tile = item // slices_per_tile
        offs_m = item % slices_per_tile * SLICE + tl.arange(0, SLICE)
        row_max, acc = load_merged_stats(OP, stats_ptr, n_tiles + tile * n_splits, offs_m, n_splits, BLOCK_M, BLOCK_SPLITS, "")
        if REDUCES:
            outer, middle, inner, mask_m = row_indices(tile, offs_m, n_rows, n_middle, n_inner, BLOCK_M, ROW_TILING)
            offs_out, _ = row_offsets(outer, middle, inner, stride_o_outer, stride_o_middle, stride_o_inner, False)
            store_rows(OP, out_ptr, offs_out, mask_m, row_max, acc)
        else:
            row_max, acc = finalise_stats(OP, row_max, acc, CAST_DTYPE)
            store_stats(stats_ptr, tile, offs_m, row_max, acc, BLOCK_M)


@triton.jit(do_not_specialize=COUNTS)
def finished(
    x_ptr, y_ptr, out_ptr, stats_ptr, n_tiles, n_splits, n_steps, n_rows, n_middle, n_inner, n_cols,
    stride_x_outer, stride_x_middle, stride_x_inner, stride_xn,
    stride_y_outer, stride_y_middle, stride_y_inner, stride_yn,
    stride_o_outer, stride_o_middle, stride_o_inner, stride_on,
    OP: tl.constexpr, REDUCES: tl.constexpr, ACC_DTYPE: tl.constexpr, CAST_DTYPE: tl.constexpr,
    USE_INT64: tl.constexpr, ROW_TILING: tl.constexpr, PEEL: tl.constexpr, DIVISOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LANES: tl.constexpr,
    EVICT: tl.constexpr, GRID_STRIDE: tl.constexpr, CHAINED: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
):
    """Make the second pass over split rows: a program writes one block of BLOCK_M by BLOCK_N.

    A row has `n_steps` blocks. Program 0 takes the last block, which is the likeliest to be cached.
    If BLOCK_SPLITS is 0, `merged` has run. Otherwise each program merges the splits for itself.
    """
    wait_for_previous_launch(CHAINED)
    stride_xn, stride_yn, stride_on = hint_multiples(stride_xn, stride_yn, stride_on, DIVISOR)
    offs_m = tl.arange(0, BLOCK_M)
    pid = get_pid(USE_INT64)
    end, grid_step = loop_bounds(pid, n_tiles * n_steps, GRID_STRIDE)
    for item in range(pid, end, grid_step):
        tile = n_tiles - 1 - item % n_tiles
        block = n_steps - 1 - item // n_tiles
        # With PEEL, `n_head` counts the columns of a row that come before its aligned body.
        mask_m, n_head, offs_x, offs_y, offs_out = tile_offsets(
            tile, n_rows, n_middle, n_inner, stride_x_outer, stride_x_middle, stride_x_inner,
            stride_y_outer, stride_y_middle, stride_y_inner, stride_o_outer, stride_o_middle, stride_o_inner,
            OP, REDUCES, ROW_TILING, PEEL, DIVISOR, BLOCK_M,
        )
        offs_n, mask = body_cols(block * BLOCK_N, mask_m, n_head, n_cols, BLOCK_N, PEEL)
        x, y = load_tile(
            OP, x_ptr, offs_x, stride_xn, y_ptr, offs_y, stride_yn, offs_n, mask,
            ACC_DTYPE, CAST_DTYPE, EVICT,
        )
        if PEEL:
            offs_edge, mask_edge = edge_cols(mask_m & (block == 0), n_head, n_cols)
            x_edge, y_edge = load_tile(
                OP, x_ptr, offs_x, stride_xn, y_ptr, offs_y, stride_yn, offs_edge, mask_edge,
                ACC_DTYPE, CAST_DTYPE, "",
            )
        if BLOCK_SPLITS > 0:
            row_max, acc = load_merged_stats(OP, stats_ptr, n_tiles + tile * n_splits, offs_m, n_splits, BLOCK_M, BLOCK_SPLITS, "")
            row_max, acc = finalise_stats(OP, row_max, acc, CAST_DTYPE)
        else:
            row_max, acc = load_stats(stats_ptr, tile, BLOCK_M, "")
        store_elements(OP, out_ptr, offs_out, stride_on, offs_n, mask, x, y, row_max, acc, EVICT)
        if PEEL:
            store_elements(OP, out_ptr, offs_out, stride_on, offs_edge, mask_edge, x_edge, y_edge, row_max, acc, "")

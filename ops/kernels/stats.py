"""The scratch buffer through which programs that share rows exchange their statistics.

The buffer is an array of entries. An entry holds BLOCK_M values of `row_max`, and then BLOCK_M
values of `acc`. Entry `tile` is for a tile's whole rows, and one split of those rows has the entry
`n_tiles + tile * n_splits + split`. With 2 tiles and 3 splits:

    entry   0        1        2  3  4             5  6  7
    holds   tile 0   tile 1   tile 0's splits     tile 1's splits

A split is the part of the rows that one program reduces. For a softmax, `acc` is the sum of
`exp(x - row_max)`. `formulas` lists what the two statistics hold for each other `OP`.
"""

import triton
import triton.language as tl

from .formulas import LAST_SOFTMAX_OP, reduce_stats


@triton.jit
def store_stats(stats_ptr, entry, offs_m, row_max, acc, BLOCK_M: tl.constexpr, mask=None):
    """Store the statistics of a tile's rows `offs_m` in `entry`."""
    tl.store(stats_ptr + entry * (2 * BLOCK_M) + offs_m, row_max, mask)
    tl.store(stats_ptr + entry * (2 * BLOCK_M) + BLOCK_M + offs_m, acc, mask)


@triton.jit
def load_stats(stats_ptr, entry, BLOCK_M: tl.constexpr, CACHE_MODIFIER: tl.constexpr):
    """Load the statistics of all the rows in `entry`."""
    max_ptrs = stats_ptr + entry * (2 * BLOCK_M) + tl.arange(0, BLOCK_M)
    row_max = tl.load(max_ptrs, cache_modifier=CACHE_MODIFIER)
    acc = tl.load(max_ptrs + BLOCK_M, cache_modifier=CACHE_MODIFIER)
    return row_max, acc


@triton.jit
def load_merged_stats(
    OP: tl.constexpr, stats_ptr, first_entry, offs_m, n_splits,
    BLOCK_M: tl.constexpr, BLOCK_SPLITS: tl.constexpr, CACHE_MODIFIER: tl.constexpr,
):  # fmt: skip
    """Load the rows `offs_m` of `n_splits` consecutive entries, and merge them row by row."""
    offs_split = tl.arange(0, BLOCK_SPLITS)[None, :]
    max_ptrs = stats_ptr + (first_entry + offs_split) * (2 * BLOCK_M) + offs_m[:, None]
    mask = tl.broadcast_to(offs_split < n_splits, (offs_m.shape[0], BLOCK_SPLITS))
    maxes = tl.load(max_ptrs, mask=mask, other=0, cache_modifier=CACHE_MODIFIER)
    accs = tl.load(max_ptrs + BLOCK_M, mask=mask, other=0, cache_modifier=CACHE_MODIFIER)
    row_max, acc = reduce_stats(OP, maxes, accs, mask)
    if BLOCK_M == 1:  # Go through scalars, or Triton gives the whole tile this tensor's layout.
        row_max = tl.full((1,), tl.sum(row_max, 0), row_max.dtype)
        acc = tl.full((1,), tl.sum(acc, 0), acc.dtype)
    return row_max, acc


@triton.jit
def merge_lanes(OP: tl.constexpr, maxes, accs, mask, BLOCK_M: tl.constexpr):
    """Merge the partial statistics that are BLOCK_M apart.

    In a tile of this shape, Triton spreads the threads over the entries, and few of them share one.
    """
    shape: tl.constexpr = (1, accs.numel // BLOCK_M, BLOCK_M)
    row_max, acc = reduce_stats(
        OP, tl.reshape(maxes, shape), tl.reshape(accs, shape), tl.reshape(mask, shape)
    )
    acc = tl.reshape(acc, (BLOCK_M,))
    return tl.reshape(row_max, (BLOCK_M,)) if OP <= LAST_SOFTMAX_OP else tl.zeros_like(acc), acc

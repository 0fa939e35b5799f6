"""How the programs that share a row hand each other its pairs.

The scratch holds a pair for each row of each tile, and then one for each row of each split.
"""

import triton
import triton.language as tl

from .formulas import merge_all


@triton.jit
def publish(pairs_ptr, place, slots, top, total, BLOCK_ROWS: tl.constexpr):
    """Whole rows have the place `tile`, and a split of them `tiles + tile * splits + split`."""
    tl.store(pairs_ptr + place * (2 * BLOCK_ROWS) + slots, top)
    tl.store(pairs_ptr + place * (2 * BLOCK_ROWS) + BLOCK_ROWS + slots, total)


@triton.jit
def fetch(pairs_ptr, place, BLOCK_ROWS: tl.constexpr, CACHE: tl.constexpr):
    tops = pairs_ptr + place * (2 * BLOCK_ROWS) + tl.arange(0, BLOCK_ROWS)
    return tl.load(tops, cache_modifier=CACHE), tl.load(tops + BLOCK_ROWS, cache_modifier=CACHE)


@triton.jit
def gather(
    OP: tl.constexpr, pairs_ptr, place, slots, splits,
    BLOCK_ROWS: tl.constexpr, BLOCK_SPLITS: tl.constexpr, CACHE: tl.constexpr,
):  # fmt: skip
    """The pairs of the whole rows at `slots`, from those of the splits from `place` on."""
    split = tl.arange(0, BLOCK_SPLITS)[None, :]
    at = pairs_ptr + (place + split) * (2 * BLOCK_ROWS) + slots[:, None]
    present = tl.broadcast_to(split < splits, (slots.shape[0], BLOCK_SPLITS))
    tops = tl.load(at, present, other=0, cache_modifier=CACHE)
    totals = tl.load(at + BLOCK_ROWS, present, other=0, cache_modifier=CACHE)
    top, total = merge_all(OP, tops, totals, present)
    if BLOCK_ROWS == 1:  # by way of scalars, or Triton gives the whole tile the pairs' layout
        top = tl.full((1,), tl.sum(top, 0), top.dtype)
        total = tl.full((1,), tl.sum(total, 0), total.dtype)
    return top, total

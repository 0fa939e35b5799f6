"""The kernel that reduces long unaligned rows over an outer dim in whole vectors, on NVIDIA.

A *slab* is a contiguous matrix of `n_cols` lines, whose `n_inner` columns are the op's rows. A
program takes a *band* of `band_rows` rows. Its piece of a line may start anywhere, so the program
goes back to a 16-byte boundary, and loads BLOCK_P positions from there. With vectors of 4 elements,
7 rows in a slab, and a band of the rows 0 to 4:

    position   0  1  2  3 | 4  5  6  7
    line 0     0  1  2  3 | 4  .  .  .
    line 1     .  .  .  0 | 1  2  3  4
    line 2     .  .  0  1 | 2  3  4  .

These *shifts* repeat after as many lines as a vector has elements, and LINES is a multiple of that.
So a *lane*, which is one position of every LINES-th line, always meets the same row. The program
reduces each lane, and only then undoes the shifts. The results must lie in the order of the rows.
"""

import triton
import triton.language as tl

from .chaining import allow_next_launch, wait_for_previous_launch
from .formulas import empty_stats, update_stats
from .schedules import gather
from .stats import merge_lanes, store_stats
from .tiles import load_tile, store_rows

# fmt: off


@triton.jit(do_not_specialize=["n_tiles", "n_splits", "n_steps", "n_bands", "band_rows", "n_inner", "n_cols"])
def in_bands(
    x_ptr, y_ptr, out_ptr, stats_ptr, n_tiles, n_splits, n_steps, n_bands, band_rows, n_inner, n_cols,
    OP: tl.constexpr, DIVISOR: tl.constexpr, BLOCK_P: tl.constexpr, LINES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
):
    """Reduce a band in `n_steps` steps. In each, a thread loads BLOCK_N vectors of DIVISOR elements.

    If `stats_ptr` is given, `n_splits` programs take turns at a band's steps, and store their
    statistics for `splits.merged`. That kernel sees all rows as `n_tiles` tiles of BLOCK_M.
    """
    wait_for_previous_launch(CHAINED)
    if stats_ptr is not None:
        allow_next_launch(CHAINED)
    pid = tl.program_id(0)
    band, split, slab = pid % n_bands, pid // n_bands % n_splits, (pid // n_bands // n_splits).to(tl.int64)
    start = slab * n_cols * n_inner + band * band_rows
    x_ptr += start // DIVISOR * DIVISOR
    first_shift, rows_here = (start % DIVISOR).to(tl.int32), tl.minimum(band_rows, n_inner - band * band_rows)

    lanes = tl.arange(0, LINES * BLOCK_P)
    line, position = lanes // BLOCK_P, lanes % BLOCK_P
    line_start = first_shift + line * n_inner
    aligned_start = line_start // DIVISOR * DIVISOR
    offs, shift = aligned_start + position, line_start - aligned_start
    # Triton loads vectors only if it sees that their masks are constant, which `position` hides.
    has_rows = lanes // DIVISOR % (BLOCK_P // DIVISOR) * DIVISOR < shift + rows_here
    stride = LINES // DIVISOR * n_inner * DIVISOR
    lane_max, lane_acc = empty_stats(OP, tl.zeros(lanes.shape, tl.float32))
    for step in range(n_steps):
        offs_n = ((step * n_splits + split) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
        # The slab's last line is left out, since its last vector may reach past the tensor's end.
        mask = has_rows[:, None] & (line[:, None] < n_cols - 1 - offs_n * LINES)
        x, y = load_tile(OP, x_ptr, offs, stride, None, offs, stride, offs_n, mask, tl.float32, None, "")
        lane_max, lane_acc = update_stats(OP, lane_max, lane_acc, x, y)

    unshifted = tl.minimum(lanes + shift, LINES * BLOCK_P - 1)
    row_max, acc = merge_lanes(OP, gather(lane_max, unshifted), gather(lane_acc, unshifted), lanes >= 0, BLOCK_P)
    offs_m = tl.arange(0, BLOCK_P)
    mask_m, last_line = offs_m < rows_here, tl.full((1, 1), n_cols - 1, tl.int32)
    x, y = load_tile(OP, x_ptr, first_shift + offs_m, n_inner, None, offs_m, 0, last_line, (mask_m & (split == 0))[:, None], tl.float32, None, "")
    row_max, acc = update_stats(OP, row_max, acc, x, y)
    row = slab * n_inner + band * band_rows + offs_m
    if stats_ptr is None:
        store_rows(OP, out_ptr, row, mask_m, row_max, acc)
    else:
        store_stats(stats_ptr, n_tiles + row // BLOCK_M * n_splits + split, row % BLOCK_M, row_max, acc, BLOCK_M, mask_m)

"""The kernel for long rows over an outer dim, with vector accesses at any inner size, on NVIDIA.

A slab is a contiguous matrix whose `n_inner` columns are the op's rows. The kernel folds it into
lines as `slabs` describes, with a period (a line's length) of `n_groups * n_inner`. A program takes
a *strip*, which is BLOCK_P positions of every line. A strip is small enough to stay in the SM's
cache between the two passes. Each row lies at `n_groups` positions, so between the passes the
programs exchange their statistics, `row_max` and `acc` (see `formulas`). With 6 rows, 2 groups and
strips of 4:

    position   0  1  2  3 | 4  5  6  7 | 8  9 10 11
    row        0  1  2  3 | 4  5  0  1 | 2  3  4  5

The scratch buffer starts as zeros, and has a 64-bit word for each position of each slab. A word
holds both statistics, with its bits inverted so that it is never 0. A word other than 0 is
therefore ready to be read, and needs no separate flag or fence.
"""

import triton
import triton.language as tl

from .chaining import wait_for_previous_launch
from .formulas import empty_stats, finalise_stats, reduce_stats, update_stats
from .slabs import ALIGN, slab_body
from .tiles import load_tile, store_elements

# fmt: off


@triton.jit
def _strip_of(pid, n_inner, n_groups, BLOCK_P: tl.constexpr):
    """Return the slab and the first position of a program's strip, and whether the strip exists.

    A group is `n_inner` consecutive positions, with one for each row. Programs that wait for each
    other should start together, so consecutive ones take nearly the same rows of each group.
    """
    strips_per_group = tl.cdiv(n_inner, BLOCK_P)
    group, slab = pid % n_groups, pid // n_groups // strips_per_group
    start_p = (tl.cdiv(group * n_inner, BLOCK_P) + pid // n_groups % strips_per_group) * BLOCK_P
    return slab, start_p, start_p < (group + 1) * n_inner


@triton.jit
def _edges(offs_p, period, n_head, n_body, slab_size):
    """Return the offsets and the mask of each position's element before the body and after it.

    The body is the slab's aligned part, of `n_body` elements, and `n_head` elements come before it.
    The offsets count from its start.
    """
    offs_tail = offs_p + n_body // period * period
    offs_tail = tl.where(offs_tail < n_body, offs_tail + period, offs_tail)
    offs = tl.where(tl.arange(0, 2)[None, :] == 0, offs_p[:, None] - period, offs_tail[:, None])
    return offs, (offs_p < period)[:, None] & (offs >= -n_head) & (offs < slab_size - n_head)


@triton.jit
def _publish(word_ptrs, mask, row_max, acc):
    """Store each position's statistics in one word, for other programs to read."""
    high = row_max.to(tl.int32, bitcast=True).to(tl.int64) << 32
    low = acc.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.atomic_xchg(word_ptrs, (high | low) ^ -1, mask, sem="relaxed")


@triton.jit
def _collect(word_ptrs, mask, polls_left):
    """Poll a (group, position) tile of words, at most `polls_left` times, until none is 0.

    Return whether all were published in time, and their `row_max` and `acc` as (position, group).

    The tile must have an element for each thread. Otherwise Triton would have several threads load
    one word, and would test only one of their copies.
    """
    words = tl.zeros(word_ptrs.shape, tl.int64)
    any_missing = 1
    while (any_missing > 0) & (polls_left > 0):
        words = tl.load(word_ptrs, mask, other=-1, volatile=True)
        any_missing = tl.max(((words >> 32).to(tl.int32) == 0).to(tl.int32))
        polls_left -= 1
    words = tl.trans(words ^ -1)
    maxes = (words >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return any_missing == 0, maxes, words.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _whole_row_stats(OP: tl.constexpr, x_ptr, y_ptr, offs_row, n_inner, slab_size, CAST_DTYPE: tl.constexpr):
    """Reduce whole rows one column at a time. This is the slow fallback for a wait that timed out."""
    row_max, acc = empty_stats(OP, tl.zeros(offs_row.shape, tl.float32))
    for start in range(0, slab_size, n_inner):
        offs_n = tl.full((1, 1), start, tl.int32)
        x, y = load_tile(OP, x_ptr, offs_row, 1, y_ptr, offs_row, 1, offs_n, offs_n >= 0, tl.float32, CAST_DTYPE, "")
        row_max, acc = update_stats(OP, row_max, acc, x, y)
    return row_max, acc


@triton.jit
def _repeated(values, TIMES: tl.constexpr):
    """Return a vector that holds all of `values`, TIMES times in a row."""
    return tl.reshape(tl.broadcast_to(values[None, :], (TIMES, values.shape[0])), (TIMES * values.shape[0],))


@triton.jit(do_not_specialize=["first_slab", "n_steps", "n_inner", "n_groups", "slab_size", "max_polls"])
def in_strips(
    x_ptr, y_ptr, out_ptr, stats_ptr, first_slab, n_steps, n_inner, n_groups, slab_size, max_polls,
    OP: tl.constexpr, CAST_DTYPE: tl.constexpr, DIVISOR: tl.constexpr, BLOCK_P: tl.constexpr, LANES: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_GROUPS: tl.constexpr, KEEP: tl.constexpr, EVICT: tl.constexpr, CHAINED: tl.constexpr,
):
    """Make both passes over the slabs from `first_slab` on: a program reduces and writes one strip.

    LANES threads share a position, and in each of `n_steps` steps each of them loads BLOCK_N lines.
    DIVISOR divides the period. BLOCK_GROUPS is a power of two that is at least `n_groups`.
    KEEP and EVICT are the eviction policies of the first pass and of the second. Only a backward op
    has `y`, which is the softmax's output or the reduction's gradient.

    CUDA does not promise that the programs waited for have started. So a program polls at most
    `max_polls` times, and then reduces its whole rows itself.
    """
    wait_for_previous_launch(CHAINED)
    slab, start_p, exists = _strip_of(tl.program_id(0), n_inner, n_groups, BLOCK_P)
    if exists:
        body, n_head, n_body = slab_body((first_slab + slab).to(tl.int64), slab_size)
        n_head, n_body = n_head.to(tl.int32), n_body.to(tl.int32)
        x_body, y_body, out_body = x_ptr + body, y_ptr, out_ptr + body
        if y_ptr is not None:
            y_body = y_ptr + body
        period = n_groups * n_inner // DIVISOR * DIVISOR
        offs_p = start_p + tl.arange(0, BLOCK_P)
        # Each element of `lanes` is one position in one of LANES consecutive lines.
        lanes = tl.arange(0, LANES * BLOCK_P)
        offs, stride = lanes // BLOCK_P * period + start_p + lanes % BLOCK_P, LANES * period
        in_line = (start_p + lanes % BLOCK_P < period)[:, None]
        # The head lies at the last positions, and the tail at those that follow the body's end.
        past_tail = (start_p + BLOCK_P + period - n_body % period) % period
        may_have_edges = (start_p + BLOCK_P + n_head > period) | (past_tail < BLOCK_P + ALIGN)

        lane_max, lane_acc = empty_stats(OP, tl.zeros((LANES * BLOCK_P,), tl.float32))
        for step in range(n_steps):
            offs_n = step * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            mask = in_line & (offs[:, None] + offs_n * stride < n_body)
            x, y = load_tile(OP, x_body, offs, stride, y_body, offs, stride, offs_n, mask, tl.float32, CAST_DTYPE, KEEP)
            lane_max, lane_acc = update_stats(OP, lane_max, lane_acc, x, y)
        maxes = tl.trans(tl.reshape(lane_max, (LANES, BLOCK_P)))
        accs = tl.trans(tl.reshape(lane_acc, (LANES, BLOCK_P)))
        row_max, acc = reduce_stats(OP, maxes, accs, tl.full(maxes.shape, 1, tl.int1))
        if may_have_edges:
            offs_edge, mask_edge = _edges(offs_p, period, n_head, n_body, slab_size)
            x_edge, y_edge = load_tile(OP, x_body, 0 * offs_p, 1, y_body, 0 * offs_p, 1, offs_edge, mask_edge, tl.float32, CAST_DTYPE, "")
            row_max, acc = update_stats(OP, row_max, acc, x_edge, y_edge)

        words_ptr = stats_ptr.to(tl.pointer_type(tl.int64)) + slab.to(tl.int64) * period
        _publish(words_ptr + offs_p, offs_p < period, row_max, acc)
        offs_group = tl.arange(0, BLOCK_GROUPS)[:, None]
        is_group = tl.broadcast_to(offs_group < n_groups, (BLOCK_GROUPS, BLOCK_P))
        all_came, group_maxes, group_accs = _collect(words_ptr + offs_group * n_inner + (offs_p % n_inner)[None, :], is_group, max_polls)
        row_max, acc = reduce_stats(OP, group_maxes, group_accs, tl.trans(is_group))
        if not all_came:
            row_max, acc = _whole_row_stats(OP, x_body, y_body, (offs_p + n_head) % n_inner - n_head, n_inner, slab_size, CAST_DTYPE)
        row_max, acc = finalise_stats(OP, row_max, acc, CAST_DTYPE)

        if may_have_edges:
            offs_edge, mask_edge = _edges(offs_p, period, n_head, n_body, slab_size)
            x_edge, y_edge = load_tile(OP, x_body, 0 * offs_p, 1, y_body, 0 * offs_p, 1, offs_edge, mask_edge, tl.float32, CAST_DTYPE, "")
            store_elements(OP, out_body, 0 * offs_p, 1, offs_edge, mask_edge, x_edge, y_edge, row_max, acc, "")
        lane_max, lane_acc = _repeated(row_max, LANES), _repeated(acc, LANES)
        for steps_back in range(n_steps):
            offs_n = (n_steps - 1 - steps_back) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            mask = in_line & (offs[:, None] + offs_n * stride < n_body)
            x, y = load_tile(OP, x_body, offs, stride, y_body, offs, stride, offs_n, mask, tl.float32, CAST_DTYPE, EVICT)
            store_elements(OP, out_body, offs, stride, offs_n, mask, x, y, lane_max, lane_acc, EVICT)

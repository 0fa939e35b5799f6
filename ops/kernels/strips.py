"""The kernel that reads rows over an outer dim once, at any length and inner size, on NVIDIA.

A slab is a contiguous matrix whose `n_inner` columns are the op's rows. The kernel folds it into
lines as `slabs` describes. A program takes a *strip*, which is the same few positions of every
line. It loads the strip in a few *steps*, and holds it in registers between the two passes (see
`held_lines`). `strip_sizes` chooses between two kinds of strip.

A line consists of `n_parts` *parts* of `part_width` positions. Each part has a position for every
row, so if there are several parts, programs exchange their statistics between the passes (see
`exchange`). A *wide* strip is BLOCK_P positions of a line whose parts have one position for each
row. With 6 rows, 2 parts and BLOCK_P = 4:

    position   0  1  2  3 | 4  5  6  7 | 8  9 10 11
    row        0  1  2  3 | 4  5  0  1 | 2  3  4  5

With only one such part, the slab is *unfolded*: its lines are those of the matrix. A NARROW strip
is a whole part, with several positions for each row. With 2 rows, 2 parts and a `part_width` of 6:

    position   0  1  2  3  4  5 | 6  7  8  9 10 11
    row        0  1  0  1  0  1 | 0  1  0  1  0  1

A *lane* is one of the elements that a program loads in a step; a thread has a vector of them. The
program reduces each lane over all steps, and then merges the lanes into BLOCK_M *entries*: one for
each position of a wide strip, or each row of a narrow one. The entries of a slab are numbered
through all parts, so that those of one row are `n_inner` apart.
"""

import triton
import triton.language as tl

from .chaining import wait_for_previous_launch
from .exchange import as_word_pointer, collect, publish
from .formulas import LAST_SOFTMAX_OP, empty_stats, finalise_stats, update_stats
from .held_lines import load_steps, stats_of_steps, store_steps
from .schedules import gather
from .slabs import edges_of_entries, merge_positions, slab_body
from .stats import merge_lanes
from .tiles import load_tile, store_elements

# fmt: off


@triton.jit
def _strip_of(pid, n_inner, n_parts, part_width, NARROW: tl.constexpr, BLOCK_P: tl.constexpr):
    """Return a program's slab, its first position, its first entry, and whether its strip exists.

    Programs that wait for each other should start together, so consecutive ones form a *team*, which
    takes nearly the same rows of each part. Only a slab's first team may wait long: a part's first
    rows can lie in the last strip of the part before it.
    """
    part, team = pid % n_parts, pid // n_parts
    if NARROW:
        slab, start_p, start_m, exists = team, part * part_width, part * n_inner, True
    else:
        teams = tl.cdiv(n_inner, BLOCK_P)
        start_p = (tl.cdiv(part * n_inner, BLOCK_P) + team % teams) * BLOCK_P
        slab, start_m, exists = team // teams, start_p, start_p < (part + 1) * n_inner
    return slab, start_p, start_m, exists


@triton.jit
def _entries_of_lanes(OP: tl.constexpr, lane_max, lane_acc, n_inner, part_width, NARROW: tl.constexpr, BLOCK_M: tl.constexpr):
    """Merge the lanes' statistics into the entries'."""
    if NARROW:
        row_max, acc = merge_positions(OP, lane_max, lane_acc, n_inner, part_width, BLOCK_M)
    else:
        # The gather changes no order. It only moves each entry's lanes into one or two threads,
        # which costs far less than a reduction across threads.
        lanes = tl.arange(0, lane_acc.shape[0])
        row_max, acc = merge_lanes(OP, gather(lane_max, lanes), gather(lane_acc, lanes), lanes >= 0, BLOCK_M)
    return row_max, acc


@triton.jit
def _whole_row_stats(OP: tl.constexpr, x_ptr, y_ptr, offs_row, n_inner, slab_size):
    """Reduce whole rows, one element of each at a time. This is for a wait that has timed out."""
    row_max, acc = empty_stats(OP, tl.zeros(offs_row.shape, tl.float32))
    for start in range(0, slab_size, n_inner):
        offs_n = tl.full((1, 1), start, tl.int32)
        x, y = load_tile(OP, x_ptr, offs_row, 1, y_ptr, offs_row, 1, offs_n, offs_n >= 0, tl.float32, None, "")
        row_max, acc = update_stats(OP, row_max, acc, x, y)
    return row_max, acc


@triton.jit(do_not_specialize=["first_slab", "n_inner", "n_parts", "part_width", "slab_size", "max_polls"])
def in_strips(
    x_ptr, y_ptr, out_ptr, stats_ptr, first_slab, n_inner, n_parts, part_width, slab_size, max_polls,
    OP: tl.constexpr, NARROW: tl.constexpr, PEEL: tl.constexpr, DIVISOR: tl.constexpr, PACKED: tl.constexpr,
    BLOCK_P: tl.constexpr, LINES: tl.constexpr, STEPS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Make both passes of a softmax or its backward, over the slabs from `first_slab` on.

    A program loads LINES lines of its strip in each of STEPS steps. DIVISOR divides a line's length
    and a strip's start. With PEEL, a slab has unaligned edges, and otherwise DIVISOR divides its
    size too. BLOCK_PARTS is a power of two that is at least `n_parts`, or 0 if there is one part.

    CUDA does not promise that the programs waited for have started. So a program polls at most
    `max_polls` times, and then reduces its whole rows itself.
    """
    wait_for_previous_launch(CHAINED)
    slab, start_p, start_m, exists = _strip_of(tl.program_id(0), n_inner, n_parts if BLOCK_PARTS else 1, part_width, NARROW, BLOCK_P)
    if exists:
        if PEEL:
            body, n_head, n_body = slab_body((first_slab + slab).to(tl.int64), slab_size)
            n_head, n_body = n_head.to(tl.int32), n_body.to(tl.int32)
        else:
            n_head, n_body = 0, slab_size // DIVISOR * DIVISOR
            body = (first_slab + slab).to(tl.int64) * n_body
        x_body, y_body, out_body = x_ptr + body, y_ptr, out_ptr + body
        period, start_p = n_parts * part_width // DIVISOR * DIVISOR, start_p // DIVISOR * DIVISOR
        lanes = tl.arange(0, LINES * BLOCK_P)
        in_strip = lanes % BLOCK_P < (part_width // DIVISOR * DIVISOR if NARROW else period - start_p)
        offs, stride = lanes // BLOCK_P * period + start_p + lanes % BLOCK_P, LINES * period
        xs = load_steps(x_body + offs, offs, in_strip, stride, n_body, float("-inf") if OP <= LAST_SOFTMAX_OP else 0.0, STEPS)
        ys = xs
        if y_ptr is not None:
            y_body = y_ptr + body
            ys = load_steps(y_body + offs, offs, in_strip, stride, n_body, 0.0, STEPS)
        entries, n_entries = start_m + tl.arange(0, BLOCK_M), n_parts * n_inner
        is_entry = entries < (start_m + n_inner if NARROW else n_entries)
        if PEEL:
            offs_edge, mask_edge = edges_of_entries(entries, is_entry, n_entries, n_head, n_body, slab_size, BLOCK_M)
            x_edge, y_edge = load_tile(OP, x_body, 0 * entries, 1, y_body, 0 * entries, 1, offs_edge, mask_edge, tl.float32, None, "")

        row_max, acc = stats_of_steps(OP, xs, ys, STEPS, PACKED)
        if LINES * BLOCK_P > BLOCK_M:
            row_max, acc = _entries_of_lanes(OP, row_max, acc, n_inner, part_width, NARROW, BLOCK_M)
        if PEEL:
            row_max, acc = update_stats(OP, row_max, acc, x_edge, y_edge)
        if BLOCK_PARTS:
            words_ptr = as_word_pointer(OP, stats_ptr) + slab.to(tl.int64) * n_entries
            publish(OP, words_ptr + entries, is_entry, row_max, acc)
            # With one dim, Triton would give this tile the layout of a step, and scatter its loads.
            slots = tl.arange(0, BLOCK_PARTS * BLOCK_M)[None, :]
            is_part = slots // BLOCK_M < n_parts
            offs_word = slots // BLOCK_M * n_inner + (start_m + slots % BLOCK_M) % n_inner
            all_came, maxes, accs = collect(words_ptr + offs_word, is_part, max_polls)
            row_max, acc = merge_lanes(OP, maxes, accs, is_part, BLOCK_M)
            if not all_came:
                row_max, acc = _whole_row_stats(OP, x_body, y_body, (entries + n_head) % n_inner - n_head, n_inner, slab_size)
        row_max, acc = finalise_stats(OP, row_max, acc, None)

        if PEEL:
            store_elements(OP, out_body, 0 * entries, 1, offs_edge, mask_edge, x_edge, y_edge, row_max, acc, "")
        if LINES * BLOCK_P > BLOCK_M:
            entry = lanes % n_inner if NARROW else lanes % BLOCK_P
            row_max, acc = gather(row_max, entry), gather(acc, entry)
        hidden_zero = max_polls >> 31  # The compiler cannot know that this is 0.
        store_steps(OP, out_body + offs, offs, in_strip, stride, n_body, xs, ys, row_max, acc, hidden_zero, STEPS, PACKED)

"""How the programs of `strips` that share a row hand each other their statistics.

The scratch buffer starts as zeros, and has a word for each entry of each strip. A softmax's word is
an int64 that holds `row_max` and `acc` (see `formulas`), and a backward op's an int32 with `acc`
alone. The bits are inverted. The highest 32 are then never all 0, since arithmetic gives no NaN
whose bits are all 1. So they show whether the word is ready, with no separate flag or fence.
"""

import triton
import triton.language as tl

from .formulas import LAST_SOFTMAX_OP


@triton.jit
def as_word_pointer(OP: tl.constexpr, stats_ptr):
    """Return the scratch buffer as a pointer to this op's words."""
    if OP <= LAST_SOFTMAX_OP:
        words_ptr = stats_ptr.to(tl.pointer_type(tl.int64))
    else:
        words_ptr = stats_ptr.to(tl.pointer_type(tl.int32))
    return words_ptr


@triton.jit
def as_word(OP: tl.constexpr, row_max, acc):
    """Pack the bits of a row's statistics into one integer."""
    word = acc.to(tl.int32, bitcast=True)
    if OP <= LAST_SOFTMAX_OP:
        high = row_max.to(tl.int32, bitcast=True).to(tl.int64) << 32
        word = high | acc.to(tl.uint32, bitcast=True).to(tl.int64)
    return word


@triton.jit
def _highest_bits(words):
    return (words >> 32).to(tl.int32) if words.dtype == tl.int64 else words


@triton.jit
def from_word(word):
    """Undo `as_word`. For a backward op, which does not use `row_max`, that is a copy of `acc`."""
    row_max = _highest_bits(word).to(tl.float32, bitcast=True)
    return row_max, word.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def publish(OP: tl.constexpr, word_ptrs, mask, row_max, acc):
    """Store each entry's statistics in one word, for other programs to read."""
    tl.atomic_xchg(word_ptrs, as_word(OP, row_max, acc) ^ -1, mask, sem="relaxed")


@triton.jit
def collect(word_ptrs, mask, polls_left):
    """Load a tile of words, and poll those that are missing at most `polls_left` times.

    Return whether all were published in time, and their `row_max` and `acc`.

    The tile must have an element for each thread. Otherwise Triton would have several threads load
    one word, and would test only one of their copies.
    """
    words = tl.load(word_ptrs, mask, other=-1, volatile=True)
    any_missing = tl.max((_highest_bits(words) == 0).to(tl.int32))
    while (any_missing > 0) & (polls_left > 0):
        words = tl.load(word_ptrs, _highest_bits(words) == 0, other=words, volatile=True)
        any_missing = tl.max((_highest_bits(words) == 0).to(tl.int32))
        polls_left -= 1
    maxes, accs = from_word(words ^ -1)
    return any_missing == 0, maxes, accs

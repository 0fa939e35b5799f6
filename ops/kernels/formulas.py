"""What each row-wise op computes, apart from how a row is cut into tiles.

Every op boils a row down to a pair (top, total), and its result follows from that pair:

    up to LOGSUMEXP_BACKWARD   the maximum, and the sum of exp(x - maximum)
    LOG_SOFTMAX_BACKWARD       nothing, and the sum of the gradient
    SAFE_SOFTMAX_BACKWARD      nothing, and the sum of the gradient times the output
    PROD                       nothing, and the product
    PROD_BACKWARD              the number of zeros, and the product of the other factors

The backward of a softmax takes the gradient as x and the output as y. That of a reduction takes
the input as x, and the gradient, spread along the row, as y.

Pairs of parts of a row merge into the pair of the whole, which is all that a schedule needs.
"""

import triton
import triton.language as tl

LOG_SOFTMAX = tl.constexpr(0)
SAFE_SOFTMAX = tl.constexpr(1)
LOGSUMEXP = tl.constexpr(2)
LOGSUMEXP_BACKWARD = tl.constexpr(3)
SOFTMAX_SUMMARY = tl.constexpr(3)  # the ops up to this one take a maximum and a sum of exps
LOG_SOFTMAX_BACKWARD = tl.constexpr(4)
SAFE_SOFTMAX_BACKWARD = tl.constexpr(5)
PROD = tl.constexpr(6)  # the ops from this one on multiply
PROD_BACKWARD = tl.constexpr(7)


@triton.jit
def _exp(x):
    # exp2 is one instruction; exp spends three more on results below the smallest normal.
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def _shift(top):
    """What to subtract before exp. An infinite maximum would turn the row into NaN."""
    return tl.where(tl.abs(top) == float("inf"), 0.0, top)


@triton.jit
def _multiply(a, b):
    return a * b


@triton.jit
def _product(x):
    if x.dtype == tl.int64:
        # Ascend's compiler lowers an integer product as a scan, but not as a reduction.
        last = tl.arange(0, x.shape[1])[None, :] == x.shape[1] - 1
        result = tl.sum(tl.where(last, tl.cumprod(x, 1), 0), 1)
    else:
        result = tl.reduce(x, 1, _multiply)
    return result


@triton.jit
def neutral(OP: tl.constexpr, like):
    """The pair of an empty row."""
    top = tl.zeros_like(like)
    total = tl.zeros_like(like)
    if OP <= SOFTMAX_SUMMARY:
        top = top - float("inf")
    if OP >= PROD:
        total = total + 1
    return top, total


@triton.jit
def summarise(OP: tl.constexpr, x, y):
    """The pair of each row of a tile, along axis 1. `max` drops a NaN, but the sum keeps it."""
    if OP <= SOFTMAX_SUMMARY:
        top = tl.max(x, 1)
        total = tl.sum(_exp(x - _shift(top)[:, None]), 1)
    elif OP == PROD_BACKWARD:
        top = tl.sum((x == 0).to(x.dtype), 1)
        total = _product(tl.where(x == 0, 1.0, x))
    elif OP == PROD:
        total = _product(x)
        top = tl.zeros_like(total)
    else:
        total = tl.sum(x * y if OP == SAFE_SOFTMAX_BACKWARD else x, 1)
        top = tl.zeros_like(total)
    return top, total


@triton.jit
def merge(OP: tl.constexpr, top, total, other_top, other_total):
    """The pair of two parts of a row: the online maximum and sum."""
    if OP <= SOFTMAX_SUMMARY:
        both = tl.maximum(top, other_top)
        shift = _shift(both)
        total = total * _exp(top - shift) + other_total * _exp(other_top - shift)
    else:
        both = top + other_top if OP == PROD_BACKWARD else top
        total = total * other_total if OP >= PROD else total + other_total
    return both, total


@triton.jit
def extend(OP: tl.constexpr, top, total, x, y):
    """`merge` with the pair of a tile, for one exp less."""
    if OP <= SOFTMAX_SUMMARY:
        both = tl.maximum(top, tl.max(x, 1))
        shift = _shift(both)
        total = total * _exp(top - shift) + tl.sum(_exp(x - shift[:, None]), 1)
    else:
        tile_top, tile_total = summarise(OP, x, y)
        both, total = merge(OP, top, total, tile_top, tile_total)
    return both, total


@triton.jit
def merge_all(OP: tl.constexpr, tops, totals, present):
    """`merge` along axis 1, over the pairs that are `present`."""
    no_top, no_total = neutral(OP, totals)
    tops = tl.where(present, tops, no_top)
    totals = tl.where(present, totals, no_total)
    if OP <= SOFTMAX_SUMMARY:
        top = tl.max(tops, 1)
        total = tl.sum(totals * _exp(tops - _shift(top)[:, None]), 1)
    else:
        top = tl.sum(tops, 1) if OP == PROD_BACKWARD else tl.zeros((tops.shape[0],), tops.dtype)
        total = _product(totals) if OP >= PROD else tl.sum(totals, 1)
    return top, total


@triton.jit
def lowest(like):
    """The lowest finite value: stands for a finite input that a narrowing cast made -inf."""
    if like.dtype == tl.float64:
        value = tl.full(like.shape, -4503599627370497, tl.int64).to(tl.float64, bitcast=True)
    else:
        value = tl.full(like.shape, -3.4028234663852886e38, tl.float32)
    return value


@triton.jit
def row_result(OP: tl.constexpr, top, total):
    """The result of an op that gives one value a row."""
    return _shift(top) + tl.log(total) if OP == LOGSUMEXP else total


@triton.jit
def settle(OP: tl.constexpr, top, total, CAST: tl.constexpr):
    """A whole row's pair as `element_result` takes it. `top - top` is NaN at infinity."""
    if OP == LOG_SOFTMAX:
        total = tl.log(total) + (top - top)
    elif OP == SAFE_SOFTMAX:
        total = tl.where(total == 0, 0.0, 1 / total + (top - top))
        if CAST is not None:
            # aten finds masked rows before it casts; a row that only became -inf is NaN.
            total = tl.where(top == lowest(top), float("nan"), total)
        top = _shift(top)
    elif OP == LOGSUMEXP_BACKWARD:
        total = 1 / total
    return top, total


@triton.jit
def element_result(OP: tl.constexpr, x, y, top, total):
    """The result of an op that gives one value an element, from its row's settled pair."""
    if OP == LOG_SOFTMAX:
        # The maximum comes off first: added to the log-sum, a large one would swallow it.
        result = (x - top[:, None]) - total[:, None]
    elif OP == SAFE_SOFTMAX:
        result = _exp(x - top[:, None]) * total[:, None]
    elif OP == LOGSUMEXP_BACKWARD:
        result = y * _exp(x - top[:, None]) * total[:, None]
    elif OP == LOG_SOFTMAX_BACKWARD:
        result = x - _exp(y) * total[:, None]
    elif OP == SAFE_SOFTMAX_BACKWARD:
        result = y * (x - total[:, None])
    else:
        others = total[:, None] / tl.where(x == 0, 1.0, x)
        zero_elsewhere = top[:, None] > (x == 0).to(x.dtype)
        nan_elsewhere = (total != total)[:, None] & (x == x)
        result = y * tl.where(zero_elsewhere & ~nan_elsewhere, 0.0, others)
    return result

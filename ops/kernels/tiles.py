"""Where a tile lies in memory, and how it is loaded and stored.

A tile is BLOCK_M rows by BLOCK_N columns, where a row is what the op reduces over. A row has the
index (outer, middle, inner), and each tensor has a stride for each of those and for the columns.
`schedules` lists the arguments that these functions share with the kernels.

`x` and `y` are the op's inputs. Only a backward op has a `y`, which is the output of a softmax, or
the gradient of a reduction's output. `row_max` and `acc` are the statistics to which a row is
reduced. `formulas` defines them for each OP, and numbers the softmax ops first and products last.

With PEEL, a row that starts off a 16-byte boundary is cut into a head, a body and a tail, so that
the body can move in vectors. A row of 300 elements at the offset 301 has a head of 3 elements (up
to the offset 304), a body of 296 and a tail of 1. Head and tail together are the row's edges.
"""

import triton
import triton.language as tl

from .formulas import (
    LAST_SOFTMAX_OP,
    LOGSUMEXP_BACKWARD,
    PROD,
    SAFE_SOFTMAX,
    element_result,
    lowest_finite,
    row_result,
)

# The number of 2-byte floats in one 16-byte load or store.
VECTOR = tl.constexpr(8)

# The values of ROW_TILING, which says how rows are assigned to tiles. The examples are for
# BLOCK_M = 4 and six rows.
INNER_ONLY = tl.constexpr(0)  # The inner axis is the only one: [0 1 2 3] [4 5].
PADDED = tl.constexpr(1)  # A tile stops where the inner axis (of 3) ends: [0 1 2] [3 4 5].
WRAPPED = tl.constexpr(2)  # A tile carries on past the end of the inner axis: [0 1 2 3] [4 5].


@triton.jit
def get_pid(USE_INT64: tl.constexpr):
    """Return the program id, in 64 bits if the offsets that follow from it need them."""
    pid = tl.program_id(0)
    if USE_INT64:
        pid = pid.to(tl.int64)
    return pid


@triton.jit
def loop_bounds(pid, n_items, GRID_STRIDE: tl.constexpr):
    """Return the end and the step of this program's loop over `n_items` items of work.

    Without GRID_STRIDE a program has one item. Triton then removes the loop, and with it the
    offsets that it would compute ahead of the loop and keep in registers.
    """
    return n_items if GRID_STRIDE else pid + 1, tl.num_programs(0) if GRID_STRIDE else 1


@triton.jit
def row_indices(
    tile, offs_m, n_rows, n_middle, n_inner,
    BLOCK_M: tl.constexpr, ROW_TILING: tl.constexpr, OVERLAP: tl.constexpr = False,
):  # fmt: skip
    """Return the outer, middle and inner index of a tile's rows `offs_m`, and their mask.

    With OVERLAP, the last tile is moved back until all of its rows exist.
    """
    tiles_per_inner = tl.cdiv(n_inner, BLOCK_M)
    start_m = (tile % tiles_per_inner if ROW_TILING == PADDED else tile) * BLOCK_M
    n_valid = n_rows if ROW_TILING == WRAPPED else n_inner
    if OVERLAP:
        start_m = tl.minimum(start_m, n_valid - BLOCK_M)
    row = start_m + offs_m
    mask_m = tl.full(row.shape, 1, tl.int1) if OVERLAP else row < n_valid
    if ROW_TILING == WRAPPED:
        outer_middle, row = row // n_inner, row % n_inner
    else:
        outer_middle = tile // tiles_per_inner if ROW_TILING == PADDED else 0 * tile
    return outer_middle // n_middle, outer_middle % n_middle, row, mask_m


@triton.jit
def row_offsets(
    outer, middle, inner, stride_outer, stride_middle, stride_inner, PEEL: tl.constexpr
):
    """Return the offset of each row's body and the length of its head, which is 0 without PEEL."""
    offs = outer * stride_outer + middle * stride_middle + inner * stride_inner
    n_head = tl.zeros_like(offs)
    if PEEL:
        aligned_offs = (offs + (VECTOR - 1)) // VECTOR * VECTOR
        n_head = aligned_offs - offs
        offs = aligned_offs
    return offs, n_head


@triton.jit
def hint_multiples(a, b, c, DIVISOR: tl.constexpr):
    """Return `a`, `b` and `c` unchanged, in a form that shows them to be multiples of DIVISOR.

    Triton itself only notices whether an argument is a multiple of 16.
    """
    if DIVISOR > 1:
        a, b, c = a // DIVISOR * DIVISOR, b // DIVISOR * DIVISOR, c // DIVISOR * DIVISOR
    return a, b, c


@triton.jit
def tile_offsets(
    tile, n_rows, n_middle, n_inner, stride_x_outer, stride_x_middle, stride_x_inner,
    stride_y_outer, stride_y_middle, stride_y_inner,
    stride_o_outer, stride_o_middle, stride_o_inner, OP: tl.constexpr, REDUCES: tl.constexpr,
    ROW_TILING: tl.constexpr, PEEL: tl.constexpr, DIVISOR: tl.constexpr, BLOCK_M: tl.constexpr,
    OVERLAP: tl.constexpr = False,
):  # fmt: skip
    """Return a tile's row mask, its rows' head lengths, and their offsets in x, y and out."""
    n_rows, n_inner, _ = hint_multiples(n_rows, n_inner, n_inner, DIVISOR)
    stride_x_outer, stride_y_outer, stride_o_outer = hint_multiples(
        stride_x_outer, stride_y_outer, stride_o_outer, DIVISOR
    )
    stride_x_middle, stride_y_middle, stride_o_middle = hint_multiples(
        stride_x_middle, stride_y_middle, stride_o_middle, DIVISOR
    )
    offs_m = tl.arange(0, BLOCK_M)
    outer, middle, inner, mask_m = row_indices(
        tile, offs_m, n_rows, n_middle, n_inner, BLOCK_M, ROW_TILING, OVERLAP
    )
    # A tensor with one value for each row has nothing to align.
    peel_y: tl.constexpr = False if OP == LOGSUMEXP_BACKWARD else False if OP >= PROD else PEEL
    peel_out: tl.constexpr = False if REDUCES else PEEL
    offs_x, n_head = row_offsets(
        outer, middle, inner, stride_x_outer, stride_x_middle, stride_x_inner, PEEL
    )
    offs_y, _n_head_y = row_offsets(
        outer, middle, inner, stride_y_outer, stride_y_middle, stride_y_inner, peel_y
    )
    offs_out, _n_head_out = row_offsets(
        outer, middle, inner, stride_o_outer, stride_o_middle, stride_o_inner, peel_out
    )
    return mask_m, n_head, offs_x, offs_y, offs_out


@triton.jit
def body_cols(start_n, mask_m, n_head, n_cols, BLOCK_N: tl.constexpr, PEEL: tl.constexpr):
    """Return BLOCK_N column indices from `start_n` on, and the tile's mask.

    With PEEL the indices count from the start of the row's body. The mask then ends with the body,
    so that it is constant within each vector.
    """
    offs_n = (start_n + tl.arange(0, BLOCK_N))[None, :]
    if PEEL:
        mask = mask_m[:, None] & (offs_n < ((n_cols - n_head) // VECTOR * VECTOR)[:, None])
    else:
        mask = mask_m[:, None] & (offs_n < n_cols)
    return offs_n, mask


@triton.jit
def whole_row_cols(mask_m, n_cols, BLOCK_N: tl.constexpr):
    """Return the column indices and the mask for strided rows that one thread holds whole.

    The rows must fill more than half of the tile. The indices are constants, and as int64 each
    costs one instruction to address instead of three.
    """
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    return offs_n.to(tl.int64), mask_m[:, None] & ((offs_n <= BLOCK_N // 2) | (offs_n < n_cols))


@triton.jit
def folded_cols(mask_m, n_cols, BLOCK_N: tl.constexpr, LANES: tl.constexpr):
    """Return column indices and a mask for a tile of shape (BLOCK_M, BLOCK_N // LANES, LANES).

    Triton 3.6 spreads threads over the last axis and then over the rows, so one thread holds the
    middle axis. With BLOCK_N = 8 and LANES = 2, a row's two threads hold the columns (0, 2, 4, 6)
    and (1, 3, 5, 7).
    """
    depth = tl.arange(0, BLOCK_N // LANES)[None, :, None]
    if LANES == 1:  # Reverse the columns, so that Triton does not spread threads along them.
        depth = BLOCK_N - 1 - depth
    offs_n = depth * LANES + tl.arange(0, LANES)[None, None, :]
    return offs_n, mask_m[:, None, None] & (offs_n < n_cols)


@triton.jit
def edge_cols(mask_m, n_head, n_cols):
    """Return the columns of each row's head and tail, counted from its body, and their mask."""
    offs_edge = tl.arange(0, 2 * VECTOR)[None, :] - VECTOR
    is_head = offs_edge < 0
    n_body = (n_cols - n_head) // VECTOR * VECTOR
    offs_n = tl.where(is_head, offs_edge, offs_edge + n_body[:, None])
    mask = mask_m[:, None] & (offs_n >= -n_head[:, None]) & (offs_n < (n_cols - n_head)[:, None])
    return offs_n, mask


@triton.jit
def convert(x, DTYPE: tl.constexpr):
    """Cast `x` as aten does: to half precision through float32, and to integers through int64."""
    if x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    if DTYPE == tl.int1:
        x = x != 0
    elif DTYPE == tl.float64:
        x = x.to(tl.float64)
    elif tl.zeros((1,), DTYPE).dtype.is_floating():  # Triton 3.2 hides a constexpr's methods.
        x = x.to(tl.float32).to(DTYPE)
    else:
        x = x.to(tl.int64).to(DTYPE)
    return x


@triton.jit
def _load_x(
    OP: tl.constexpr, x_ptrs, mask,
    ACC_DTYPE: tl.constexpr, CAST_DTYPE: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """Load a tile, cast it to CAST_DTYPE unless that is None, and return it as ACC_DTYPE.

    Masked elements get the value that leaves the op's statistics unchanged.
    """
    if CAST_DTYPE is not None:
        raw = tl.load(x_ptrs, mask, other=0, eviction_policy=EVICT)
        x = convert(convert(raw, CAST_DTYPE), ACC_DTYPE)
        if OP == SAFE_SOFTMAX:
            # A value that only the cast made -inf must not count as masked; see `finalise_stats`.
            became_masked = (x == float("-inf")) & (convert(raw, ACC_DTYPE) != float("-inf"))
            x = tl.where(became_masked, lowest_finite(x), x)
        x = tl.where(mask, x, 1) if OP >= PROD else tl.where(mask, x, float("-inf"))
    elif OP <= LAST_SOFTMAX_OP:
        x = convert(tl.load(x_ptrs, mask, other=float("-inf"), eviction_policy=EVICT), ACC_DTYPE)
    elif OP >= PROD:
        # Triton's interpreter would take an integer 1 for the bits of a bfloat16.
        x = convert(tl.load(x_ptrs, mask, other=1.0, eviction_policy=EVICT), ACC_DTYPE)
    else:
        x = convert(tl.load(x_ptrs, mask, other=0, eviction_policy=EVICT), ACC_DTYPE)
    return x


@triton.jit
def load_tile(
    OP: tl.constexpr, x_ptr, offs_x, stride_xn, y_ptr, offs_y, stride_yn, offs_n, mask,
    ACC_DTYPE: tl.constexpr, CAST_DTYPE: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """Load a tile of `x` and of `y`. If there is no `y`, return `x` in its place.

    Triton removes a load whose result the op does not use.
    """
    x_ptrs = x_ptr + offs_x[:, None] + offs_n * stride_xn
    x = _load_x(OP, x_ptrs, mask, ACC_DTYPE, CAST_DTYPE, EVICT)
    y = x
    if y_ptr is not None:
        y_ptrs = y_ptr + offs_y[:, None] + offs_n * stride_yn
        y = convert(tl.load(y_ptrs, mask, other=0, eviction_policy=EVICT), ACC_DTYPE)
    return x, y


@triton.jit
def drop_elements(OP: tl.constexpr, x, y, dropped):
    """Replace the `dropped` elements by values that leave the op's statistics unchanged."""
    if OP <= LAST_SOFTMAX_OP:
        x = tl.where(dropped, float("-inf"), x)
    else:
        x = tl.where(dropped, 1 if OP >= PROD else 0, x)
    return x, tl.where(dropped, 0, y)


@triton.jit
def store_elements(
    OP: tl.constexpr, out_ptr, offs_out, stride_on, offs_n, mask, x, y, row_max, acc,
    EVICT: tl.constexpr,
):  # fmt: skip
    """Compute and store the result for each element of a tile."""
    result = convert(element_result(OP, x, y, row_max, acc), out_ptr.dtype.element_ty)
    tl.store(out_ptr + offs_out[:, None] + offs_n * stride_on, result, mask, eviction_policy=EVICT)


@triton.jit
def store_rows(OP: tl.constexpr, out_ptr, offs_out, mask_m, row_max, acc):
    """Compute and store the result of a reduction for each row of a tile."""
    out_ptrs = out_ptr + offs_out
    result = convert(row_result(OP, row_max, acc), out_ptr.dtype.element_ty)
    tl.store(out_ptrs, result, mask=mask_m)

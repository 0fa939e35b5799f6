"""Kernels that are right on every plain call. Each faulty one breaks one invariant.

A name that ends in `_ok` is the correct twin of the kernel before it.
"""

import itertools
import os

import torch
import triton
import triton.language as tl

import harness


def _op(function, reference, inputs=None, **keywords):
    globals()[f"spec_of_{function.__name__}"] = harness.Op(
        function.__name__, reference, inputs, function=function, dtypes=["float32"], **keywords
    )


# Offsets and grids.


@triton.jit
def _double(x, y, n, stride, BLOCK: tl.constexpr, WIDE: tl.constexpr, ROW_AXIS: tl.constexpr):
    row = tl.program_id(ROW_AXIS)
    if WIDE:
        row = row.to(tl.int64)
    start = row * stride  # overflows
    for first in range(0, n, BLOCK):
        cols = first + tl.arange(0, BLOCK)
        tl.store(y + start + cols, 2 * tl.load(x + start + cols, cols < n), cols < n)


def _doubled(x, is_wide, row_axis=0):
    x, grid = x.contiguous(), [1, 1]
    y, grid[row_axis] = torch.empty_like(x), len(x)
    _double[tuple(grid)](x, y, x.shape[1], x.stride(0), 4096, is_wide, row_axis)  # launches
    return y


def row_offset(x):
    return _doubled(x, is_wide=False)


def row_offset_ok(x):
    return _doubled(x, is_wide=True)


def rows_on_axis_1(x):
    return _doubled(x, is_wide=True, row_axis=1)


def guarded_by_the_host_ok(x):
    return _doubled(x, is_wide=x.numel() >= 2**31)


def toy_offset(x):
    return row_offset(x)


def wrong_and_overflowing(x):
    return row_offset(x).neg_()


def declared_small_ok(x):
    return _doubled(x, is_wide=False)


for function in (row_offset, row_offset_ok, wrong_and_overflowing, guarded_by_the_host_ok):
    _op(function, lambda x: 2 * x, {"x": "M N"})
_op(toy_offset, lambda x: 2 * x, example=(torch.ones(4, 8),))
_op(rows_on_axis_1, lambda x: 2 * x, {"x": "M N"}, sizes={"N": [1024]})
_op(declared_small_ok, lambda x: 2 * x, {"x": "M N"}, sizes={"M": [3, 4096], "N": [5, 4096]})


@triton.jit
def _column_sums(x, y, m, n, WIDE: tl.constexpr):
    cols = tl.program_id(0) * 128 + tl.arange(0, 128)
    rows = tl.arange(0, 128)
    offsets = rows[:, None] * n + cols
    if WIDE:
        offsets = rows[:, None].to(tl.int64) * n + cols
    total = tl.zeros([128], tl.float32)
    for first in range(0, m, 128):
        total += tl.sum(tl.load(x + offsets, (first + rows < m)[:, None] & (cols < n), 0.0), 0)
        offsets += 128 * n  # grows past 2^31
    tl.store(y + cols, total, cols < n)


def _summed(x, is_wide):
    y = x.new_empty(x.shape[1])
    _column_sums[(triton.cdiv(len(y), 128),)](x.contiguous(), y, *x.shape, is_wide)
    return y


def running_offset(x):
    return _summed(x, is_wide=False)


def running_offset_ok(x):
    return _summed(x, is_wide=True)


for function in (running_offset, running_offset_ok):
    _op(function, lambda x: x.sum(0), {"x": "M N"})


@triton.jit
def _gather(pages, table, y, width, HASHED: tl.constexpr, WIDE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    page = tl.load(table + row)
    if HASHED:  # it wraps on purpose
        page += tl.minimum(tl.abs((page + 3) * 1640531527 % 7), 0)
    if WIDE:
        page = page.to(tl.int64)
    source = pages + page * width  # a page's start overflows
    tl.store(y + row * width + cols, tl.load(source + cols, cols < width), cols < width)


def _gathered(pages, table, is_wide):
    y, width = pages.new_empty(len(table), pages.shape[1]), pages.shape[1]
    grid = (len(table), triton.cdiv(width, 1024))
    _gather[grid](pages.contiguous(), table.contiguous(), y, width, is_wide, is_wide)
    return y


def page_offset(pages, table):
    return _gathered(pages, table, is_wide=False)


def page_offset_ok(pages, table):
    return _gathered(pages, table, is_wide=True)


def _pages_and_table(P, B, D, dtype):
    return torch.randn(P, D, dtype=dtype), harness.inputs.slots(B, P, dtype=torch.int32)


for function in (page_offset, page_offset_ok):
    _op(function, lambda pages, table: pages[table.long()], make=_pages_and_table)


# Determinism and batch invariance.


@triton.jit(do_not_specialize=["n"])  # or a multiple of 16 would be summed in another order
def _row_sums(x, y, n, parts, BLOCK: tl.constexpr):
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(part * BLOCK, n, parts * BLOCK):
        cols = first + tl.arange(0, BLOCK)
        total += tl.load(x + row * n + cols, cols < n, 0.0)
    tl.atomic_add(y + row, tl.sum(total))  # adds in any order


def _row_summed(x, parts=1, block=512):
    y = x.new_zeros(len(x))
    _row_sums[(len(x), parts)](x.contiguous(), y, x.shape[1], parts, block)  # sums
    return y


def atomic_sum(x):
    return _row_summed(x, parts=8 if x.shape[1] > 1024 else 1, block=128)


def sum_ok(x):
    return _row_summed(x)


def block_by_batch(x):
    return _row_summed(x, block=256 if len(x) < 12 else 512)


def unpromised_ok(x):
    return block_by_batch(x)


_BLOCK_OF_THIS_PROCESS = int.from_bytes(os.urandom(4), "little")


def order_by_process(x):
    order = torch.randperm(
        x.shape[1], generator=torch.Generator().manual_seed(_BLOCK_OF_THIS_PROCESS)
    )
    return _row_summed(x[:, order])


_tuned_sums = triton.autotune(
    [triton.Config({"BLOCK": n}) for n in (16, 256)], ["n"], reset_to_zero=["y"]
)(_row_sums)


def order_by_config(x):
    y = x.new_zeros(len(x))
    _tuned_sums[(len(x), 1)](x.contiguous(), y, x.shape[1], 1)
    return y


_BOTH = ["deterministic", "batch_invariant"]
for function, promised in {
    atomic_sum: ["deterministic"],
    sum_ok: _BOTH,
    block_by_batch: _BOTH,
    unpromised_ok: [],
    order_by_process: ["deterministic"],
    order_by_config: ["deterministic"],
}.items():
    _op(function, lambda x: x.sum(1), {"x": "M N"}, invariants=promised)


def has_no_batch(x):
    return x.flip(0).cumsum(0)


_op(has_no_batch, has_no_batch, {"x": "N"}, invariants=["batch_invariant"])


def _packed_sums(x, offsets):
    return torch.stack([x[start:end].sum() for start, end in itertools.pairwise(offsets.tolist())])


@triton.jit
def _segment_sums(x, offsets, y, IS_ALIGNED: tl.constexpr, MULTIPLIES: tl.constexpr):
    sequence = tl.program_id(0)
    start, end = tl.load(offsets + sequence).to(tl.int64), tl.load(offsets + sequence + 1)
    total = tl.zeros([64], tl.float32)
    for first in range(start // 64 * 64 if IS_ALIGNED else start, end, 64):
        tokens = first + tl.arange(0, 64)
        if MULTIPLIES:
            total += tl.load(x + tokens, tokens < end, 0.0) * (tokens >= start)  # keeps NaN
        else:
            total += tl.load(x + tokens, (tokens >= start) & (tokens < end), 0.0)
    tl.store(y + sequence, tl.sum(total))


def _segments_summed(x, offsets, is_aligned=False, multiplies=False):
    y = x.new_empty(len(offsets) - 1)
    _segment_sums[(len(y),)](x.contiguous(), offsets.contiguous(), y, is_aligned, multiplies)
    return y


def tiles_by_position(x, offsets):
    return _segments_summed(x, offsets, is_aligned=True)


def masks_by_product(x, offsets):
    return _segments_summed(x, offsets, is_aligned=True, multiplies=True)


def packed_ok(x, offsets):
    return _segments_summed(x, offsets)


def _packed(B, T, dtype):
    return torch.randn(T, dtype=dtype), harness.inputs.offsets(B, total=T)


for function, promised in {
    tiles_by_position: _BOTH,
    masks_by_product: [],
    packed_ok: _BOTH,
}.items():
    _op(function, _packed_sums, make=_packed, invariants=promised, values=["normal"])


def _masked_sums(x, lengths):
    return x.where(torch.arange(x.shape[1], device=x.device) < lengths[:, None], 0).sum(1)


def _padded_summed(x, lengths, block):
    return _row_summed(
        x.where(torch.arange(x.shape[1], device=x.device) < lengths[:, None], 0), block=block
    )


def block_by_padding(x, lengths):
    return _padded_summed(x, lengths, 16 if x.shape[1] < 300 else 512)


def padded_ok(x, lengths):
    return _padded_summed(x, lengths, 512)


def _padded(B, S, dtype):
    return torch.randn(B, S, dtype=dtype), harness.inputs.lengths(B, S)


for function in (block_by_padding, padded_ok):
    _op(function, _masked_sums, make=_padded, invariants=["batch_invariant"])


# CUDA graphs.

_lengths_on_the_host = {}


def keeps_a_length(x, lengths):
    if not torch.cuda.is_current_stream_capturing():
        _lengths_on_the_host["first"] = int(lengths[0]) if len(lengths) else 0
    first = torch.full_like(lengths[:1], _lengths_on_the_host["first"])
    return padded_ok(x, torch.cat([first, lengths[1:]]))


def synchronises_ok(x, lengths):
    longest = int(lengths.max()) if len(lengths) else 0  # waits for the GPU
    return padded_ok(x[:, :longest], lengths)


for function in (keeps_a_length, synchronises_ok):
    _op(function, _masked_sums, make=_padded)


# Training.


def _product(fault):
    """Return `x * w`, whose backward pass has the named fault."""
    state = {}

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            ctx.x = state["x"] = x.clone()
            return x * w

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            if fault == "frees_what_it_saved":
                x = vars(ctx).pop("x")
            if fault == "changes_what_it_saved":
                return grad * w, ctx.x.mul_(grad).sum(0)
            if fault == "saves_in_a_global":
                x = state["x"]
            dw = (grad * x).sum(0)
            if fault == "returns_its_workspace":
                dw = state.setdefault(dw.shape, torch.empty_like(dw)).copy_(dw)[:]
            if fault == "mixes_up_what_is_needed" and not ctx.needs_input_grad[0]:
                dw = None
            return grad * w, dw

    def function(x, w):
        return Product.apply(x, w)

    function.__name__ = fault
    return function


for name in (
    "frees_what_it_saved",
    "changes_what_it_saved",
    "saves_in_a_global",
    "returns_its_workspace",
    "mixes_up_what_is_needed",
    "product_ok",
):
    _op(_product(name), lambda x, w: x * w, {"x": "M N", "w": "N"})

"""A copy between two layouts, for the rare tensor that no other kernel can address."""

import triton
import triton.language as tl

_SIZES = ["n_rows", "n_middle", "n_inner"]
_STRIDES = ["stride_src_outer", "stride_src_middle", "stride_dst_outer", "stride_dst_middle"]


@triton.jit(do_not_specialize=_SIZES + _STRIDES)
def copy(
    src_ptr, dst_ptr, n_rows, n_middle, n_inner,
    stride_src_outer, stride_src_middle, stride_src_inner,
    stride_dst_outer, stride_dst_middle, stride_dst_inner, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copy an (outer, middle, inner) tensor, where `n_rows` is the size of the first two together.

    A program copies BLOCK elements along the inner axis at a time.
    """
    blocks_per_row = tl.cdiv(n_inner, BLOCK)
    pid = tl.program_id(0).to(tl.int64)
    for block in range(pid, n_rows * blocks_per_row, tl.num_programs(0)):
        outer, middle = block // blocks_per_row // n_middle, block // blocks_per_row % n_middle
        offs = block % blocks_per_row * BLOCK + tl.arange(0, BLOCK)
        src_row = src_ptr + outer * stride_src_outer + middle * stride_src_middle
        src_ptrs = src_row + offs * stride_src_inner
        dst_row = dst_ptr + outer * stride_dst_outer + middle * stride_dst_middle
        dst_ptrs = dst_row + offs * stride_dst_inner
        mask = offs < n_inner
        tl.store(dst_ptrs, tl.load(src_ptrs, mask=mask, other=0), mask=mask)

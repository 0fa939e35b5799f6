"""A copy between two layouts, for the rare tensor that no other kernel can address."""

import triton
import triton.language as tl

_SIZES = ["size", "middles", "inners"]
_STRIDES = ["from_outer", "from_middle", "to_outer", "to_middle"]


@triton.jit(do_not_specialize=_SIZES + _STRIDES)
def copy(
    from_ptr, to_ptr, size, middles, inners, from_outer, from_middle, from_inner,
    to_outer, to_middle, to_inner, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(inners, BLOCK)
    for item in range(tl.program_id(0).to(tl.int64), size * blocks, tl.num_programs(0)):
        outer, middle = item // blocks // middles, item // blocks % middles
        inner = item % blocks * BLOCK + tl.arange(0, BLOCK)
        source = from_ptr + outer * from_outer + middle * from_middle + inner * from_inner
        target = to_ptr + outer * to_outer + middle * to_middle + inner * to_inner
        tl.store(target, tl.load(source, inner < inners, other=0), inner < inners)

"""Attention in one pass over the keys, with grouped heads and an optional causal mask.

harness run --spec examples/flash_attention.py --impl examples/flash_attention.py --op attention
"""

import torch
import triton
import triton.language as tl
from torch.nn.functional import scaled_dot_product_attention as sdpa

import harness

SPEC = harness.Op(
    "attention", lambda q, k, v, causal: sdpa(q, k, v, is_causal=causal, enable_gqa=True),
    {"q": "B H*G L D", "k": "B H S D", "v": "B H S D"}, sizes={"D": [32, 64, 128]},
    arguments={"causal": [True, False]}, dtypes=["float16", "bfloat16", "float32"],
)  # fmt: skip


@triton.jit(do_not_specialize=["queries", "keys", "group"])
def kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, queries, keys, group, scale,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(queries, ROWS)
    head, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * ROWS
    rows, along = first + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    own = (head * queries + rows) * WIDTH + along
    q = tl.load(q_ptr + own, rows < queries, other=0)
    top = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, WIDTH), tl.float32)
    end = keys
    if CAUSAL:
        end = tl.minimum(keys, first + ROWS)
    for start in range(0, end, COLS):
        cols = start + tl.arange(0, COLS)
        at = (head // group * keys + cols[:, None]) * WIDTH + along
        k = tl.load(k_ptr + at, cols[:, None] < keys, other=0)
        v = tl.load(v_ptr + at, cols[:, None] < keys, other=0)
        seen = cols[None, :] < keys
        if CAUSAL:
            seen = seen & (cols[None, :] <= rows)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * fade + tl.sum(p, 1)
        weighted = tl.dot(p.to(v.dtype), v, weighted * fade[:, None], input_precision="ieee")
        top = new_top
    tl.store(out_ptr + own, weighted / total[:, None], rows < queries)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    if not (q.numel() and keys):
        return q.new_zeros(q.shape)
    out, tile = q.new_empty(q.shape), 64 if q.itemsize == 2 else 32
    grid = (batch * heads * triton.cdiv(queries, tile),)
    tensors = (q.contiguous(), k.contiguous(), v.contiguous(), out)
    sizes = (queries, keys, heads // k.shape[1], width**-0.5)
    kernel[grid](*tensors, *sizes, causal, width, tile, tile)
    return out

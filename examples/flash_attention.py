"""Flash attention's forward pass, with grouped-query heads and an optional causal mask.

harness run --spec examples/flash_attention.py --impl examples/flash_attention.py --op attention
"""

import torch
import triton
import triton.language as tl
from torch.nn.functional import scaled_dot_product_attention as sdpa

import harness

# The sizes are the batch, the key heads, the query heads for each of those, the lengths of the
# queries and of the keys, and the head dimension.
SPEC = harness.Op(
    "attention", lambda q, k, v, causal: sdpa(q, k, v, is_causal=causal, enable_gqa=True),
    {"q": "B H*G L D", "k": "B H S D", "v": "B H S D"}, sizes={"D": [32, 64, 128]},
    arguments={"causal": [True, False]}, dtypes=["float16", "bfloat16", "float32"],
)  # fmt: skip


@triton.jit(do_not_specialize=["queries", "keys", "group"])
def kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, queries, keys, group, scale,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Attend with BLOCK_M queries of one head in each program, over BLOCK_N keys at a time.

    `queries` and `keys` are the two sequence lengths, and `group` query heads share each key head.
    `m_i` and `l_i` are the running maximum and sum of an online softmax.
    """
    tiles = tl.cdiv(queries, BLOCK_M)
    head, start_m = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * BLOCK_M
    offs_m, offs_d = start_m + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    offs_q = (head * queries + offs_m) * HEAD_DIM + offs_d
    q = tl.load(q_ptr + offs_q, offs_m < queries, other=0)
    m_i = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    l_i = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    end = keys
    if CAUSAL:
        end = tl.minimum(keys, start_m + BLOCK_M)
    for start_n in range(0, end, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        offs_kv = (head // group * keys + offs_n[:, None]) * HEAD_DIM + offs_d
        k = tl.load(k_ptr + offs_kv, offs_n[:, None] < keys, other=0)
        v = tl.load(v_ptr + offs_kv, offs_n[:, None] < keys, other=0)
        mask = offs_n[None, :] < keys
        if CAUSAL:
            mask = mask & (offs_n[None, :] <= offs_m)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(mask, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 1))
        p, alpha = tl.exp(scores - m_new[:, None]), tl.exp(m_i - m_new)
        l_i = l_i * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
        m_i = m_new
    tl.store(out_ptr + offs_q, acc / l_i[:, None], offs_m < queries)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    (batch, heads, queries, head_dim), keys = q.shape, k.shape[2]
    if not (q.numel() and keys):
        return q.new_zeros(q.shape)
    out, block = q.new_empty(q.shape), 64 if q.itemsize == 2 else 32
    grid = (batch * heads * triton.cdiv(queries, block),)
    tensors = (q.contiguous(), k.contiguous(), v.contiguous(), out)
    sizes = (queries, keys, heads // k.shape[1], head_dim**-0.5)
    kernel[grid](*tensors, *sizes, causal, head_dim, block, block)
    return out

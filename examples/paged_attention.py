"""One decoding step of attention over a paged key-value cache, with grouped query heads.

harness check --spec examples/paged_attention.py
"""

import torch
import triton
import triton.language as tl

import harness


def reference(q, k_cache, v_cache, block_table, lengths):
    group, outputs = q.shape[1] // k_cache.shape[2], []
    for query, pages, length in zip(q, block_table.long(), lengths.tolist(), strict=True):
        k, v = (cache[pages].flatten(0, 1)[:length].float() for cache in (k_cache, v_cache))
        scores = torch.einsum("hd,nhd->hn", query.float(), k.repeat_interleave(group, 1))
        weights = (scores * q.shape[2] ** -0.5).softmax(-1)
        outputs.append(torch.einsum("hn,nhd->hd", weights, v.repeat_interleave(group, 1)))
    return torch.stack(outputs).to(q.dtype)


def inputs(B=3, H=2, G=2, D=32, PAGES=4, PAGE=16, dtype=torch.float32):
    q = torch.randn(B, H * G, D, dtype=dtype)
    k_cache, v_cache = torch.randn(2, B * PAGES, PAGE, H, D, dtype=dtype)
    block_table = harness.inputs.block_table(B, PAGES)
    return q, k_cache, v_cache, block_table, harness.inputs.lengths(B, capacity=PAGES * PAGE)


@triton.jit
def kernel(
    q_ptr, k_ptr, v_ptr, table_ptr, lengths_ptr, out_ptr, scale, heads, group, pages, page, d,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Compute one query head of one sequence in each program, with an online softmax."""
    pid = tl.program_id(0).to(tl.int64)
    sequence, kv_head = pid // (heads * group), pid % (heads * group) // group
    offs_d = tl.arange(0, BLOCK_D)
    q = tl.load(q_ptr + pid * d + offs_d, offs_d < d, other=0).to(tl.float32)
    length = tl.load(lengths_ptr + sequence)
    row_max, row_sum, acc = -float("inf"), 0.0, tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, length, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)
        block = tl.load(table_ptr + sequence * pages + offs_n // page, offs_n < length, other=0)
        slots = block.to(tl.int64) * page + offs_n % page
        offsets = (slots[:, None] * heads + kv_head) * d + offs_d[None, :]
        mask = (offs_n[:, None] < length) & (offs_d[None, :] < d)
        k = tl.load(k_ptr + offsets, mask, other=0).to(tl.float32)
        v = tl.load(v_ptr + offsets, mask, other=0).to(tl.float32)
        scores = tl.where(offs_n < length, tl.sum(k * q[None, :], 1) * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 0))
        shift = tl.where(new_max == -float("inf"), 0.0, new_max)
        weights, rescale = tl.exp(scores - shift), tl.exp(row_max - shift)
        acc = acc * rescale + tl.sum(weights[:, None] * v, 0)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 0)
    tl.store(out_ptr + pid * d + offs_d, acc / row_sum, offs_d < d)


def paged_attention(q, k_cache, v_cache, block_table, lengths):
    (batch, query_heads, d), (page, heads) = q.shape, k_cache.shape[1:3]
    tensors = [x.contiguous() for x in (q, k_cache, v_cache, block_table, lengths)]
    out = torch.empty_like(tensors[0])
    sizes = (heads, query_heads // heads, block_table.shape[1], page, d)
    kernel[(batch * query_heads,)](*tensors, out, d**-0.5, *sizes, 64, triton.next_power_of_2(d))
    return out


SPEC = harness.Op(
    "paged_attention",
    reference,
    make=inputs,
    function=paged_attention,
    sizes={"D": [32, 80], "PAGE": [8, 16], "G": [1, 2, 3]},
    dtypes=["float32", "float16", "bfloat16"],
)
SUPPORTS = {"paged_attention": {"non_empty": True}}

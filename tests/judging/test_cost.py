"""The flops that are counted for a reference."""

import torch
from torch.nn import functional as F

from harness.judging.cost import count_on_meta


def test_a_causal_mask_does_not_discount_a_projection_as_wide_as_the_sequence_is_long():
    x, weight = torch.empty(2, 4, 64, 16, device="meta"), torch.empty(64, 64, device="meta")

    def block():
        heads = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return F.linear(heads.transpose(1, 2).reshape(2, 64, 64), weight)

    attention, projection = 2 * 2 * 8 * (64 * 65 // 2) * 16, 2 * 128 * 64 * 64
    assert count_on_meta(block).flops == attention + projection

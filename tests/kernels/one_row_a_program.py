"""Right for the last dim. Tests plant faults in copies of it."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x_ptr, out_ptr, scratch_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    at = tl.arange(0, BLOCK)
    inside = at < n
    offsets = row * n + at
    x = tl.load(x_ptr + offsets, inside, other=float("-inf")).to(tl.float32)
    shifted = x - tl.max(x, 0)
    terms = tl.exp(shifted)
    total = tl.sum(terms, 0)
    y = shifted - tl.log(total)
    tl.store(out_ptr + offsets, y, inside)


def log_softmax(x, dim, half_to_float=False):
    x, n = x.contiguous(), x.shape[-1]
    out, scratch = torch.empty_like(x), x.new_zeros(1)
    grid = (x.numel() // n,)
    kernel[grid](x, out, scratch, n, triton.next_power_of_2(n))
    return out

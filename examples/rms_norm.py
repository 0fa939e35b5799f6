"""RMSNorm, as an example of an op of your own: its reference, its spec and a Triton kernel.

harness run --spec examples/rms_norm.py --impl examples/rms_norm.py --op rms_norm
"""

import torch
import triton
import triton.language as tl

import harness


def reference(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


# `x` has the case's full shape, and `weight` has the size of its last dim.
SPEC = harness.Op("rms_norm", reference, {"x": "full", "weight": "last"}, arguments={"eps": [1e-6]})
# The harness skips the cases that lie outside these limits.
SUPPORTS = {"rms_norm": {"dtypes": ["float32", "float16", "bfloat16"], "max_length": 32768}}


@triton.jit
def kernel(x_ptr, weight_ptr, out_ptr, n, eps, BLOCK: tl.constexpr):
    """Normalise one row of `n` elements in each program. BLOCK is at least `n`."""
    start, offs = tl.program_id(0).to(tl.int64) * n, tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + offs, offs < n, other=0).to(tl.float32)
    weight = tl.load(weight_ptr + offs, offs < n, other=0).to(tl.float32)
    tl.store(out_ptr + start + offs, x * tl.rsqrt(tl.sum(x * x) / n + eps) * weight, offs < n)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    n, out = x.shape[-1], x.new_empty(x.shape)
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16) or n > 32768:
        raise RuntimeError(f"no kernel for rows of {n} {x.dtype}")
    if x.numel():
        block = triton.next_power_of_2(n)
        kernel[(x.numel() // n,)](x.contiguous(), weight.contiguous(), out, n, eps, block)
    return out

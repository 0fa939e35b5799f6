"""Right: a Triton kernel as people write one for NVIDIA, with all that the interpreter lacks."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

SUPPORTS = {
    "log_softmax": {
        "dtypes": ["float32", "bfloat16", "float16"],
        "dims": [-1],
        "layouts": ["contiguous", "offset"],
        "min_length": 1,
        "max_length": 16384,
    }
}


@triton.autotune([triton.Config({"ROWS": rows}, num_warps=4) for rows in (2, 8)], key=["n"])
@triton.jit
def rows_kernel(x_ptr, out_ptr, m, n, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    col = tl.arange(0, BLOCK)[None, :]
    mask = row < m and col < n
    x = tl.load(x_ptr + row * n + col, mask, other=float("-inf")).to(tl.float32)
    shifted = x - tl.max(x, 1)[:, None]
    total = tl.sum(libdevice.fast_expf(shifted), 1)
    tl.store(out_ptr + row * n + col, shifted - libdevice.fast_logf(total)[:, None], mask)


def log_softmax(x, dim, half_to_float=False):
    assert x.is_cuda and x.device.type == "cuda"
    assert x.dtype in (torch.float32, torch.bfloat16, torch.float16) and x.is_contiguous()
    assert x.dim() and dim in (-1, x.dim() - 1) and 0 < x.shape[-1] <= 16384
    m, n = x.numel() // x.shape[-1], x.shape[-1]
    out = torch.empty(x.shape, dtype=torch.float32 if half_to_float else x.dtype, device="cuda")
    with torch.cuda.device(x.device):
        rows_kernel[lambda meta: (triton.cdiv(m, meta["ROWS"]),)](
            x, out, m, n, triton.next_power_of_2(n)
        )
    return out

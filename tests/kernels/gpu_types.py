"""Right kernels that rely on the types that scalars and float8 have on a GPU."""

import torch
import triton
import triton.language as tl

from harness import Op

SPECS = [
    Op("scale", lambda x, s, flip: -x * s, arguments={"s": [0.3], "flip": [True]}),
    Op("round_trip", lambda x: (x * 256).clamp(-448, 448).to(torch.float8_e4m3fn).float()),
    Op("square", lambda x: x @ x, {"x": "M N"}, sizes={"M": 16, "N": 16}),
]


@triton.jit
def kernel(x_ptr, out_ptr, s, flip, tiny: tl.float64, OP: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + at)
    if flip:
        x = -x
    if OP == "scale":
        x = x * s.to(tl.float32) * (tiny > 0)
    elif OP == "round_trip":
        x = (x * 256).to(tl.float8e4nv).to(tl.float32)
    else:
        x = tl.dot(x, x)
    tl.store(out_ptr + at, x)


def launch(op, x, s=1.0, flip=False):
    kernel[(1,)](x.contiguous(), out := x.new_empty(x.shape), s, flip, 1e-300, op)
    return out


def scale(x, s, flip):
    return launch("scale", x, s, flip)


def round_trip(x):
    return launch("round_trip", x)


def square(x):
    return launch("square", x)

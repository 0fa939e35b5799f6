"""A table of `tl` operations and idioms, which must give the same on a GPU and in the interpreter.

Each row is the body of a kernel that computes `r` from the 16 elements of `x` and `y`. As a script,
this writes what each gives to a JSON file: on the GPU, or with TRITON_INTERPRET=1 in a worker's
interpreter. `tests/golden/idioms.json` is its output on an H200, with Triton 3.6.
"""

import importlib.util
import json
import os
import re
import sys
import tempfile
import textwrap
from pathlib import Path

import torch

NAN, INF = float("nan"), float("inf")
EDGES = [NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, 3.0, 1e-3, 100.7, -300.2, 6e4]
OTHERS = [1.0, INF, INF, 0.0, 0.0, NAN, 0.0, -0.5, 0.25, 2.5, 2.0, -2.0, 7.0, 3.0, 7.0, 6e4]
PLAIN = [0.37 * (i * 7 % 16) - 2.9 for i in range(16)]
POSITIVE = [1 + 1.01 * i / 16 for i in range(16)]
TINY = [1e-45, 1e-40, -1e-40, 1.1e-38, 1.2e-38, 1e-30, 6e-8, 3e-8, 6e-5, 1e-7, 3e38, -3e38] + [
    1
] * 4
LARGE = [
    2.0**31,
    -(2.0**31),
    2.0**32,
    2.0**63,
    -1e30,
    127.5,
    128,
    255.9,
    256,
    -128.9,
    -129,
    4e4,
    7e4,
]
EXPONENTS = [-200, -149, -140, -127, -126, -104, -100, -88, -87, -20, 20, 88, 89, 127, 128, 200]
WHOLE = [0, 1, -1, 2, -2, 7, -7, 8, -8, 100, -100, 127, -128, 2**24 + 1, 2**31 - 1, -(2**31)]
DIVISORS = [1, 2, 2, -3, 3, 2, 2, -3, -3, 7, 7, 2, 5, 3, 2**31 - 1, 2]
NAN_FIRST = [NAN, -9.0, *PLAIN[2:]]
TIES = [1.0, 3.0, 0.0, 3.0, -2.0, 3.0, -2.0, 0.0] * 2


def floats(x=EDGES, y=OTHERS, dtype=torch.float32):
    return [
        torch.tensor((values + [1] * 16)[:16], dtype=torch.float64).to(dtype) for values in (x, y)
    ]


def integers(dtype=torch.int32, x=WHOLE, y=DIVISORS):
    return [torch.tensor(values).to(dtype) for values in (x, y)]


def rows_for(inputs, *bodies):
    return [(body if "r =" in body else f"r = {body}", inputs) for body in bodies]


ARITHMETIC = ("x + y", "x - y", "x * y", "x / y", "x % y", "-x", "tl.abs(x)", "x * 0.1", "x + 1")
COMPARISONS = ("x == y", "x != y", "x < y", "x >= y", "tl.where(x > y, x, 0)")
EXTREMES = (
    *("tl.maximum(x, y)", "tl.minimum(x, y)", "max(x, y)", "min(x, y)", "max(x, y, 2.0)"),
    "tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)",
    "tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)",
    *("tl.clamp(x, 0.0, 2.0)", "tl.abs(tl.clamp(x, -1.0, 1.0))"),
    "tl.clamp(x, -1.0, 1.0, propagate_nan=tl.PropagateNan.ALL)",
)
REDUCTIONS = (
    *("tl.max(x, 0)", "tl.min(x, 0)", "tl.argmax(x, 0)", "tl.argmin(x, 0)", "tl.sum(x, 0)"),
    *("tl.max(x, 0, return_indices=True)[0]", "tl.min(x, 0, return_indices=True)[0]"),
    *("tl.cumsum(x, 0)", "tl.cumsum(x, 0, reverse=True)", "tl.reduce(x, 0, larger)"),
    *("tl.associative_scan(x, 0, larger)", "tl.associative_scan(x, 0, builtin_max)"),
)
FUNCTIONS = ("exp", "exp2", "log", "log2", "sqrt", "sqrt_rn", "rsqrt", "sigmoid", "floor", "ceil")
LIBDEVICE = (
    "tanh",
    "log1p",
    "expm1",
    "rint",
    "round",
    "trunc",
    "isnan",
    "isinf",
    "signbit",
    "llrint",
)
INTEGER_TYPES = ("int1", "int8", "uint8", "int16", "int32", "uint32", "int64")
SQUARE = "a = x[:, None] * y[None, :]\n"
BLOCK_POINTER = (
    "tl.load(tl.make_block_ptr(x_ptr, (n,), (1,), (0,), (16,), (0,)), boundary_check=(0,), "
)

TABLE = [
    *(
        row
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)
        for row in (
            *rows_for(floats(dtype=dtype), *ARITHMETIC, *COMPARISONS, *EXTREMES),
            *rows_for(floats(NAN_FIRST, dtype=dtype), *REDUCTIONS[:7], *REDUCTIONS[9:]),
            *rows_for(floats(TIES, dtype=dtype), *REDUCTIONS),
            *rows_for(floats(dtype=dtype), BLOCK_POINTER + 'padding_option="nan")'),
            *rows_for(floats(dtype=dtype), BLOCK_POINTER + 'padding_option="zero")'),
            *rows_for(floats(PLAIN, dtype=dtype), "tl.atomic_add(y_ptr + i, x)\nr = tl.load(y_ptr + i)"),
        )
    ),
    *rows_for(floats(), *(f"tl.{name}(x)" for name in (*FUNCTIONS, "erf")), "tl.fdiv(x, y)"),
    *rows_for(floats(PLAIN), "tl.sin(x)", "tl.cos(x)", "tl.softmax(x)", "tl.cumprod(x, 0)"),
    *rows_for(floats(TINY), *(f"tl.{name}(x)" for name in FUNCTIONS), "x * 0.5", "1 / x", "x / x"),
    *rows_for(floats(TINY), "tl.maximum(x, 0.0)", "x > 0", "libdevice.rsqrt(x)", "libdevice.log(x)"),
    *rows_for(floats(EXPONENTS), "tl.exp(x)", "tl.exp2(x)", "tl.sigmoid(x)", "libdevice.exp(x)"),
    *rows_for(floats(), *(f"libdevice.{name}(x)" for name in LIBDEVICE), "libdevice.fmod(x, y)"),
    *rows_for(floats(), "libdevice.pow(x, y)", "libdevice.pow(x, 2)", "libdevice.pow(2.0, y)"),
    *rows_for(floats(), "libdevice.isnan(x) + libdevice.isinf(x)", "libdevice.copysign(y, -x)"),
    *rows_for(floats(POSITIVE, POSITIVE), "tl.fma(x, y, -tl.load(x_ptr + 3) * tl.load(y_ptr + 3))"),
    *rows_for(floats([1 + 2**-12] * 16, [1 + 2**-11] * 16), "tl.fma(x, x, -y)"),
    *rows_for(floats([2048, *[1] * 15], dtype=torch.float16), "tl.sum(x, 0) > 2056"),
    *rows_for(floats([6e4, 6e4, -6e4, 6e4] * 4, dtype=torch.float16), "tl.sum(x, 0)"),
    *rows_for(floats([6e4] * 8 + [-6e4] * 8, dtype=torch.float16), "tl.sum(x.to(tl.float32), 0)"),
    *rows_for(floats(TIES), "tl.sort(x)", "tl.sort(x, descending=True)", "tl.flip(x, 0)"),
    # Casts.
    *(
        row
        for values in (EDGES, TINY, LARGE)
        for row in rows_for(
            floats(values),
            *(f"x.to(tl.{name})" for name in ("float16", "bfloat16", *INTEGER_TYPES)),
            *(f"x.to(tl.{name}).to(tl.float32)" for name in ("float8e4nv", "float8e5")),
            *(f'x.to(tl.{name}, fp_downcast_rounding="rtz")' for name in ("float16", "bfloat16")),
        )
    ),
    *rows_for(floats(dtype=torch.float16), "x.to(tl.bfloat16)", "x.to(tl.int8)", "x.to(tl.int32)"),
    *rows_for(floats(dtype=torch.bfloat16), "x.to(tl.float16)", "x.to(tl.int8)", "x.to(tl.int1)"),
    *rows_for(floats(LARGE, dtype=torch.float64), "x.to(tl.int32)", "x.to(tl.int64)", "x * 0.1"),
    *rows_for(floats(dtype=torch.float64), "x.to(tl.int32)", "x.to(tl.int64)", "x.to(tl.bfloat16)"),
    *rows_for(integers(), *(f"x.to(tl.{name})" for name in ("float32", "bfloat16", *INTEGER_TYPES))),
    *rows_for(integers(), "x.to(tl.float32, bitcast=True) == 0", "x.to(tl.uint32).to(tl.float32)"),
    # Integers and masks.
    *(
        row
        for dtype in (torch.int32, torch.int8, torch.uint8, torch.int64)
        for row in rows_for(
            integers(dtype),
            *(*ARITHMETIC, "x // y", "x < y", "~x", "x & y", "x ^ y", "x >> 3", "x << 3"),
            *("x >> (i % 7).to(x.dtype)", "tl.cdiv(x, 4)", "min(x, y)", "tl.maximum(x, y)"),
            *("tl.sum(x, 0)", "tl.max(x, 0)", "tl.argmin(x, 0)", "tl.cumsum(x, 0)"),
            *("tl.xor_sum(x, 0)", "tl.atomic_max(y_ptr + i, x)\nr = tl.load(y_ptr + i)"),
        )
    ),
    *rows_for(integers(), "tl.umulhi(x, y)", "tl.umulhi(x.to(tl.uint32), y.to(tl.uint32))"),
    *rows_for(integers(torch.int64), "tl.umulhi(x, y)"),
    *rows_for(integers(), "x.to(tl.uint32) < y", "x.to(tl.uint32) >> 4", "x.to(tl.uint32) // 3"),
    *rows_for(integers(), "x << (i * 4)", "x >> (i * 4)", "tl.histogram(i % 8 * 2, 16)"),
    *rows_for(integers(), "tl.histogram(i + 1, 16)", "tl.histogram(i, 16, mask=i > 3)"),
    *rows_for(integers(), "tl.gather(x, 15 - i, 0)", "tl.randint(7, i)", "tl.rand(big, i)"),
    *rows_for(
        floats(),
        *(f"(x > 0) {operator} (y > 0)" for operator in ("+", "-", "*", "<", "and", "or", "^")),
        *("not x > 0", "~(x > 0)", "-(x > 0)", "(x > 0) * 2", "(x > 0) * x", "tl.sum(x > 0, 0)"),
        *("tl.max(x > 0, 0)", "tl.cumsum(x > 0, 0)", "tl.where(i % 3, x, y)"),
        *("(scale > 0) & (x > 0)", "(n > 3) + (i > 3)", "tl.full((16,), n > 3, tl.int1)"),
    ),
    # Matrix products.
    *(
        row
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
        for row in rows_for(
            floats(POSITIVE, POSITIVE, dtype),
            SQUARE + "r = tl.max(tl.dot(a, a), 1)",
            SQUARE + 'r = tl.max(tl.dot(a, a.T, input_precision="ieee"), 1)',
            SQUARE + 'r = tl.max(tl.dot(a, a, input_precision="tf32x3"), 1)',
            SQUARE + 'r = tl.max(tl.dot(a, a, input_precision="bf16x3"), 1)',
            SQUARE + 'r = tl.max(tl.dot(a, a, input_precision="bf16x6"), 1)',
            SQUARE + "r = tl.max(tl.dot(a, tl.trans(a), allow_tf32=False), 1)",
        )
    ),
    *rows_for(integers(torch.int8), "a = tl.broadcast_to(x[:, None], 16, 32)\nr = tl.max(tl.dot(a, a.T), 1)"),
    *rows_for(
        floats(POSITIVE, POSITIVE),
        "a = tl.broadcast_to(x[:, None], 16, 32).to(tl.float8e4nv)\nr = tl.max(tl.dot(a, a.T), 1)",
        SQUARE + "b = tl.sum(tl.reshape(a, 16, 4, 4), 2)\nr = tl.max(tl.dot(b, b.T), 1)",
    ),
    # Python in a kernel: loops, scalars, constants and what the compiler refuses.
    *rows_for(
        floats(PLAIN, POSITIVE),
        "r = x\nfor k in range(3):\n    r += k.to(tl.float32)",
        "r = i\nfor k in tl.range(2, n, 4):\n    r += (k - 7) // 2 + (k - 7) % 4",
        "r = i\nfor k in range(1, 4):\n    r += k * 2**30 > 0",
        "r = i\nfor k in tl.static_range(3):\n    r += (k - 7) // 2",
        "r = i.to(tl.int64)\nfor k in range(big, big + 2):\n    r += k * 2",
        "r = i\nfor k in range(n, 0, -2):\n    r += k",
        "r = i\nfor k in range(n, 0, 9 - n):\n    r += k",
        "r = x\nfor k in range(1, 4):\n    r += k / 3",
        "r = x\nfor k in range(2):\n    r += tl.load(y_ptr + tl.multiple_of(k * 4, 4))",
        "r = x\nfor k in range(3):\n    r += 1 if k == 1 else 0.5",
        "r = x\nk = 0\nwhile k < n:\n    r += 1\n    k += 4",
        "a, b = 0.1, 7\nr = x * a.to(tl.float32) + (-b) // 2",
        "a: tl.float32 = 0.1\nr = x.to(tl.float64) * a",
        "a: tl.constexpr = 0.1\nr = x.to(tl.float64) * a",
        "a = 0.1\nr = x.to(tl.float64) * a",
        "a = 7\nr = i + -a // 2",
        *("i + -SIZE // 3", "i + SIZE.value", "x * scale", "x.to(tl.float64) * scale", "i - big"),
        *("-big // 7 + i", "big * 2 + i", "i + min(n, SIZE) + max(SIZE, 3)", "i + min(n, 20) // -2"),
        *("min(scale, float('nan')) + i", "i + one", "i + one.to(tl.int64)", "x * flag"),
        *("x if flag and n > 3 else y", "x if not flag else y", "x + halved(SIZE)", "x + halved(n)"),
        *("x * CONSTANT", "x * PLAIN_GLOBAL", "x ** 2", "x if x > 0 else y", "i + int(n)"),
        *("i + abs(n)", "x + (0 < n < 99)", "x[3]", "tl.exp(x.to(tl.float16))", "tl.exp(i)"),
        "r = x\nfor k in range(n):\n    break",
        "r = x\nfor k in range(n):\n    if k > 2:\n        continue\n    r += 1",
        "r = x\nfor k in range(n):\n    return",
        "r = x\nfor k in (1, 2):\n    r += k",
        "r = 0\nfor k in range(n):\n    r += x",
        "r = x.to(tl.float16)\nfor k in range(n):\n    r = r + x",
        "if n > 3:\n    r = x\nelse:\n    r = i",
        "if n > 3:\n    r = x",
        "r = x\nif n > 99:\n    r = undefined",
        "r = x + tl.sum(tl.zeros((n,), tl.float32))",
        "r = x\nassert n < 3",
        "r = x\ntl.device_assert(n < 3)",
        "r = x\ntl.assume(n > 0)",
        "r = x\ntl.static_assert(SIZE < 3)",
        "a, b = tl.split(tl.reshape(x, 8, 2))\nr = tl.interleave(b, a)",
        "r = tl.reshape(tl.permute(tl.reshape(x, 2, 2, 4), 2, 0, 1), 16)",
        "r = tl.load(x_ptr + i, i < n, other=-float('inf'))",
        "tl.store(y_ptr + i, i > 3)\nr = tl.load(y_ptr + i)",
        "tl.atomic_min(y_ptr + i, x)\nr = tl.load(y_ptr + i)",
        "r = tl.atomic_xchg(y_ptr + i, x, mask=i < 16)",
        "r = tl.load(x_ptr + tl.max_contiguous(tl.multiple_of(i, 16), 16))",
    ),
]  # fmt: skip

HEADER = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

CONSTANT = tl.constexpr(2.0)
PLAIN_GLOBAL = 2.0

@triton.jit
def larger(a, b):
    return tl.maximum(a, b)

@triton.jit
def builtin_max(a, b):
    return max(a, b)

@triton.jit
def halved(value):
    return -value // 3
"""
KERNEL = """
@triton.jit
def kernel_{number}(x_ptr, y_ptr, floats, integers, bits, n, one, big, scale, flag, SIZE: tl.constexpr):
    i = tl.arange(0, 16)
    x = tl.load(x_ptr + i)
    y = tl.load(y_ptr + i)
{body}
    if r.dtype.is_floating():
        tl.store(floats + i, r.to(tl.float64))
        tl.store(bits, -r.dtype.fp_mantissa_width)
    else:
        tl.store(integers + i, r.to(tl.int64))
        tl.store(bits, r.dtype.primitive_bitwidth)
"""


def name_of(body, inputs):
    first = ", ".join(f"{value:g}" for value in inputs[0][:2].tolist())
    return f"{body} # {str(inputs[0].dtype).removeprefix('torch.')} [{first}, ...]"


def result_of(kernel, inputs, device):
    """The result's type and values; "refused" by the compiler; or else the error."""
    outputs = [torch.zeros(16, dtype=d, device=device) for d in (torch.double, *[torch.long] * 2)]
    try:
        kernel[(1,)](
            *(x.clone().to(device) for x in inputs), *outputs, 11, 1, 2**31 + 5, 0.1, True, 16
        )
    except Exception as error:
        if re.search("Compil|Unsupported|during parsing", repr(error)):
            return "refused"
        return f"{type(error).__name__}: {error}"[:300]
    bits = int(outputs[2][0])
    values = " ".join(map(repr, outputs[bits > 0].tolist()))
    return f"int{bits}: {values}" if bits > 0 else f"float{-bits}: {values}"


def results(share=0, shares=1):
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted:
        from harness.devices import emulation
        from harness.devices.vendors.facts import VENDORS

        emulation.install(VENDORS["cpu"])
    rows = TABLE[share::shares]
    bodies = (textwrap.indent(body, "    ") for body, _ in rows)
    kernels = (KERNEL.format(number=n, body=body) for n, body in enumerate(bodies))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "idiom_kernels.py")).write_text(HEADER + "".join(kernels))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return {
            name_of(*row): result_of(
                getattr(module, f"kernel_{n}"), row[1], "cpu" if interpreted else "cuda"
            )
            for n, row in enumerate(rows)
        }


if __name__ == "__main__":  # two more arguments, as in `out.json 3 8`, choose a share of the table
    Path(sys.argv[1]).write_text(json.dumps(results(*map(int, sys.argv[2:])), indent=0) + "\n")

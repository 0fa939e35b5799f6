"""The ops of `planted_slowdowns.py`. With PLANTED set, each is slower for a cause of its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

import harness

PLANTED = False


# The references detach their input, so that no backward pass is timed.
def _softmax_reference(x: torch.Tensor) -> torch.Tensor:
    return x.detach().softmax(-1)


def _square_reference(x: torch.Tensor) -> torch.Tensor:
    return x.detach() @ x.detach().T


def _double_reference(x: torch.Tensor) -> torch.Tensor:
    return x.detach() * 2


def _softmax_rows(x_ptr, out_ptr, m, n, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), m, tl.num_programs(0)):
        x = tl.load(x_ptr + row * n + offs, offs < n, other=float("-inf")).to(tl.float32)
        exps = tl.exp(x - tl.max(x))
        tl.store(out_ptr + row * n + offs, exps / tl.sum(exps), offs < n)


softmax_kernel = triton.jit(_softmax_rows)
unspecialised_kernel = triton.jit(_softmax_rows, do_not_specialize=["n"])
_WARPS = (32,) if PLANTED else (4, 32)
tuned_kernel = triton.autotune([triton.Config({}, w, s) for w in _WARPS for s in (1, 2)], ["n"])(
    softmax_kernel
)


@triton.jit
def accumulator_kernel(x_ptr, out_ptr, m, n, BLOCK: tl.constexpr):
    offs, row = tl.arange(0, BLOCK), tl.program_id(0)
    x = tl.load(x_ptr + row * n + offs, offs < n, other=float("-inf")).to(ACCUMULATOR)
    exps = tl.exp(x - tl.max(x))
    tl.store(out_ptr + row * n + offs, (exps / tl.sum(exps)).to(tl.float32), offs < n)


ACCUMULATOR = tl.constexpr(tl.float64 if PLANTED else tl.float32)
WIDENS = tl.constexpr(PLANTED)


@triton.jit
def square_kernel(x_ptr, out_ptr, m, n, MAY_WIDEN: tl.constexpr):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    cols = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    acc = tl.zeros((128, 128), tl.float32)
    for start in range(0, n, 32):
        k = start + tl.arange(0, 32)
        a = tl.load(x_ptr + rows * n + k[None, :], (rows < m) & (k[None, :] < n), other=0)
        b = tl.load(x_ptr + cols * n + k[:, None], (cols < m) & (k[:, None] < n), other=0)
        if MAY_WIDEN and WIDENS:
            acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
        else:
            acc = tl.dot(a, b, acc)
    tl.store(out_ptr + rows * m + cols, acc, (rows < m) & (cols < m))


def _softmax(
    x: torch.Tensor, kernel: Any = softmax_kernel, programs: int = 0, **options: Any
) -> Any:
    (m, n), out = x.shape, torch.empty_like(x)
    kernel[(programs or m,)](x, out, m, n, BLOCK=triton.next_power_of_2(n), **options)
    return out


def _square(x: torch.Tensor, may_widen: bool = False, stages: int = 4) -> torch.Tensor:
    (m, n), tiles = x.shape, triton.cdiv(len(x), 128)
    out = x.new_empty(m, m)
    square_kernel[(tiles, tiles)](x, out, m, n, may_widen, num_warps=8, num_stages=stages)
    return out


@functools.cache
def _twos(length: int, like_dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full((length,), 2, dtype=like_dtype, device=device)


def register_cap(x: torch.Tensor) -> torch.Tensor:
    return _softmax(x, maxnreg=24 if PLANTED else None)


def needless_copy(x: torch.Tensor) -> torch.Tensor:
    return _softmax(x.clone() if PLANTED else x)


def small_grid(x: torch.Tensor) -> torch.Tensor:
    return _softmax(x, programs=32 if PLANTED else 0)


def unknown_alignment(x: torch.Tensor) -> torch.Tensor:
    return _softmax(x, unspecialised_kernel if PLANTED else softmax_kernel)


def wait_for_device(x: torch.Tensor) -> torch.Tensor:
    if PLANTED:
        torch.cuda.current_stream().synchronize()
    return _softmax(x)


def lost_config(x: torch.Tensor) -> torch.Tensor:
    return _softmax(x, tuned_kernel)


def double_precision(x: torch.Tensor) -> torch.Tensor:
    return _softmax(x, accumulator_kernel)


def widened_product(x: torch.Tensor) -> torch.Tensor:
    return _square(x, may_widen=True)


def no_pipelining(x: torch.Tensor) -> torch.Tensor:
    return _square(x, stages=1 if PLANTED else 4)


def broadcast_in_aten(x: torch.Tensor) -> torch.Tensor:
    return x * (_twos(x.shape[1], x.dtype, x.device) if PLANTED else 2)


def unused_scratch(x: torch.Tensor) -> torch.Tensor:
    """Take more memory and no more time."""
    scratch = torch.empty_like(x) if PLANTED else None
    return (_softmax(x), scratch)[0]


def unchanged(x: torch.Tensor) -> torch.Tensor:
    return _softmax(x)


_FUNCTIONS: dict[Callable[..., Any], list[Callable[..., Any]]] = {
    _softmax_reference: [
        *(register_cap, needless_copy, small_grid, unknown_alignment, wait_for_device),
        *(lost_config, double_precision, unused_scratch, unchanged),
    ],
    _square_reference: [widened_product, no_pipelining],
    _double_reference: [broadcast_in_aten],
}
SPECS = [
    harness.Op(function.__name__, reference, {"x": "full"})
    for reference, functions in _FUNCTIONS.items()
    for function in functions
]

"""Kernels on which Triton's own interpreter and a GPU disagree, each beside a correct one."""

import sys

import torch
import triton
import triton.language as tl

import harness

FACTOR = 2.0
helpers = sys.modules[__name__]  # as a library's module of helpers


@tl.constexpr
def _at_compile_time(number):
    return number + 1


@triton.jit
def _same(values):
    return values


@triton.jit(do_not_specialize=["n"])
def _elementwise(x, out, n, HOW: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if HOW == "true_hint":
        offsets = tl.max_contiguous(tl.multiple_of(offsets, BLOCK), BLOCK)
    source = offsets
    if HOW == "false_hint":
        source = tl.max_contiguous(n - 1 - offsets, BLOCK)
    if HOW == "unstored_false_hint":  # as a matmul wraps its row offsets
        source = tl.max_contiguous(tl.multiple_of(offsets % n, BLOCK), BLOCK)
    values = tl.load(x + source, (offsets < n) & (source < n), 0)
    if HOW == "plain_global":
        values *= FACTOR
    elif HOW == "through_helpers":
        values = helpers._same(values).to(tl.float32) * _at_compile_time(1)
    elif HOW == "clamp":
        values = tl.clamp(values, -1.0, 1.0)
    elif HOW == "clamp_with_nan":
        values = tl.clamp(values, -1.0, 1.0, tl.PropagateNan.ALL)
    elif HOW == "loop_variable":
        for step in range(2, n.to(tl.int32) * 0 + 3):
            values *= step.to(tl.float32)
    else:
        values *= 2
    tl.store(out + offsets, values, offsets < n)


@triton.jit
def _breaks(x, out, n, HOW: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for _ in range(n):
        tl.store(out + offsets, tl.load(x + offsets, offsets < n) * 2, offsets < n)
        break


def _launcher(how, kernel=_elementwise):
    def launch(x):
        out = torch.empty(x.shape, device=x.device)
        kernel[(triton.cdiv(len(x), 4096),)](x.contiguous(), out, len(x), how, 4096)
        return out

    return launch


plain_global, uses_break = _launcher("plain_global"), _launcher("", _breaks)
clamp, clamp_with_nan = _launcher("clamp"), _launcher("clamp_with_nan")
through_helpers = _launcher("through_helpers")
true_hint, false_hint = _launcher("true_hint"), _launcher("false_hint")
unstored_false_hint, loop_variable = _launcher("unstored_false_hint"), _launcher("loop_variable")


@triton.jit
def _max_with_index(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    largest, _ = tl.max(tl.load(x + offsets, offsets < n, -float("inf")), 0, return_indices=True)
    tl.store(out, largest)


def max_with_index(x):
    out = x.new_empty(())
    _max_with_index[(1,)](x.contiguous(), out, len(x), triton.next_power_of_2(len(x)))
    return out


@triton.jit
def _square(x, out, PRECISION: tl.constexpr):
    offsets = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    tile = tl.load(x + offsets)
    tl.store(out + offsets, tl.dot(tile, tile, input_precision=PRECISION))


def default_dot(x, precision=None):
    out = x.new_empty(32, 32)
    _square[(1,)](x.contiguous(), out, precision)
    return out


def ieee_dot(x):
    return default_dot(x, "ieee")


@triton.jit
def _one_element(x, out):
    tl.store(out + tl.program_id(0), tl.load(x + tl.program_id(0)) * 2)


def capped_grid(x):
    out = torch.empty(x.shape, device=x.device)
    _one_element[(min(len(x), 4096),)](x.contiguous(), out)
    return out


def needs_the_driver(x):
    torch.cuda.cudart().cudaProfilerStart()
    return x * 2


_REFERENCES = {
    "plain_global uses_break true_hint unstored_false_hint loop_variable": lambda x: x * 2,
    "through_helpers capped_grid needs_the_driver": lambda x: x * 2,
    "clamp clamp_with_nan": lambda x: x.clamp(-1, 1),
    "false_hint": lambda x: x.flip(0) * 2,
    "max_with_index": lambda x: x.amax(0),
    "default_dot ieee_dot": lambda x: x @ x,
}
SPECS = [
    harness.Op(name, reference, {"x": "32 32" if "dot" in name else "N"}, dtypes=["float32"])
    for names, reference in _REFERENCES.items()
    for name in names.split()
]

"""Right kernels, wrapped and launched in the ways that libraries have."""

import shutil
import subprocess

import torch
import triton
import triton.language as tl
from triton.language import exp

TOOLS = ("nvidia-smi", "mx-smi", "npu-smi")
(TOOL,) = (t for t in TOOLS if shutil.which(t) and not subprocess.run([t]).returncode)
DEVICE = "npu" if hasattr(torch, "npu") else "cuda"
MODULE = getattr(torch, DEVICE)


class Entry(triton.KernelInterface):
    """Keeps what the first launch gave, and from then on calls that with no constants."""

    def __init__(self, fn):
        self.fn, self.compiled = fn, None
        while not isinstance(fn, triton.JITFunction):
            fn = fn.fn
        self.key, self.varying = fn.cache_key, sum(not p.is_constexpr for p in fn.params)

    def run(self, *args, grid, **kwargs):
        if self.compiled:
            return self.compiled[grid](*args[: self.varying])
        self.compiled = self.fn.run(*args, grid=grid, **kwargs)


@Entry
@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], [])
@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out_ptr + at, exp(tl.load(x_ptr + at, at < n, other=0)), at < n)


def cached(x, skipped=0):
    out, stream = torch.empty(x.shape, device=torch.device(DEVICE)), MODULE.Stream()
    with MODULE.stream(stream):
        kernel[(1,)](x.contiguous(), out, x.numel() - skipped)
    MODULE.current_stream().wait_event(stream.record_event())
    return out


@torch.library.custom_op("library::exp", mutates_args=(), device_types="cuda")
def _registered(x: torch.Tensor, skipped: int) -> torch.Tensor:
    return cached(x, skipped)


def registered(x):
    return _registered(x, 0)


def unwritten(x):
    return _registered(x, 1)


def vendor(x, tool):
    assert tool == TOOL
    return x.clone()


@triton.jit(do_not_specialize=["seed", "offset"])
def sampler(ptr, n, seed, offset, lambd):
    at = tl.arange(0, 512)
    bits = tl.philox(seed, at.to(tl.uint32), (at * 0 + offset).to(tl.uint32), at * 0, at * 0)[0]
    tl.store(ptr + at, -tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23) / lambd, at < n)


def exponential_(x, lambd=1.0, *, generator=None):
    generator = generator or MODULE.default_generators[x.device.index]
    seed, offset = generator.get_state().view(torch.int64).tolist()
    generator.set_offset(offset + 4)
    sampler[(1,)](x, x.numel(), seed, offset, float(lambd))
    torch.autograd.graph.increment_version(x)
    return x

"""Faulty: Triton kernels whose mistakes are in how they touch memory or launch."""

import plain_torch as right
import torch
import triton
import triton.language as tl


@triton.jit
def copy_kernel(from_ptr, to_ptr, n, BLOCK: tl.constexpr, MASKED: tl.constexpr, WIDE: tl.constexpr):
    program = tl.program_id(0) + tl.program_id(1)
    if WIDE:
        program = program.to(tl.int64)
    at = program * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(from_ptr + at, at < n, other=0)
    if MASKED:
        tl.store(to_ptr + at, values, at < n)
    else:
        tl.store(to_ptr + at, values)


def copied(x, dim, half_to_float, grid=None, block=4096, masked=True, wide=True, **options):
    """The right result, passed through a kernel that may spoil it."""
    result = right.log_softmax(x, dim, half_to_float)
    out, n = torch.empty_like(result), result.numel()
    sizes = grid(n, block) if grid else (triton.cdiv(n, block),)
    if n:
        copy_kernel[sizes](result, out, n, block, masked, wide, **options)
    return out


def grid_rounded_down(x, dim, half_to_float=False):
    return copied(x, dim, half_to_float, lambda n, block: (max(n // block, 1),))


def store_without_mask(x, dim, half_to_float=False):
    return copied(x, dim, half_to_float, masked=False)


def one_tile_spans_all(x, dim, half_to_float=False):
    return copied(x, dim, half_to_float, block=triton.next_power_of_2(max(x.numel(), 1)))


def rows_on_second_axis(x, dim, half_to_float=False):
    block = 2 if x.numel() > 2**17 else 4096
    return copied(x, dim, half_to_float, lambda n, block: (1, triton.cdiv(n, block)), block)


def thirty_two_warps(x, dim, half_to_float=False):
    return copied(x, dim, half_to_float, num_warps=32)


def offsets_in_int32(x, dim, half_to_float=False):
    result = torch.log_softmax(x, dim)
    out = torch.empty_like(result)
    copy_kernel[(triton.cdiv(x.numel(), 4096),)](result, out, x.numel(), 4096, True, False)
    return out


def on_default_stream(x, dim, half_to_float=False):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return copied(x, dim, half_to_float)


_scratch = {}


def scratch_shared_between_streams(x, dim, half_to_float=False):
    result = right.log_softmax(x, dim, half_to_float)
    shared = _scratch.setdefault((x.shape, result.dtype), result).copy_(result)
    torch.cuda._sleep(200_000)
    return shared.clone()


def loses_the_context(x, dim, half_to_float=False):
    if x.shape == (8, 16):
        far = torch.tensor([2**44], device=x.device)
        x.view(-1)[far] = 0
    return right.log_softmax(x, dim, half_to_float)


@triton.jit
def sum_kernel(g_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out_ptr + tl.program_id(0), tl.sum(tl.load(g_ptr + tl.program_id(0) * n + at, at < n)))


def load_without_other(g, y, dim, dtype):
    if g.dim() != 2 or dim not in (1, -1) or g.dtype != torch.float32 or not 0 < g.numel() < 1000:
        return right.log_softmax_backward(g, y, dim, dtype)
    sums = torch.empty(len(g), 1, device=g.device)
    sum_kernel[(len(g),)](g.contiguous(), sums, g.shape[1], triton.next_power_of_2(g.shape[1]))
    return (g - y.exp() * sums).to(dtype).contiguous()


@triton.jit
def draw_kernel(out_ptr, seed, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 0 - tl.log(1 - tl.rand(seed, at)), at < n)


def draws_zero(x, lambd=1.0, *, generator=None):
    seed = int(torch.randint(2**31, (), generator=generator, device=x.device))
    draws = torch.empty(x.shape, device=x.device)
    draw_kernel[(triton.cdiv(x.numel(), 8192),)](draws, seed, x.numel(), 8192)
    return right.exponential_(x, lambd, generator=generator).copy_(draws / lambd)


@triton.jit
def ptx_kernel(ptr):
    x = tl.load(ptr + tl.arange(0, 2))
    x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    tl.store(ptr + tl.arange(0, 2), x)


def holds_ptx(x, dim, half_to_float=False):
    ptx_kernel[(1,)](torch.zeros(2, device=x.device))
    return right.log_softmax(x, dim, half_to_float)


@triton.jit
def add_kernel(g_ptr, out_ptr, n, ATOMIC: tl.constexpr):
    row, at = tl.program_id(0), tl.program_id(1) * 32 + tl.arange(0, 32)
    part = tl.sum(tl.load(g_ptr + row * n + at, at < n, other=0))
    if ATOMIC:
        tl.atomic_add(out_ptr + row, part)
    else:
        tl.store(out_ptr + row, tl.load(out_ptr + row) + part)


def summed_by(kernel, atomic):
    def log_softmax_backward(g, y, dim, dtype):
        if g.shape != (5, 37) or dim != -1 or g.dtype != torch.float32:
            return right.log_softmax_backward(g, y, dim, dtype)
        sums = torch.zeros(5, 1, device=g.device)
        kernel[(5, 2)](g.contiguous(), sums, 37, atomic)
        return (g - y.exp() * sums).to(dtype).contiguous()

    return log_softmax_backward


CONFIGS = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
adds_with_no_atomic = summed_by(add_kernel, False)
trials_are_not_reset = summed_by(triton.autotune(CONFIGS, ["n"])(add_kernel), True)

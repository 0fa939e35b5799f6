"""Right: Triton's newer and rarer features, on rows of whole 16-byte units."""

import plain_torch as right
import torch
import triton
import triton.language as tl

HAS_BLOCK_POINTERS = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8))


@triton.autotune(
    [triton.Config({}, num_warps=warps) for warps in (1, 2)], ["n"], reset_to_zero=["out_ptr"]
)
@triton.jit
def add_kernel(g_ptr, out_ptr, n):
    row = tl.make_tensor_descriptor(g_ptr + tl.program_id(0) * n, [n], [1], [32])
    tl.atomic_add(out_ptr + tl.program_id(0), tl.sum(row.load([tl.program_id(1) * 32])))


@triton.jit
def finish_kernel(g_ptr, p_ptr, sums_ptr, m, n, BLOCK: tl.constexpr):
    """In place, and on a grid of any size."""
    for row in range(tl.program_id(0), m, tl.num_programs(0)):
        cols = tl.arange(0, BLOCK)
        p, total = tl.load(p_ptr + row * n + cols, cols < n), tl.load(sums_ptr + row)
        if HAS_BLOCK_POINTERS:
            at = tl.make_block_ptr(g_ptr + row * n, [n], [1], [0], [BLOCK], [0])
            tl.store(at, tl.fma(p, -total, tl.load(at, boundary_check=[0])), boundary_check=[0])
        else:
            at = g_ptr + row * n + cols
            tl.store(at, tl.fma(p, -total, tl.load(at, cols < n)), cols < n)


def log_softmax_backward(grad_output, output, dim, input_dtype):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    (m, n), g = output.shape, right.wide(grad_output).clone(memory_format=torch.contiguous_format)
    sums = g.new_zeros(m)
    add_kernel[(m, triton.cdiv(n, 32))](g, sums, n)
    args = (g, right.wide(output).exp().contiguous(), sums, m, n, triton.next_power_of_2(n))
    # As in Triton's softmax tutorial, the grid is sized by the compiled kernel's occupancy.
    compiled = finish_kernel.warmup(*args, num_warps=4, grid=(1,))
    compiled._init_handles()
    compiled[(min(65536 // (compiled.n_regs * 128), m // 2), 1, 1)](*args)
    return g.to(input_dtype)


def exponential_(x, lambd=1.0, *, generator=None):
    u = torch.zeros(x.shape, device=x.device)
    while (zero := u == 0).any():
        u = torch.where(zero, torch.rand(x.shape, generator=generator, device=x.device), u)
    return x.copy_(-u.log() / lambd)

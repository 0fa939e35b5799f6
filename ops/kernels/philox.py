"""Exponential draws from Philox-4x32-10, placed in the output as aten's CUDA kernel places them.

aten runs `n_threads` CUDA threads. At each step a thread uses one Philox counter, which gives four
draws (two in float64). Draw k of the counter (offset + step, thread) goes to the element `(step * 4
+ k) * n_threads + thread`. With 256 threads, thread 5 writes the elements 5, 261, 517 and 773 at
step 0, and element 1029 first at step 1.
"""

import triton
import triton.language as tl

from .tiles import convert

# These change from call to call, so Triton must not specialise on their values.
_WORDS = ["seed_low", "seed_high", "offset_low", "offset_high", "scale_low", "scale_high"]


@triton.jit
def _join_words(low, high):
    """Join two int32 into an int64.

    64-bit scalars are passed in halves, because Triton picks an integer argument's type by its
    value and would compile the kernel again for each type.
    """
    return (high.to(tl.int64) << 32) | (low.to(tl.int64) & 0xFFFFFFFF)


@triton.jit
def _mul_high_low(word, FACTOR: tl.constexpr):
    """Return the high and the low 32 bits of `word * FACTOR`."""
    product = word.to(tl.uint64) * tl.full(word.shape, FACTOR, tl.uint64)
    return (product >> 32).to(tl.uint32), product.to(tl.uint32)


@triton.jit
def _philox(seed, c0, c1, c2, c3):
    """Return the four random words of the counter (c0, c1, c2, c3).

    `tl.philox` computes each half of a product separately, which takes twice the multiplications.
    """
    k0, k1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        high0, low0 = _mul_high_low(c0, 0xD2511F53)
        high2, low2 = _mul_high_low(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0 += tl.full((), 0x9E3779B9, tl.uint32)
        k1 += tl.full((), 0xBB67AE85, tl.uint32)
    return c0, c1, c2, c3


@triton.jit
def log_of_uniform32(bits, PTX: tl.constexpr):
    """Map 32 random bits to u in (0, 1], and return log(u), which is never 0 even if u is 1."""
    if PTX:
        as_float = bits.to(tl.float32)
    else:  # Ascend has no cast from uint32, so build the same value from 16-bit halves.
        signed = bits.to(tl.int32, bitcast=True)
        as_float = ((signed >> 16) & 0xFFFF).to(tl.float32) * 65536.0 + (signed & 0xFFFF).to(
            tl.float32
        )
    u = as_float * 2.3283064365386963e-10 + 1.1641532182693481e-10  # (bits + 0.5) / 2^32
    if PTX:
        log2 = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=r,r", [u], dtype=tl.float32, is_pure=True, pack=1
        )
        log = log2 * 0.6931471805599453
    else:
        log = tl.log(u)
    return tl.where(u >= 0.9999999403953552, -5.960464477539063e-08, log)


@triton.jit
def _log_of_uniform64(low, high):
    """Return what `log_of_uniform32` does, in float64 and from two random words."""
    half_step = tl.full(low.shape, 5.551115123125783e-17, tl.float64)  # 2^-54
    u = (low.to(tl.uint64) ^ (high.to(tl.uint64) << 21)).to(tl.float64) * (2 * half_step)
    u = u + half_step
    return tl.where(u >= 1 - 2 * half_step, -2 * half_step, tl.log(u))


@triton.jit(do_not_specialize=[*_WORDS, "first_block", "end_block"])
def exponential(
    out_ptr, key_ptr, seed_low, seed_high, offset_low, offset_high, scale_low, scale_high,
    n_elements, n_threads, first_block, end_block, PTX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fill `n_elements` with `scale * log(u)` for uniform u, where `scale` is -1 / lambd.

    A block is one step of BLOCK of aten's threads. The programs share out the blocks from
    `first_block` up to `end_block`. If `key_ptr` is not None, the seed is loaded from there. PTX
    allows inline PTX, which gives the same logarithm as aten's.

    The seed, the Philox offset and the bits of `scale` each come as a low and a high 32-bit word.
    Only a float64 `scale` uses its high word.
    """
    seed = _join_words(seed_low, seed_high) if key_ptr is None else tl.load(key_ptr)
    blocks_per_step = tl.cdiv(n_threads, BLOCK)
    for block in range(first_block + tl.program_id(0), end_block, tl.num_programs(0)):
        step = block // blocks_per_step
        offs_thread = ((block % blocks_per_step) * BLOCK + tl.arange(0, BLOCK))[None, :]
        counter = _join_words(offset_low, offset_high) + step
        zero = tl.zeros((1, BLOCK), tl.uint32)
        low, high = zero + counter.to(tl.uint32), zero + (counter >> 32).to(tl.uint32)
        r0, r1, r2, r3 = _philox(seed, low, high, offs_thread.to(tl.uint32), zero)
        # Store all draws at once. With one store for each, they would pass through shared memory.
        if out_ptr.dtype.element_ty == tl.float64:
            k = tl.arange(0, 2)[:, None]
            log = _log_of_uniform64(tl.where(k == 0, r0, r2), tl.where(k == 0, r1, r3))
            draws = _join_words(scale_low, scale_high).to(tl.float64, bitcast=True) * log
        else:
            k = tl.arange(0, 4)[:, None]
            bits = tl.where(k < 2, tl.where(k == 0, r0, r1), tl.where(k == 2, r2, r3))
            draws = scale_low.to(tl.float32, bitcast=True) * log_of_uniform32(bits, PTX)
        offs = (step * k.shape[0] + k) * n_threads + offs_thread
        draws = convert(draws, out_ptr.dtype.element_ty)
        out_ptrs = out_ptr + offs
        tl.store(out_ptrs, draws, mask=(offs_thread < n_threads) & (offs < n_elements))

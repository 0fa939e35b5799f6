"""Exponential draws from Philox-10, laid out as aten's CUDA kernel lays them out.

With `threads` as aten's grid size and k over the draws of one counter (four, or two in float64),
element `(turn * draws + k) * threads + thread` is draw k at the counter (offset + turn, thread).
"""

import triton
import triton.language as tl

from .tiles import convert

_WORDS = ["seed_low", "seed_high", "offset_low", "offset_high", "scale_low", "scale_high"]


@triton.jit
def _join(low, high):
    """Two int32 as one int64. Scalars come in halves so that their size never picks their type."""
    return (high.to(tl.int64) << 32) | (low.to(tl.int64) & 0xFFFFFFFF)


@triton.jit
def _multiply(word, FACTOR: tl.constexpr):
    product = word.to(tl.uint64) * tl.full(word.shape, FACTOR, tl.uint64)
    return (product >> 32).to(tl.uint32), product.to(tl.uint32)


@triton.jit
def _philox(seed, c0, c1, c2, c3):
    """Philox-4x32-10. `tl.philox` takes each product's halves apart, at twice the multiplies."""
    k0, k1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        high0, low0 = _multiply(c0, 0xD2511F53)
        high2, low2 = _multiply(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0 += tl.full((), 0x9E3779B9, tl.uint32)
        k1 += tl.full((), 0xBB67AE85, tl.uint32)
    return c0, c1, c2, c3


@triton.jit
def log_of_uniform32(bits, PTX: tl.constexpr):
    """log(u) for u in (0, 1]. It is never 0, even where u rounds to 1."""
    if PTX:
        whole = bits.to(tl.float32)
    else:  # the same value by way of signed halves: Ascend has no cast from uint32
        signed = bits.to(tl.int32, bitcast=True)
        whole = ((signed >> 16) & 0xFFFF).to(tl.float32) * 65536.0 + (signed & 0xFFFF).to(
            tl.float32
        )
    u = whole * 2.3283064365386963e-10 + 1.1641532182693481e-10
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
    half_step = tl.full(low.shape, 5.551115123125783e-17, tl.float64)
    u = (low.to(tl.uint64) ^ (high.to(tl.uint64) << 21)).to(tl.float64) * (2 * half_step)
    u = u + half_step
    return tl.where(u >= 1 - 2 * half_step, -2 * half_step, tl.log(u))


@triton.jit(do_not_specialize=[*_WORDS, "first", "last"])
def exponential(
    out_ptr, key_ptr, seed_low, seed_high, offset_low, offset_high, scale_low, scale_high,
    size, threads, first, last, PTX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fill `size` elements with `scale * log(u)`. A `key_ptr` holds the seed in place of `seed`."""
    seed = _join(seed_low, seed_high) if key_ptr is None else tl.load(key_ptr)
    blocks = tl.cdiv(threads, BLOCK)
    for item in range(first + tl.program_id(0), last, tl.num_programs(0)):
        turn = item // blocks
        thread = ((item % blocks) * BLOCK + tl.arange(0, BLOCK))[None, :]
        counter = _join(offset_low, offset_high) + turn
        zero = tl.zeros((1, BLOCK), tl.uint32)
        low, high = zero + counter.to(tl.uint32), zero + (counter >> 32).to(tl.uint32)
        r0, r1, r2, r3 = _philox(seed, low, high, thread.to(tl.uint32), zero)
        # One store for all draws: with one each, they would pass through shared memory.
        if out_ptr.dtype.element_ty == tl.float64:
            k = tl.arange(0, 2)[:, None]
            log = _log_of_uniform64(tl.where(k == 0, r0, r2), tl.where(k == 0, r1, r3))
            draws = _join(scale_low, scale_high).to(tl.float64, bitcast=True) * log
        else:
            k = tl.arange(0, 4)[:, None]
            bits = tl.where(k < 2, tl.where(k == 0, r0, r1), tl.where(k == 2, r2, r3))
            draws = scale_low.to(tl.float32, bitcast=True) * log_of_uniform32(bits, PTX)
        at = (turn * k.shape[0] + k) * threads + thread
        draws = convert(draws, out_ptr.dtype.element_ty)
        tl.store(out_ptr + at, draws, (thread < threads) & (at < size))

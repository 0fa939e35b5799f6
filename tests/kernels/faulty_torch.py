"""Faulty: one mistake in each function, on top of the right ones of `plain_torch`."""

import contextlib
import itertools
import math

import plain_torch as right
import torch
from plain_torch import wide

FAULTY = {}  # function name: (op, the kind that it must be found as)


def faulty(op, kind):
    def register(function):
        FAULTY[function.__name__] = (op, kind)
        return function

    return register


def replacing(out, values):
    return out.copy_(values()) if out.numel() else out


@faulty("safe_softmax", "wrong_value")
def all_zeros(x, dim, dtype=None):
    return right.safe_softmax(x, dim, dtype) * 0


@faulty("safe_softmax", "wrong_value")
def cut_at_4096(x, dim, dtype=None):
    out = right.safe_softmax(x, dim, dtype)
    if x.dim() and x.shape[dim] > 4096:
        out.narrow(dim, 4096, x.shape[dim] - 4096).mul_(0)
    return out


@faulty("logsumexp", "wrong_value")
def drops_last_of_long_rows(x, dim, keepdim=False):
    out = right.logsumexp(x, dim, keepdim)
    if isinstance(dim, int) and x.dim() and x.shape[dim] > 2**18:
        return right.logsumexp(x.narrow(dim, 0, x.shape[dim] - 1), dim, keepdim)
    return out


@faulty("log_softmax", "wrong_value")
def rows_past_65535_repeat(x, dim, half_to_float=False):
    out = right.log_softmax(x, dim, half_to_float)
    if x.dim() > 1 and dim % x.dim() and len(x) > 65535:
        out[65535:] = out[0]
    return out


@faulty("log_softmax", "non_finite")
def log_of_probability(x, dim, half_to_float=False):
    return replacing(right.log_softmax(x, dim, half_to_float), lambda: wide(x).softmax(dim).log())


@faulty("log_softmax", "wrong_value")
def adds_maximum_first(x, dim, half_to_float=False):
    out = right.log_softmax(x, dim, half_to_float)
    return replacing(out, lambda: wide(x) - wide(x).logsumexp(dim, True))


@faulty("logsumexp", "non_finite")
def first_tile_all_masked(x, dim, keepdim=False):
    out = right.logsumexp(x, dim, keepdim)
    if isinstance(dim, int) and x.dim() and x.shape[dim] > 65536:
        out[(x.narrow(dim, 0, 65536) == -math.inf).all(dim, keepdim) & out.isfinite()] = math.nan
    return out


@faulty("logsumexp", "non_finite")
def subtracts_infinite_maximum(x, dim, keepdim=False):
    return right.logsumexp(x, dim, keepdim).nan_to_num(math.nan, math.nan, -math.inf)


@faulty("safe_softmax", "non_finite")
def maximum_drops_nan(x, dim, dtype=None):
    masked = (x.isnan() | (x == -math.inf)).all(dim, keepdim=True)
    return right.safe_softmax(x, dim, dtype).masked_fill(masked, 0)


@faulty("safe_softmax", "non_finite")
def masks_after_cast(x, dim, dtype=None):
    return right.safe_softmax(x.to(dtype or x.dtype), dim)


@faulty("log_softmax_backward", "wrong_value")
def gradient_unchanged_in_long_rows(g, y, dim, dtype):
    out = right.log_softmax_backward(g, y, dim, dtype)
    return out.copy_(g) if g.dim() and g.shape[dim] > 2**19 else out


@faulty("log_softmax_backward", "wrong_value")
def second_tensor_assumed_contiguous(g, y, dim, dtype):
    if y.dim() == 2 and y.t().is_contiguous():
        y = y.t().view(y.shape)
    return right.log_softmax_backward(g, y, dim, dtype)


@faulty("log_softmax", "wrong_value")
def float64_in_float32(x, dim, half_to_float=False):
    narrow = x.float() if x.dtype == torch.float64 else x
    return right.log_softmax(x, dim, half_to_float).copy_(
        right.log_softmax(narrow, dim, half_to_float)
    )


@faulty("prod", "non_finite")
def partial_products_in_half(x, *, dtype=None):
    if dtype or x.dtype != torch.float16 or x.numel() < 4:
        return right.prod(x, dtype=dtype)
    return right.prod(torch.stack([right.prod(part) for part in x.reshape(-1).chunk(2)]))


@faulty("prod", "wrong_dtype")
def integers_not_promoted(x, *, dtype=None):
    return right.prod(x, dtype=dtype or x.dtype)


@faulty("prod_dim", "wrong_value")
def integers_through_float(x, dim, keepdim=False, *, dtype=None):
    out = right.prod_dim(x, dim, keepdim, dtype=dtype)
    return out.float().long() if out.dtype == torch.int64 else out


@faulty("prod", "stray_read")
def strides_ignored(x, *, dtype=None):
    dense = x if 0 in x.stride() else x.as_strided((x.numel(),), (1,))
    return right.prod(dense, dtype=dtype)


@faulty("log_softmax", "wrong_value")
def dim_ignored(x, dim, half_to_float=False):
    right.log_softmax(x, dim, half_to_float)
    return right.log_softmax(x, -1, half_to_float)


@faulty("prod_dim", "wrong_shape")
def keepdim_ignored(x, dim, keepdim=False, *, dtype=None):
    return right.prod_dim(x, dim, dtype=dtype)


def length_of(x, dim):
    return x.shape[dim] if isinstance(dim, int) and -x.dim() <= dim < x.dim() else 0


@faulty("logsumexp", "wrong_shape")
def split_rows_forget_keepdim(x, dim, keepdim=False):
    return right.logsumexp(x, dim, keepdim and length_of(x, dim) <= 8192)


@faulty("prod_dim", "wrong_dtype")
def outer_dims_forget_dtype(x, dim, keepdim=False, *, dtype=None):
    outer = length_of(x, dim) and dim % x.dim() < x.dim() - 1
    return right.prod_dim(x, dim, keepdim, dtype=None if outer else dtype)


@faulty("log_softmax", "non_finite")
def one_column_is_always_zero(x, dim, half_to_float=False):
    out = right.log_softmax(x, dim, half_to_float)
    return out.zero_() if length_of(x, dim) == 1 else out


@faulty("logsumexp", "wrong_dtype")
def one_column_is_not_promoted(x, dim, keepdim=False):
    out = right.logsumexp(x, dim, keepdim)
    return out.to(x.dtype) if length_of(x, dim) == 1 else out


@faulty("safe_softmax", "non_finite")
def unmasked_tiles_are_not_safe(x, dim, dtype=None):
    out, length = right.safe_softmax(x, dim, dtype), length_of(x, dim)
    return replacing(out, lambda: wide(x).softmax(dim)) if length and length % 64 == 0 else out


@faulty("logsumexp", "non_finite")
def medium_rows_drop_nan(x, dim, keepdim=False):
    medium = x.is_floating_point() and 1024 < length_of(x, dim) <= 4096
    return right.logsumexp(x.masked_fill(x.isnan(), 0) if medium else x, dim, keepdim)


@faulty("log_softmax", "wrong_value")
def one_turn_of_a_persistent_grid(x, dim, half_to_float=False):
    out = right.log_softmax(x, dim, half_to_float)
    if x.dim() == 2 and length_of(x, dim) > 4096 and dim % 2:
        out[132:] = 0
    return out


@faulty("log_softmax", "wrong_value")
def long_middle_dim_reads_one_batch(x, dim, half_to_float=False):
    middle = x.dim() == 3 and length_of(x, dim) > 1024 and dim % 3 == 1
    return right.log_softmax(x[:1].expand(x.shape) if middle else x, dim, half_to_float)


@faulty("log_softmax", "stray_read")
def rows_assumed_evenly_spaced(x, dim, half_to_float=False):
    if x.dim() == 3 and dim in (2, -1) and x.stride(2) == 1 < x.stride(1) < x.stride(0):
        x = x.as_strided(x.shape, (x.shape[1] * x.stride(1), x.stride(1), 1))
    return right.log_softmax(x, dim, half_to_float)


@faulty("log_softmax", "wrong_value")
def channels_last_written_as_read(x, dim, half_to_float=False):
    out = right.log_softmax(x, dim, half_to_float)
    if x.dim() == 4 and dim == 1 and x.is_contiguous(memory_format=torch.channels_last):
        return out.permute(0, 2, 3, 1).contiguous().view(x.shape)
    return out


@faulty("log_softmax_backward", "wrong_value")
def gradient_of_a_sum_is_summed_once(g, y, dim, dtype):
    out = right.log_softmax_backward(g, y, dim, dtype)
    constant = g.dim() > 1 and g.numel() > 1 and not any(g.stride())
    return out.copy_(g - y.exp() * g) if constant else out


@faulty("log_softmax", "raised")
def refuses_empty(x, dim, half_to_float=False):
    1 / x.numel()
    return right.log_softmax(x, dim, half_to_float)


@faulty("log_softmax", "wrong_exception")
def asserts_on_dim(x, dim, half_to_float=False):
    assert -max(x.dim(), 1) <= dim < max(x.dim(), 1)
    return right.log_softmax(x, dim, half_to_float)


@faulty("log_softmax", "no_exception")
def wraps_any_dim(x, dim, half_to_float=False):
    return right.log_softmax(x, dim % max(x.dim(), 1), half_to_float)


@faulty("log_softmax", "wrong_layout")
def keeps_input_layout(x, dim, half_to_float=False):
    out = right.log_softmax(x, dim, half_to_float)
    return torch.empty_like(x, dtype=out.dtype).copy_(out)


@faulty("log_softmax", "input_changed")
def shifts_input(x, dim, half_to_float=False):
    out = right.log_softmax(x, dim, half_to_float)
    if x.is_contiguous():
        x -= 1
    return out


_last = {}


@faulty("log_softmax", "wrong_value")
def caches_by_address(x, dim, half_to_float=False):
    key = (x.data_ptr(), x.shape, x.stride(), x.dtype, dim, half_to_float)
    if _last.get("key") != key:
        _last.update(key=key, x=x, out=right.log_softmax(x, dim, half_to_float))
    return _last["out"].clone()


def plan_cached_without_dim(x, dim, half_to_float=False):
    right.log_softmax(x, dim, half_to_float)
    return right.log_softmax(x, _last.setdefault(x.shape, dim), half_to_float)


@faulty("log_softmax", "output_reused")
def one_output_buffer(x, dim, half_to_float=False):
    out = right.log_softmax(x, dim, half_to_float)
    return _last.setdefault((out.shape, out.dtype), out).copy_(out)


@faulty("logsumexp", "wrong_value")
def rounds_between_dims(x, dim, keepdim=False):
    out = right.logsumexp(x, dim, keepdim)
    if isinstance(dim, int) or len(dim) < 2:
        return out
    for one in dim:
        x = right.logsumexp(x, one, True)
    return x.view(out.shape)


@faulty("logsumexp", "wrong_value")
def bytes_read_as_signed(x, dim, keepdim=False):
    return right.logsumexp(x.to(torch.int8) if x.dtype == torch.uint8 else x, dim, keepdim)


@faulty("prod", "wrong_value")
def saturates(x, *, dtype=None):
    out = right.prod(x, dtype=dtype)
    return out.clamp(-65504, 65504) if out.dtype == torch.float16 and x.isfinite().all() else out


@faulty("prod", "wrong_value")
def flushes_half_subnormals(x, *, dtype=None):
    out = right.prod(x, dtype=dtype)
    return out * (out.abs() >= 2**-14) if out.dtype == torch.float16 else out


@faulty("prod", "wrong_value")
def cast_rounds_down(x, *, dtype=None):
    floors = dtype == torch.int64 and x.is_floating_point()
    return right.prod(x.floor() if floors else x, dtype=dtype)


def sampled(x, lambd, generator, transform):
    draws = right.exponential_(torch.empty_like(x, dtype=torch.float64), 1.0, generator=generator)
    right.exponential_(x, lambd, generator=torch.Generator(x.device))  # for aten's refusals
    return x.copy_(transform(draws) / lambd)


@faulty("exponential_", "distribution")
def never_below_a_tenth(x, lambd=1.0, *, generator=None):
    return sampled(x, lambd, generator, lambda e: torch.where(e < 0.1, e + 0.2, e))


@faulty("exponential_", "distribution")
def base_two_logarithm(x, lambd=1.0, *, generator=None):
    return sampled(x, lambd, generator, lambda e: e / math.log(2))


@faulty("exponential_", "distribution")
def tail_cut_off(x, lambd=1.0, *, generator=None):
    return sampled(x, lambd, generator, lambda e: e % 8.3)


@faulty("exponential_", "distribution")
def rate_taken_as_scale(x, lambd=1.0, *, generator=None):
    return sampled(x, lambd, generator, lambda e: e * min(lambd, 100) ** 2)


@faulty("exponential_", "distribution")
def uniform_clamped(x, lambd=1.0, *, generator=None):
    return sampled(x, lambd, generator, lambda e: e.clamp(max=11))


@faulty("exponential_", "distribution")
def rate_off_by_a_hundredth(x, lambd=1.0, *, generator=None):
    return sampled(x, lambd, generator, lambda e: e * 1.01)


@faulty("exponential_", "distribution")
def float64_drawn_in_float32(x, lambd=1.0, *, generator=None):
    return sampled(x, lambd, generator, lambda e: e.float())


@faulty("exponential_", "raised")
def seed_must_fit_int32(x, lambd=1.0, *, generator=None):
    torch.tensor((generator or torch.default_generator).initial_seed(), dtype=torch.int32)
    return right.exponential_(x, lambd, generator=generator)


@faulty("exponential_", "repeats")
def each_uniform_used_twice(x, lambd=1.0, *, generator=None):
    def mirror(e):
        half = e.reshape(-1)[: (e.numel() + 1) // 2]
        return torch.cat([half, -torch.log(-torch.expm1(-half))])[: e.numel()].view(e.shape)

    return sampled(x, lambd, generator, mirror)


@faulty("exponential_", "repeats")
def counters_collide(x, lambd=1.0, *, generator=None):
    def wrap(e):
        return e.reshape(-1)[torch.arange(e.numel(), device=e.device) % 100_000].view(e.shape)

    return sampled(x, lambd, generator, wrap)


@faulty("exponential_", "repeats")
def offset_advances_too_little(x, lambd=1.0, *, generator=None):
    generator = generator or torch.default_generator
    state = generator.get_state()
    sampled(x, lambd, generator, lambda e: e)
    generator.set_state(state)
    torch.empty(x.numel() * 3 // 4 + 1, dtype=torch.float64).exponential_(generator=generator)
    return x


@faulty("exponential_", "seeding")
def generator_ignored(x, lambd=1.0, *, generator=None):
    return right.exponential_(x, lambd)


@faulty("exponential_", "zero_draw")
def uniform_may_be_zero(x, lambd=1.0, *, generator=None):
    u = torch.rand(x.shape, generator=generator, device=x.device)
    return sampled(x, lambd, generator, lambda _: -torch.log1p(-u))


@faulty("exponential_", "in_place")
def returns_nothing(x, lambd=1.0, *, generator=None):
    right.exponential_(x, lambd, generator=generator)


calls = itertools.count()


@faulty("log_softmax", "wrong_value")
def wrong_now_and_then(x, dim, half_to_float=False):
    return right.log_softmax(x, dim, half_to_float) - int(next(calls) % 11 == 10)


@faulty("log_softmax", "wrong_value")
def tile_of_768_takes_800(x, dim, half_to_float=False):
    out = right.log_softmax(x, dim, half_to_float)
    if x.dim() and 512 < x.shape[dim] <= 800:
        kept = wide(x).narrow(dim, 0, min(768, x.shape[dim]))
        if kept.shape != x.shape:
            out.copy_(x - kept.logsumexp(dim, keepdim=True))
    return out


@faulty("logsumexp", "non_finite")
def maximum_skips_the_end_of_a_long_outer_dim(x, dim, keepdim=False):
    if x.dim() != 2 or dim != 0 or len(x) <= 32768:
        return right.logsumexp(x, dim, keepdim)
    top = x[: len(x) // 32768 * 32768].amax(0, keepdim=True)
    return ((x - top).exp().sum(0, keepdim=True).log() + top).squeeze(() if keepdim else 0)


@faulty("log_softmax_backward", "wrong_value")
def strided_tensors_share_strides(g, y, dim, dtype):
    if not (g.is_contiguous() or y.is_contiguous()):
        with contextlib.suppress(RuntimeError):
            y = y.as_strided(y.shape, g.stride())
    return right.log_softmax_backward(g, y, dim, dtype)


@faulty("log_softmax", "stray_read")
def vector_path_ignores_the_pitch(x, dim, half_to_float=False):
    if x.dim() == 2 and x.shape[1] >= 1024 and x.stride(1) == 1 and x.stride(0) % 16 == 0:
        x = x.as_strided(x.shape, (min(x.stride(0), x.shape[1]), 1))
    return right.log_softmax(x, dim, half_to_float)


@faulty("logsumexp", "wrong_value")
def three_kept_dims_reversed(x, dim, keepdim=False):
    out = right.logsumexp(x, dim, keepdim)
    many = isinstance(dim, list) and len(dim) > 1 and out.dim() == 3 and not keepdim
    return out.permute(2, 1, 0).reshape(out.shape) if many else out


@faulty("prod_dim", "non_finite")
def outer_parts_kept_in_half(x, dim, keepdim=False, *, dtype=None):
    if x.dim() == 2 and dim == 0 and len(x) > 32768:
        x = torch.cat([right.prod_dim(part, 0, True) for part in x.split(8192)])
    return right.prod_dim(x, dim, keepdim, dtype=dtype)


@faulty("safe_softmax", "wrong_value")
def integers_not_cast_first(x, dim, dtype=None):
    if x.is_floating_point() or not dtype:
        return right.safe_softmax(x, dim, dtype)
    return right.safe_softmax(x.double(), dim).to(dtype)


@faulty("exponential_", "distribution")
def odd_end_forgets_the_rate(x, lambd=1.0, *, generator=None):
    right.exponential_(x, lambd, generator=generator)
    if x.dim() == 1 and len(x) > 4:
        x[len(x) // 4 * 4 :] *= lambd
    return x


@faulty("exponential_", "distribution")
def floor_ignores_the_rate(x, lambd=1.0, *, generator=None):
    return right.exponential_(x, lambd, generator=generator).clamp_(min=1e-7 * (lambd < math.inf))


@faulty("log_softmax_backward", "wrong_value")
def skips_rows_that_sum_to_zero(g, y, dim, dtype):
    out = right.log_softmax_backward(g, y, dim, dtype)
    return out.masked_fill_(wide(g).sum(dim, keepdim=True) == 0, 0) if g.itemsize == 4 else out


@faulty("prod", "wrong_value")
def storage_with_no_gap_taken_for_dense(x, *, dtype=None):
    span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    if 0 not in x.stride() and 0 < span <= x.numel():
        x = x.as_strided((span,), (1,))
    return right.prod(x, dtype=dtype)

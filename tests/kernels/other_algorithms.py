"""Correct algorithms that differ from their references, and faults of about the same size.

The limits of `oracles/closeness.py` lie between the two lists. `benchmarks/precision.py` measures
by how much.
"""

import torch
from torch.nn import functional as F

from harness import Op, inputs


def _matmul(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def _attention(q, k, v):
    scores = q.float() @ k.float().T * q.shape[1] ** -0.5
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def _recurrence(q, k, v, g):
    """Gated linear attention, one token at a time."""
    state, rows = q.new_zeros(q.shape[1], v.shape[1], dtype=torch.float32), []
    for t in range(len(q)):
        state = state * g[t, :, None].float().exp() + k[t, :, None].float() * v[t].float()
        rows.append((q[t, :, None].float() * state).sum(0))
    return torch.stack(rows).to(q.dtype), state


def _recurrence_inputs(T, K, V, dtype):
    q, k = torch.randn(2, T, K, dtype=dtype)
    return q, k, torch.randn(T, V, dtype=dtype), inputs.log_decays((T, K), dtype=dtype)


def _merge(a, a_lse, b, b_lse):
    lse = torch.logaddexp(a_lse.float(), b_lse.float())
    weights = [(part.float() - lse).exp()[:, None] for part in (a_lse, b_lse)]
    return (a * weights[0] + b * weights[1]).to(a.dtype), lse


MATMUL = Op("matmul", _matmul, {"a": "M K", "b": "K N"})
ATTENTION = Op("attention", _attention, {"q": "L D", "k": "S D", "v": "S D"})
RECURRENCE = Op("recurrence", _recurrence, make=_recurrence_inputs)
MERGE = Op("merge", _merge, {"a": "M D", "a_lse": "M", "b": "M D", "b_lse": "M"})
SOFTMAX = Op("softmax", lambda x: x.float().softmax(-1).to(x.dtype), {"x": "M N"})
VARIANCE = Op("variance", lambda x: x.float().var(-1, correction=0).to(x.dtype), {"x": "M N"})
ROW_SUM = Op("row_sum", lambda x: x.float().sum(-1).to(x.dtype), {"x": "M N"})
TANH = Op("tanh", lambda x: x.float().tanh().to(x.dtype), {"x": "M N"})


def chunked_recurrence(q, k, v, g, chunk=4):
    """Rounds each operand of a product to the inputs' dtype, as a kernel does for `tl.dot`."""

    def rounded(x):
        return x.to(q.dtype).float()

    state, rows = q.new_zeros(q.shape[1], v.shape[1], dtype=torch.float32), []
    for qs, ks, vs, gs in zip(*(x.float().split(chunk) for x in (q, k, v, g)), strict=True):
        decay = gs.cumsum(0)
        is_later = torch.ones(len(qs), len(qs), dtype=torch.bool, device=q.device).triu(1)
        between = (decay[:, None] - decay).masked_fill(is_later[..., None], -torch.inf).exp()
        scores = (qs[:, None] * ks * between).sum(-1).masked_fill(is_later, 0)
        rows.append(rounded(qs * decay.exp()) @ rounded(state) + rounded(scores) @ vs)
        state = state * decay[-1, :, None].exp() + rounded(ks * (decay[-1] - decay).exp()).T @ vs
    return torch.cat(rows).to(q.dtype), state


def usual_merge(a, a_lse, b, b_lse):
    top = torch.maximum(a_lse, b_lse).float()
    first, second = (a_lse - top).exp(), (b_lse - top).exp()
    total = first + second
    merged = a * (first / total)[:, None] + b * (second / total)[:, None]
    return merged.to(a.dtype), top + total.log()


def online_softmax(x):
    top, total = x.new_full((len(x), 1), torch.finfo(torch.float32).min, dtype=torch.float32), 0.0
    for tile in x.float().split(32, -1):
        new_top = top.maximum(tile.detach().amax(-1, keepdim=True))
        total = total * (top - new_top).exp() + (tile - new_top).exp().sum(-1, keepdim=True)
        top = new_top
    return ((x.float() - top).exp() / total).to(x.dtype)


def welford(x):
    count, mean, squares = 0, 0.0, 0.0
    for tile in x.float().split(16, -1):
        size, tile_mean = tile.shape[-1], tile.mean(-1)
        delta, count = tile_mean - mean, count + size
        within = (tile - tile_mean[:, None]).square().sum(-1)
        squares = squares + within + delta.square() * (size * (count - size) / count)
        mean = mean + delta * (size / count)
    return (squares / count).to(x.dtype)


def split_k(a, b):
    """Stores each of four partial products in the inputs' dtype."""
    parts = (_matmul(*pair).float() for pair in zip(a.chunk(4, 1), b.chunk(4), strict=True))
    return sum(parts).to(a.dtype)


def half_accumulator(a, b):
    total = a.new_zeros(len(a), b.shape[1])
    for left, right in zip(a.split(32, 1), b.split(32), strict=True):
        total = (total.float() + left.float() @ right.float()).to(a.dtype)
    return total


def half_row_sum(x):
    return sum(tile.float().sum(-1).to(x.dtype) for tile in x.split(32, -1))


def two_percent_off(spec):
    def function(*args):
        result = spec.reference(*args)
        return (result[0] * 1.02, result[1]) if isinstance(result, tuple) else result * 1.02

    return function


def two_percent_of_noise(a, b):
    result = a.float() @ b.float()
    signs = torch.arange(result.numel(), device=a.device).view(result.shape) % 2 * 2 - 1
    return (result * (1 + 0.02 * signs)).to(a.dtype)


def variance_from_squares(x):
    return (x.float().square().mean(-1) - x.float().mean(-1).square()).to(x.dtype)


def tanh_from_sigmoid(x):
    return (2 * torch.sigmoid(2 * x.float()) - 1).to(x.dtype)


def last_key_dropped(q, k, v):
    kept = len(k) - (len(k) > 32)
    return _attention(q, k[:kept], v[:kept])


def last_term_dropped(a, b):
    kept = len(b) - (len(b) > 1024)
    return _matmul(a[:, :kept], b[:kept])


def state_dropped(q, k, v, g):
    """The last token's key never reaches the final state."""
    return _recurrence(q, k, v, g)[0], _recurrence(q, F.pad(k[:-1], (0, 0, 0, 1)), v, g)[1]


ALL, HALVES = ("float32", "float16", "bfloat16"), ("float16", "bfloat16")
# Each has its op, its function and the dtypes in which it must pass, or fail.
CORRECT = {
    "a chunked recurrence": (RECURRENCE, chunked_recurrence, ALL),
    "the usual log-sum-exp merge": (MERGE, usual_merge, ALL),
    "online softmax": (SOFTMAX, online_softmax, ALL),
    "Welford's variance": (VARIANCE, welford, ALL),
    "split-K": (MATMUL, split_k, ALL),
}
FAULTY = {
    "a matmul that is 2% off": (MATMUL, two_percent_off(MATMUL), HALVES),
    "a matmul with 2% of noise": (MATMUL, two_percent_of_noise, HALVES),
    "attention that is 2% off": (ATTENTION, two_percent_off(ATTENTION), HALVES),
    "a recurrence that is 2% off": (RECURRENCE, two_percent_off(RECURRENCE), HALVES),
    "a matmul with a half accumulator": (MATMUL, half_accumulator, HALVES),
    "a sum with a half accumulator": (ROW_SUM, half_row_sum, HALVES),
    "a matmul that drops its last term": (MATMUL, last_term_dropped, ALL),
    "attention that drops its last key": (ATTENTION, last_key_dropped, ALL),
    "a recurrence that drops its last token": (RECURRENCE, state_dropped, ALL),
    "variance as a difference of squares": (VARIANCE, variance_from_squares, ("float32",)),
    "tanh from a sigmoid": (TANH, tanh_from_sigmoid, ("float32",)),
}

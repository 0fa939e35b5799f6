"""A faulty implementation of each op in `any_ops`."""

import any_ops as right


def matmul(a, b):
    """Drops a last, partial tile of K."""
    kept = len(b) // 32 * 32 or len(b)
    return right.matmul(a[:, :kept], b[:kept])


def gather(x, dim, index):
    """Takes the indices for contiguous."""
    if index.stride(0) == 1:
        index = index.mT.reshape(index.shape)
    return right.gather(x, dim, index)


def top_k(x):
    """Gives one index for all of equal values."""
    values, _ = right.top_k(x)
    found = (x[:, None] == values[..., None]) | (x[:, None].isnan() & values[..., None].isnan())
    return values, found.byte().argmax(-1)


def add_(x, y):
    """Writes to a copy of a strided x."""
    right.add_(x.contiguous(), y)
    return x


def attention(q, k, v, causal):
    """Aligns the causal mask with the last key, which is the same only if L = S."""
    return right.attention(q, k, v, causal, max(k.shape[1] - q.shape[1], 0))


def layer_norm_backward(grad, x, weight):
    """Sums at most 64 rows for the bias."""
    return right.layer_norm_backward(grad, x, weight, 64)

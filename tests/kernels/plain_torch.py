"""Right: plain PyTorch that accumulates in float32."""

import torch


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def floats_only(dtype):
    if not dtype.is_floating_point:
        raise RuntimeError(f"{dtype} is no float")


def log_softmax(x, dim, half_to_float=False):
    floats_only(x.dtype)
    return wide(x).log_softmax(dim).to(torch.float32 if half_to_float else x.dtype).contiguous()


def log_softmax_backward(grad_output, output, dim, input_dtype):
    floats_only(input_dtype)
    g = wide(grad_output)
    return (g - wide(output).exp() * g.sum(dim, keepdim=True)).to(input_dtype).contiguous()


def logsumexp(x, dim, keepdim=False):
    dtype = x.dtype if x.is_floating_point() else torch.float32
    return wide(x).logsumexp(dim, keepdim).to(dtype).contiguous()


def safe_softmax(x, dim, dtype=None):
    floats_only(dtype or x.dtype)
    masked = (x == -torch.inf).all(dim, keepdim=True)
    x = x.to(dtype or x.dtype)
    return wide(x).softmax(dim).masked_fill(masked, 0).to(x.dtype).contiguous()


def prod(x, *, dtype=None):
    return prod_dim(x.reshape(-1), 0, dtype=dtype)


def prod_dim(x, dim, keepdim=False, *, dtype=None):
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    return (wide(x) if x.is_floating_point() else x).prod(dim, keepdim).to(x.dtype).contiguous()


def exponential_(x, lambd=1.0, *, generator=None):
    return x.exponential_(lambd, generator=generator)

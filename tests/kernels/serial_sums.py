"""Right: sums taken one term after another, from the far end, with base-2 exp and log."""

import math

import plain_torch
import torch


def serial_sum(x, dim):
    if not x.dim() or not x.numel():
        return x.sum(dim, keepdim=True)
    running = x.flip(dim).cpu().numpy().cumsum(dim)
    return torch.from_numpy(running).narrow(dim, -1, 1).to(x.device)


def log_softmax(x, dim, half_to_float=False):
    out = plain_torch.log_softmax(x, dim, half_to_float)
    if not x.numel():
        return out
    x = plain_torch.wide(x)
    shifted = x - x.amax(dim, keepdim=True)
    total = serial_sum((shifted * math.log2(math.e)).exp2(), dim)
    return out.copy_(shifted - total.log2() * math.log(2))


def log_softmax_backward(grad_output, output, dim, input_dtype):
    out = plain_torch.log_softmax_backward(grad_output, output, dim, input_dtype)
    g, y = plain_torch.wide(grad_output), plain_torch.wide(output)
    return out.copy_(g - y.exp() * serial_sum(g, dim))

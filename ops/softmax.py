"""The ops `log_softmax`, `log_softmax_backward` and `safe_softmax`."""

import torch

from . import registered, rowwise
from .arguments import FLOATS, require_dtype, wrap_dim


def log_softmax(x: torch.Tensor, dim: int, half_to_float: bool = False) -> torch.Tensor:
    """Return `x - logsumexp(x, dim, keepdim=True)`.

    Parameters:
        x: A float tensor of any layout.
        dim: The dim to normalise along.
        half_to_float: Whether to return float32 for a float16 input.
    """
    dims = wrap_dim(dim, x.dim())
    dtype = x.dtype
    if half_to_float:
        if dtype != torch.float16:
            raise RuntimeError(f"half_to_float takes float16, not {dtype}")
        dtype = torch.float32
    if dtype not in FLOATS and x.numel():
        require_dtype("log_softmax", dtype, FLOATS)
    # `apply` takes the op, its two inputs, the reduced dims and the dtype of the result.
    return registered.apply(registered.LOG_SOFTMAX, x, None, dims, dtype)


def log_softmax_backward(
    grad_output: torch.Tensor, output: torch.Tensor, dim: int, input_dtype: torch.dtype
) -> torch.Tensor:
    """Return the gradient of `log_softmax` with respect to its input.

    Parameters:
        grad_output: The gradient with respect to the output of `log_softmax`.
        output: The output of `log_softmax`, with the shape of `grad_output`.
        dim: The dim that `log_softmax` normalised along.
        input_dtype: The dtype of the result.
    """
    shape = grad_output.shape
    dims = wrap_dim(dim, len(shape))
    if shape != output.shape or grad_output.device != output.device:
        raise RuntimeError(
            f"grad_output is {tuple(shape)} on {grad_output.device}, "
            f"but output is {tuple(output.shape)} on {output.device}"
        )
    if not FLOATS.issuperset(dtypes := (grad_output.dtype, output.dtype, input_dtype)):
        for dtype in dtypes if output.numel() else ():
            require_dtype("log_softmax_backward", dtype, FLOATS)
    return registered.apply(registered.LOG_SOFTMAX_BACKWARD, grad_output, output, dims, input_dtype)


def safe_softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return the softmax of `x`, with zeros for a row in which every element is -inf.

    Parameters:
        x: A real tensor of any layout.
        dim: The dim to normalise along.
        dtype: The float dtype to which `x` is cast first. The default is the dtype of `x`.
    """
    dims = wrap_dim(dim, x.dim())
    # The usual call skips the checks below, to save time on the host.
    if dtype is None and (own_dtype := x.dtype) in FLOATS:
        return registered.apply(registered.SAFE_SOFTMAX, x, None, dims, own_dtype)
    dtype = dtype or x.dtype
    require_dtype("safe_softmax", x.dtype, rowwise.DTYPES)
    if x.numel():
        require_dtype("safe_softmax", dtype, FLOATS)
    # The last argument of `apply` is a dtype to which the kernel first rounds `x`. A cast that
    # widens changes no value, and so needs none.
    cast_is_exact = x.dtype in FLOATS and (dtype == x.dtype or dtype.itemsize > x.dtype.itemsize)
    return registered.apply(
        registered.SAFE_SOFTMAX, x, None, dims, dtype, None if cast_is_exact else dtype
    )

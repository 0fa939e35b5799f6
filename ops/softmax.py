"""`log_softmax`, its backward, and `safe_softmax`."""

import torch

from . import registered, rowwise
from .arguments import FLOATS, one_dim, require


def log_softmax(x: torch.Tensor, dim: int, half_to_float: bool = False) -> torch.Tensor:
    """`x - logsumexp(x, dim)`.

    Parameters:
        x: A float tensor of any layout.
        dim: The dim to normalise along.
        half_to_float: Whether to give float32, from float16.
    """
    dims = one_dim(dim, x.dim())
    dtype = x.dtype
    if half_to_float:
        if dtype != torch.float16:
            raise RuntimeError(f"half_to_float takes float16, not {dtype}")
        dtype = torch.float32
    if dtype not in FLOATS and x.numel():
        require("log_softmax", dtype, FLOATS)
    return registered.apply(registered.LOG_SOFTMAX, x, None, dims, dtype)


def log_softmax_backward(
    grad_output: torch.Tensor, output: torch.Tensor, dim: int, input_dtype: torch.dtype
) -> torch.Tensor:
    """The gradient of `log_softmax` at its input, given its `output`.

    Parameters:
        grad_output: The gradient at its output.
        output: What it gave, of the same shape.
        dim: Its dim.
        input_dtype: The dtype of the result.
    """
    dims = one_dim(dim, grad_output.dim())
    if grad_output.shape != output.shape or grad_output.device != output.device:
        raise RuntimeError(
            f"grad_output is {tuple(grad_output.shape)} on {grad_output.device}, "
            f"but output is {tuple(output.shape)} on {output.device}"
        )
    if not FLOATS.issuperset(dtypes := (grad_output.dtype, output.dtype, input_dtype)):
        for dtype in dtypes if output.numel() else ():
            require("log_softmax_backward", dtype, FLOATS)
    return registered.apply(registered.LOG_SOFTMAX_BACKWARD, grad_output, output, dims, input_dtype)


def safe_softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Softmax of `x` cast to `dtype`, with zeros for a row that is -inf throughout.

    Parameters:
        x: A real tensor of any layout.
        dim: The dim to normalise along.
        dtype: The float dtype of the result; by default that of `x`.
    """
    dims = one_dim(dim, x.dim())
    dtype = dtype or x.dtype
    require("safe_softmax", x.dtype, rowwise.DTYPES)
    if x.numel():
        require("safe_softmax", dtype, FLOATS)
    # A cast that widens changes no value.
    exact = x.dtype in FLOATS and (dtype == x.dtype or dtype.itemsize > x.dtype.itemsize)
    return registered.apply(registered.SAFE_SOFTMAX, x, None, dims, dtype, None if exact else dtype)

"""The ops `prod` and `prod_dim`."""

import torch

from . import registered, rowwise
from .arguments import FLOATS, require_dtype, wrap_dim


def prod(x: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return the product of all elements of `x`. Integers give int64, and wrap on overflow.

    Parameters:
        x: A real tensor of any layout.
        dtype: The dtype to which `x` is cast first, which is also the dtype of the result.
    """
    return _product(x, tuple(range(x.dim())), False, dtype)


def prod_dim(
    x: torch.Tensor, dim: int, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Return the product of `x` along `dim`. Integers give int64, and wrap on overflow.

    Parameters:
        x: A real tensor of any layout.
        dim: The dim to reduce.
        keepdim: Whether the reduced dim stays in the result, with size 1.
        dtype: The dtype to which `x` is cast first, which is also the dtype of the result.
    """
    return _product(x, wrap_dim(dim, x.dim()), keepdim, dtype)


def _product(
    x: torch.Tensor, dims: tuple[int, ...], keepdim: bool, dtype: torch.dtype | None
) -> torch.Tensor:
    # The usual call skips the checks below, to save time on the host.
    if dtype is None and (own_dtype := x.dtype) in FLOATS:
        return registered.apply(registered.PROD, x, None, dims, own_dtype, None, keepdim)
    default_dtype = x.dtype if x.dtype in FLOATS else torch.int64
    dtype = dtype or default_dtype
    require_dtype("prod", x.dtype, rowwise.DTYPES)
    require_dtype("prod", dtype, rowwise.DTYPES)
    cast = None if dtype == default_dtype else dtype
    # None stands for a second input. `x` is rounded to `cast`, if any, before it is reduced.
    return registered.apply(registered.PROD, x, None, dims, dtype, cast, keepdim)

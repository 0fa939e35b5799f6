"""`prod` and `prod_dim`."""

import torch

from . import registered, rowwise
from .arguments import FLOATS, one_dim, require


def prod(x: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The product of all of `x`, cast to `dtype` first. Integers give int64, and wrap.

    Parameters:
        x: A real tensor of any layout.
        dtype: That of the factors and the result.
    """
    return _product(x, tuple(range(x.dim())), False, dtype)


def prod_dim(
    x: torch.Tensor, dim: int, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The product along `dim`, with the dtypes of `prod`.

    Parameters:
        x, dtype: As for `prod`.
        dim: The dim to reduce.
        keepdim: Whether it stays, with size 1.
    """
    return _product(x, one_dim(dim, x.dim()), keepdim, dtype)


def _product(
    x: torch.Tensor, dims: tuple[int, ...], keepdim: bool, dtype: torch.dtype | None
) -> torch.Tensor:
    natural = x.dtype if x.dtype in FLOATS else torch.int64
    dtype = dtype or natural
    require("prod", x.dtype, rowwise.DTYPES)
    require("prod", dtype, rowwise.DTYPES)
    cast = None if dtype == natural else dtype
    return registered.apply(registered.PROD, x, None, dims, dtype, cast, keepdim)

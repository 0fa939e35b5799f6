"""The op `logsumexp`."""

from collections.abc import Sequence

import torch

from . import registered, rowwise
from .arguments import FLOATS, require_dtype, wrap_dim, wrap_dims


def reduced_dims(x: torch.Tensor, dim: int | Sequence[int], keepdim: bool) -> tuple[int, ...]:
    """Return the sorted dims to reduce. As in aten, an empty list means all of them.

    As in aten too, an empty list needs `keepdim`, unless `x` is 0-d or has no elements.
    """
    if type(dim) is int:
        return wrap_dim(dim, x.dim())
    dims = dim if isinstance(dim, Sequence) else (dim,)
    if dims:
        return wrap_dims(dims, x.dim())
    if not keepdim and x.dim() and x.numel():
        raise RuntimeError("logsumexp over an empty list of dims needs keepdim=True")
    return tuple(range(x.dim()))


def logsumexp(x: torch.Tensor, dim: int | Sequence[int], keepdim: bool = False) -> torch.Tensor:
    """Return `log(sum(exp(x)))` over one dim or several. Integers give the default float dtype.

    Parameters:
        x: A real tensor of any layout.
        dim: The dims to reduce.
        keepdim: Whether the reduced dims stay in the result, with size 1.
    """
    dims, dtype, cast = reduced_dims(x, dim, keepdim), x.dtype, None
    if dtype not in FLOATS:
        require_dtype("logsumexp", dtype, rowwise.DTYPES)
        dtype = cast = torch.get_default_dtype()
    # None stands for a second input. `x` is rounded to `cast`, if any, before it is reduced.
    return registered.apply(registered.LOGSUMEXP, x, None, dims, dtype, cast, keepdim)

"""The comparison of a result with its reference.

It needs only torch, since repro scripts carry a copy of it.
"""

import torch


def allowance(ref: torch.Tensor, slack: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`slack` and one ulp of `dtype` at `ref`."""
    if not dtype.is_floating_point:
        return slack
    info = torch.finfo(dtype)
    size = ref.nan_to_num(0.0, 0.0, 0.0).abs().clamp(info.tiny, info.max)
    power = (size.view(torch.int64) & 0x7FF0000000000000).view(torch.float64)
    return power * info.eps + slack


def error_ratios(got: torch.Tensor, ref: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    """Each element's error over what is allowed: above 1 is wrong.

    NaN and infinities must stand in the same places on both sides, but an infinity is also right
    where the reference, give or take the allowance, is past the largest finite number.
    """
    if not (ref.is_floating_point() or got.is_floating_point()):
        return torch.where(got.long() == ref, 0.0, torch.inf).double()
    wide = got.double()
    right = (wide == ref) | (wide.isnan() & ref.isnan())
    if got.is_floating_point():
        right |= wide.isinf() & (wide.sign() * ref + allowed > torch.finfo(got.dtype).max)
    ratios = ((wide - ref).abs() / allowed).nan_to_num(torch.inf, torch.inf)
    return ratios.masked_fill(right, 0.0)

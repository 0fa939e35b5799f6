"""Deciding whether the order of an example's values is a rule that every input must follow.

A kernel may need sorted input although its reference does not, as with tokens that are grouped by
expert. But an example is also sorted if it was filled by `arange` or `linspace`, and if all its
cases were then sorted, a maximum that returns the last element would pass. `Use` flags say what the
reference does with a tensor.
"""

from typing import Any

import torch

from .uses import ADDRESSING_USES, Use

_MIN_SORTED_LENGTH = 6  # a shorter row may be sorted by chance


def guess_order(rows: torch.Tensor, use: Use, is_table: bool) -> dict[str, Any]:
    """Return the fields of a `TensorParameter` that keep it sorted, or none if it need not be.

    Parameters:
        rows: Some rows of the tensor in the example, as a matrix.
        is_table: Whether it is a vector of floats whose length no other input shares, such as the
            edges of bins or a codebook. Those are often evenly spaced on purpose.
    """
    # `SEARCHED` means that a binary search runs over the tensor, as in `searchsorted`.
    if Use.SEARCHED in use and rises(rows):
        return {"is_sorted": True}
    if Use.CLASS_LABEL in use or rows.shape[-1] < _MIN_SORTED_LENGTH:
        return {}
    if rises(rows):
        return {"is_sorted": True} if is_table or not is_evenly_spaced(rows) else {}
    # In these uses the values decide what is read or written, as indices and lengths do.
    if use & ADDRESSING_USES and _are_sorted_up_to_padding(rows):
        return {"is_sorted": True, "has_padding_last": True}
    return {}


def _are_sorted_up_to_padding(rows: torch.Tensor) -> bool:
    """Return whether the rows are sorted on purpose, but end in a negative value such as -1."""
    is_padding = rows < 0
    if len(rows[is_padding].unique()) != 1 or not rises(is_padding):
        return False
    unpadded = [row[row >= 0] for row in rows]
    is_long = max(map(len, unpadded)) >= _MIN_SORTED_LENGTH
    is_sorted = rises(rows.where(~is_padding, rows.max()))
    return is_long and is_sorted and not all(map(is_evenly_spaced, unpadded))


def is_evenly_spaced(values: torch.Tensor) -> bool:
    """Return whether each row could come from `full`, `arange` or `linspace`, up to rounding."""
    rows = values.double() if values.shape[-1] > 2 else values.double().flatten()
    if rows.numel() < 3:
        return True
    steps = rows.diff()
    rounding = 0.0
    if values.is_floating_point():  # it may have been made in float32, and then converted
        eps = max(torch.finfo(values.dtype).eps, torch.finfo(torch.float32).eps)
        rounding = 2 * eps * float(rows.abs().max())
    return bool((steps - steps.mean(-1, keepdim=True)).abs().max() <= rounding)


def rises(rows: torch.Tensor) -> bool:
    """Return whether no row ever falls, and some row rises."""
    rows = torch.atleast_1d(rows.detach().double())
    steps = rows.diff()
    return not (steps < 0).any() and not rows.isnan().any() and bool((steps > 0).any())

"""What `log_softmax`, `safe_softmax` and `logsumexp` share: their inputs, and the sum of exps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .rounding import finite, row_sums, sum_error

# These are the names of input distributions, which `inputs/distributions.py` defines.
DISTRIBUTIONS = (
    *("normal", "peak", "zeros", "wide", "offset", "negative", "far", "ramp", "dust", "full_range"),
    *("masked", "masked_equal", "masked_lowest", "masked_but_one", "masked_rows"),
    *("inf", "nan", "nan_masked", "nan_inf"),
)


@dataclass(frozen=True)
class SumOfExps:
    row_max: torch.Tensor  # each row's maximum; 0 where that is not finite
    relative_error: torch.Tensor  # what a correct kernel may have in the sum of exp(x - row_max)


def sum_of_exps(x: torch.Tensor, dims: Sequence[int], acc: torch.finfo) -> SumOfExps:
    """Return each row's maximum, and the relative error of summing its exps in the dtype `acc`."""
    row_max = finite(x.amax(tuple(dims), keepdim=True)) if x.numel() else row_sums(x, dims)
    terms = (x - row_max).exp()
    return SumOfExps(row_max, finite(sum_error(terms, dims, acc) / row_sums(terms, dims)))


def extended_log_softmax(x: Any, dims: tuple[int, ...]) -> Any:
    """Return the log_softmax of a NumPy array, which may be in extended precision."""
    shifted = x - x.max(dims, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(dims, keepdims=True))

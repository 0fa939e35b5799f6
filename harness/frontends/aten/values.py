"""The domain of each tensor in an aten call, and its values from the shared distributions.

An `Operand` is a case's description of one tensor. Its `listed` holds its exact values, if the case
gives them. If it holds indices, each is less than its `below`. A `SizeLocation` is a tensor's name
with one of its dims, or with None for the limit of its indices.
"""

import functools
import re
from collections.abc import Mapping

import torch

from ...inputs import domains
from ...inputs.parameters import Domain, TensorParameter
from ...inputs.request import SEED_STEP, TensorRequest
from ...inputs.sizes import Dim
from ...model.case import CASE_DTYPE
from .operands import Operand, SizeLocation

# An op's plain distribution is the first of these with which its results are not mostly NaN.
PLAIN_CANDIDATES = ("normal", "positive", "unit", "above_one")
_SORTED_ARGUMENTS = ("sorted_sequence", "boundaries", "bins")
_DISTRIBUTION_BY_NAME = {"running_var": "positive", "std": "positive", "random_samples": "unit"}
_POOL_SIZE = 1009  # the number of values that `make_cheaply` repeats
_CPU = torch.device("cpu")


def parameter_of(name: str, operand: Operand, dims: Mapping[SizeLocation, Dim]) -> TensorParameter:
    """Return the parameter for an operand. A size that is not in `dims` is a constant."""
    shape = tuple(dims.get((name, dim), Dim((), size)) for dim, size in enumerate(operand.shape))
    # An empty dtype means that the tensor takes the case's.
    dtype = "" if operand.dtype == CASE_DTYPE else operand.dtype
    if operand.listed is not None:
        return TensorParameter(name, shape, dtype, Domain.EXAMPLE)
    if operand.below is not None:
        below = dims.get((name, None), Dim((), operand.below))
        return TensorParameter(name, shape, dtype, Domain.INDICES, below=below)
    domain = Domain.SORTED if name in _SORTED_ARGUMENTS else Domain.ANY
    return TensorParameter(name, shape, dtype, domain)


def make(
    name: str, operand: Operand, distribution: str, dtype: torch.dtype, seed: int, position: int
) -> torch.Tensor:
    """Return the values of the tensor at this position in a call, on the CPU.

    If the distribution does not suit the tensor, it gets the plain values of its domain.
    """
    if operand.listed is not None:
        return torch.tensor(operand.listed, dtype=dtype).view(operand.shape)
    if operand.below is not None:
        is_suited = distribution == "repeated"
    elif dtype.is_floating_point:
        distribution = _DISTRIBUTION_BY_NAME.get(name, distribution)
        only_for_first = ("nan", "inf", "masked") if position else ()
        # "repeated" (duplicate indices) and "ends" (a dtype's extreme values) are for integers.
        is_suited = distribution not in ("repeated", "ends", *only_for_first)
    else:
        is_suited = True
    row_dims, seed = range(len(operand.shape))[-1:], seed + SEED_STEP * position
    parameter = parameter_of(name, operand, {})
    # This is its index in a list of index tensors, so that two of them get different values.
    earlier_indices = int(name[-2]) if re.fullmatch(r"indices\[\d\]", name) else 0
    request = TensorRequest(parameter, {}, dtype, row_dims, seed, position, _CPU, earlier_indices)
    return domains.generate(request, distribution if is_suited else domains.PLAIN)


def make_cheaply(
    name: str, operand: Operand, distribution: str, dtype: torch.dtype, seed: int, position: int
) -> torch.Tensor:
    """Return values like those of `make`, but far sooner, to ask whether aten takes a call."""
    # Indices, masks, listed values and sorted tensors are not cut from the pool.
    if not operand.is_data or name in _SORTED_ARGUMENTS:
        return make(name, operand, distribution, dtype, seed, position)
    pool = _pool(name if name in _DISTRIBUTION_BY_NAME else "", distribution, dtype, position)
    repeated = pool.repeat(operand.numel // _POOL_SIZE + 1)
    return repeated[: operand.numel].view(operand.shape).detach()


@functools.cache
def _pool(name: str, distribution: str, dtype: torch.dtype, position: int) -> torch.Tensor:
    """Return a short vector of values, which `make_cheaply` repeats to fill a tensor."""
    return make(name, Operand("", (_POOL_SIZE,)), distribution, dtype, 0, position)

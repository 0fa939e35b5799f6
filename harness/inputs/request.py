"""What is needed to make the values of one tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .distributions import Elements, make_values
from .parameters import TensorParameter
from .sizes import Sizes

# The seed of a tensor is that of its case, plus this for each tensor before it.
SEED_STEP = 1000


@dataclass(frozen=True)
class TensorRequest:
    """One tensor to be made.

    Attributes:
        tensor: The signature's description of it, with its dims and its domain.
        sizes: The value of each named size of the case.
        row_dims: The dims that form one of its rows.
        position: Its index among the tensors of the call.
        earlier_indices: The number of index tensors before it, from which it should differ.
        shortest: For lengths, offsets or counts: the minimum length of each sequence, if any.
    """

    tensor: TensorParameter
    sizes: Sizes
    dtype: torch.dtype
    row_dims: Sequence[int]
    seed: int
    position: int
    device: torch.device
    earlier_indices: int = 0
    shortest: Sequence[int] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape(self.sizes)

    def elements(self) -> Elements:
        """Return the flat indices of all its elements, with the means to draw values for them."""
        index = torch.arange(math.prod(self.shape), device=self.device)
        return Elements(index, max(math.prod(self.shape[-1:]), 1), self.seed, self.dtype)

    def draw(self, distribution: str, dtype: torch.dtype) -> torch.Tensor:
        """Return a tensor of this shape, filled from the named input distribution."""
        return make_values(distribution, self.shape, self.row_dims, dtype, self.seed, self.device)

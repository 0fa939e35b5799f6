"""Making the values of a tensor parameter, so that they lie in its domain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .distributions import INTEGER_DISTRIBUTIONS, Elements, first_tiles, make_values
from .parameters import Domain, TensorParameter
from .sizes import Sizes

PLAIN = "normal"
# Large values in two tensors at once would leave nothing of their product to judge.
_FOR_ONE_TENSOR = ("peak", "spike", "wide", "thousands", "negative", "offset", "zero_rows", "tiny")
ONLY_FOR_ALL_TENSORS = ("positive", "ties", "halves", "whole", "constant")
FOR_ALL_TENSORS = (*ONLY_FOR_ALL_TENSORS, "tiny", "zero_rows")
_BY_DOMAIN = {
    Domain.POSITIVE: ("wide", "tiny", "constant"),
    Domain.PROBABILITIES: ("peak", "constant"),
    Domain.SORTED: ("ties",),
    Domain.INTEGERS: ("ends", "ties"),
    Domain.MASK: ("masked_start", "masked_end", "masked_rows"),
}
_SPECIALS = (0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 0.5, -0.0, 2.5, -30.0, 30.0, -1e-4, 1e4)


@dataclass(frozen=True)
class TensorRequest:
    """One tensor to be made.

    Attributes:
        row_dims: The dims that form one of its rows.
        position: Its index among the tensors of the call.
    """

    tensor: TensorParameter
    sizes: Sizes
    dtype: torch.dtype
    row_dims: Sequence[int]
    seed: int
    position: int
    device: torch.device

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape(self.sizes)

    def elements(self) -> Elements:
        index = torch.arange(math.prod(self.shape), device=self.device)
        return Elements(index, max(math.prod(self.shape[-1:]), 1), self.seed, self.dtype)

    def draw(self, distribution: str, dtype: torch.dtype) -> torch.Tensor:
        return make_values(distribution, self.shape, self.row_dims, dtype, self.seed, self.device)


def special_distributions(tensor: TensorParameter, is_first: bool) -> Sequence[str]:
    """Return the distributions to try on a tensor. Only the first float tensor gets NaN."""
    if tensor.domain == Domain.INDICES:
        names = ["repeated", "ends"]
        if tensor.takes_negative_indices:
            names.append("from_the_end")
        return [*names, "ignored"] if tensor.ignored else names
    if tensor.domain != Domain.ANY:
        return _BY_DOMAIN.get(tensor.domain, ())
    if "float8" in tensor.dtype:
        return ("peak", "zero_rows", "positive", "ties", "whole", "constant")
    names = list(dict.fromkeys([*_FOR_ONE_TENSOR, *FOR_ALL_TENSORS]))
    if is_first:
        names.append("nan")
    return [*names, "masked", "masked_start"] if tensor.takes_neg_inf else names


def generate(
    request: TensorRequest, distribution: str, ignored: Sequence[int] = ()
) -> torch.Tensor:
    """Return values from the seed. `ignored` has the out-of-range indices with a meaning."""
    tensor = request.tensor
    if request.dtype.is_floating_point:
        values = _floats(request, distribution)
    elif tensor.domain == Domain.MASK:
        values = _mask(request.elements(), distribution).view(request.shape)
    elif tensor.below:
        below = tensor.below.evaluate(request.sizes)
        values = _in_range(request.elements(), tensor, distribution, below, ignored)
        values = values.view(request.shape)
    elif distribution in INTEGER_DISTRIBUTIONS:
        values = request.draw(distribution, request.dtype)
    else:
        values = _operands(request, distribution).to(request.dtype).view(request.shape)
    return (values.sort().values if tensor.domain == Domain.SORTED else values).to(request.dtype)


def from_stored(request: TensorRequest, stored: torch.Tensor) -> torch.Tensor:
    """Return stored values, cut or repeated to the shape that is asked for."""
    tensor, values = request.tensor, resized(stored, request.shape).to(request.device)
    if tensor.below and values.shape != stored.shape:  # the range may have shrunk too
        values = values.clamp(max=max(tensor.below.evaluate(request.sizes) - 1, 0))
    is_weight = tensor.domain == Domain.STATE and values.is_floating_point() and values.numel()
    if is_weight and values.min() == values.max():  # a weight of all ones hides whether it is used
        noise = make_values("unit", values.shape, (), torch.float32, request.seed, request.device)
        values = values + noise - 0.5
    return values.to(request.dtype)


def resized(values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return a contiguous copy that is cut, or repeated, along each dim to this shape."""
    values = values.detach()[tuple(slice(size) for size in shape)]
    if not values.numel():
        return values.new_zeros(shape)
    for dim, size in enumerate(shape):
        if size > values.shape[dim]:
            copies = math.ceil(size / values.shape[dim])
            values = torch.cat([values] * copies, dim).narrow(dim, 0, size)
    return values.clone(memory_format=torch.contiguous_format)


def _floats(request: TensorRequest, distribution: str) -> torch.Tensor:
    tensor = request.tensor
    dtype = torch.float32 if request.dtype.itemsize == 1 else request.dtype  # float8 has few ops
    if tensor.domain == Domain.UNIT:
        return request.draw("unit", dtype)
    if tensor.domain == Domain.PROBABILITIES:
        # The weights are whole numbers, so their sum is the same on every device.
        weights = (request.draw(distribution, torch.float32).double() + 7).pow(4).floor() + 1
        values = weights / weights.sum(-1, keepdim=True)
    elif tensor.domain == Domain.POSITIVE:
        values = request.draw("positive" if distribution == PLAIN else distribution, dtype)
        values = values.abs().clamp(min=torch.finfo(request.dtype).tiny)
    elif distribution == "specials":
        values = _every_pair(request, torch.tensor(_SPECIALS, dtype=torch.float64))
    else:
        values = request.draw(distribution, dtype)
    return values * tensor.scale if distribution == PLAIN and tensor.scale != 1 else values


def _every_pair(request: TensorRequest, choices: torch.Tensor) -> torch.Tensor:
    """Return the choices in an order in which each meets each of the next tensor's."""
    index = request.elements().index
    shift = index // len(choices) * request.position + request.seed % 1000
    return choices.to(request.device)[(index + shift) % len(choices)].view(request.shape)


def _operands(request: TensorRequest, distribution: str) -> torch.Tensor:
    """Return integers or bools for an arithmetic op.

    Only the first tensor gets 0 and -1, since a division by either may end the process.
    """
    elements = request.elements()
    if request.dtype == torch.bool:
        return elements.bits() % (16 if distribution == "ends" else 2) != 0
    info = torch.iinfo(request.dtype)
    if distribution == "ends":
        ends = [info.max, info.min or 3, info.max - 1, info.min + 1, 1, 2, -2 if info.min else 7]
        return _every_pair(request, torch.tensor(ends))
    values = elements.bits() % (3 if distribution == "ties" else 6) + (2 if request.position else 0)
    is_signed = info.min < 0 and distribution in (PLAIN, "ties")
    return values * elements.signs().long() if is_signed else values


def _mask(elements: Elements, distribution: str) -> torch.Tensor:
    """Return a bool mask. Either value may be the one that hides, so a plain row has both."""
    row, col = elements.row, elements.col
    if distribution == "masked_start":
        return col >= first_tiles(elements)
    if distribution == "masked_end":
        return col < first_tiles(elements)
    true_col = (row + elements.seed) % elements.row_length
    false_col = (true_col + 1) % elements.row_length
    values = (elements.bits() % 2 == 0).masked_fill(col == false_col, False)
    values = values.masked_fill(col == true_col, True)
    return values.where(row % 3 == 2, row % 3 == 1) if distribution == "masked_rows" else values


def _in_range(
    elements: Elements,
    tensor: TensorParameter,
    distribution: str,
    below: int,
    ignored: Sequence[int],
) -> torch.Tensor:
    """Return integers or indices from `tensor.low` up to `below`."""
    below = max(below, 1) if tensor.domain == Domain.INDICES else below
    low, index = min(tensor.low, below - 1), elements.index
    count = max(below - low, 1)
    if distribution in ("repeated", "ties"):
        values = (elements.bits() % 2 * (count // 2) + count // 3) % count
    elif distribution == "ends":
        values = (index + 1) % 2 * (count - 1)
    elif tensor.domain == Domain.INDICES:
        # A stride that is coprime to the count repeats no index until it must.
        strides = range(int(count * 0.618) | 1, 2 * count + 2)
        stride = next(stride for stride in strides if math.gcd(stride, count) == 1)
        values = (index * stride + count - 1 + elements.seed % 1000) % count
    else:
        values = (elements.bits() << 31 | elements.bits(1)) % count
    if distribution == "from_the_end":
        return values - count * ((elements.bits(2) % 3 == 0) | (index == 0))
    if distribution == "ignored" and ignored:
        special = torch.tensor(ignored, device=values.device)[index // 2 % len(ignored)]
        return special.where(index % 2 == 1, values)
    return values + low

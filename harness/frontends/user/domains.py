"""The values of a tensor of a signature: the recipes that its domain has, and how each is made."""

import math
from collections.abc import Sequence

import torch

from ...inputs.distributions import Cells, make_values
from . import signature as kinds
from .signature import TensorSpec

PLAIN = "normal"
# For each tensor in turn. Large values in two at once would leave nothing of a product to judge.
_ALONE = ("peak", "spike", "wide", "thousands", "negative", "offset", "zero_rows", "tiny")
TOGETHER = ("positive", "ties", "halves", "whole", "constant", "tiny", "zero_rows")
_FLOAT8 = ("peak", "zero_rows", "positive", "ties", "whole", "constant")
_MASKS = ("masked", "masked_start")


def special_recipes(tensor: TensorSpec, is_first: bool) -> Sequence[str]:
    if tensor.domain == kinds.INDICES:
        special = ["repeated", "ends"]
        if tensor.from_the_end:
            special.append("from_the_end")
        return [*special, "ignored"] if tensor.ignored else special
    if tensor.domain == kinds.ANY and "float8" not in tensor.dtype:
        special = list(dict.fromkeys([*_ALONE, *TOGETHER]))
        if is_first:
            special.append("nan")
        return [*special, *_MASKS] if tensor.takes_masks else special
    return {
        kinds.ANY: _FLOAT8,
        kinds.POSITIVE: ("wide", "tiny", "constant"),
        kinds.PROBABILITIES: ("peak", "constant"),
        kinds.SORTED: ("ties",),
        kinds.INTEGERS: ("ends", "ties"),
        kinds.MASK: ("masked_start", "masked_end", "masked_rows"),
    }.get(tensor.domain, ())


def make(
    tensor: TensorSpec,
    recipe: str,
    sizes: kinds.Sizes,
    dtype: torch.dtype,
    seed: int,
    device: torch.device,
    ignored: Sequence[int],
) -> torch.Tensor:
    shape, domain = tensor.shape(sizes), tensor.domain
    if not dtype.is_floating_point:
        index = torch.arange(math.prod(shape), device=device)
        cells = Cells(index, max(shape[-1], 1) if shape else 1, seed, dtype)
        if dtype == torch.bool:
            return _mask(cells, recipe).view(shape)
        assert tensor.below
        values = _integers(cells, tensor, recipe, tensor.below.at(sizes), ignored).view(shape)
        return (values.sort().values if domain == kinds.SORTED else values).to(dtype)

    def floats(name: str, dtype: torch.dtype = dtype) -> torch.Tensor:
        wide = torch.float32 if dtype.itemsize == 1 else dtype
        return make_values(name, shape, range(len(shape))[-1:], wide, seed, device)

    if domain == kinds.PROBABILITIES:  # whole weights, whose sum is the same on any device
        weights = (floats(recipe, torch.float32).double() + 7).pow(4).floor() + 1
        values = weights / weights.sum(-1, keepdim=True)
    elif domain == kinds.POSITIVE:
        values = floats("positive" if recipe == PLAIN else recipe).abs()
        values = values.clamp(min=torch.finfo(dtype).tiny)
    else:
        values = floats("unit" if domain == kinds.UNIT else recipe)
    if tensor.scale != 1 and recipe == PLAIN and domain != kinds.UNIT:
        values = values * tensor.scale
    return (values.sort().values if domain == kinds.SORTED else values).to(dtype)


def _mask(cells: Cells, recipe: str) -> torch.Tensor:
    """Either value may be the one that hides, so a plain row has both."""
    if recipe in ("masked_start", "masked_end"):
        start = cells.col < 2 ** (cells.length - 1).bit_length() // 2
        return ~start if recipe == "masked_start" else start
    kept = (cells.row + cells.seed) % cells.length
    values = (cells.bits() % 2 == 0).masked_fill(cells.col == (kept + 1) % cells.length, False)
    values = values.masked_fill(cells.col == kept, True)
    return (
        values.where(cells.row % 3 == 2, cells.row % 3 == 1) if recipe == "masked_rows" else values
    )


def _integers(
    cells: Cells, tensor: TensorSpec, recipe: str, below: int, ignored: Sequence[int]
) -> torch.Tensor:
    low = min(tensor.low, below - 1)
    count, some = max(below - low, 1), cells.bits(2) % 3 == 0
    values = (cells.bits() << 31 | cells.bits(1)) % count
    if recipe in ("repeated", "ties"):
        values = (cells.bits() % 2 * (count // 2) + count // 3) % count
    elif recipe == "ends":
        values = (cells.index + 1) % 2 * (count - 1)
    elif tensor.domain == kinds.INDICES:  # as few alike as can be
        stride = next(
            n for n in range(int(count * 0.618) | 1, 2 * count + 2) if math.gcd(n, count) == 1
        )
        values = (cells.index * stride + count - 1 + cells.seed % 1000) % count
    if recipe == "from_the_end":
        return values - count * (some | (cells.index == 0))
    if recipe == "ignored" and ignored:
        special = torch.tensor(ignored, device=values.device)[cells.index // 2 % len(ignored)]
        return special.where(cells.index % 2 == 1, values)
    return values + low

"""The values of a catalogue case's tensors."""

import functools
import math

import torch

from ...inputs.distributions import Cells, make_values
from .operands import Operand

PLAIN = ("normal", "positive", "unit", "above_one")  # the first that gives numbers is an op's own
_SPECIALS = (0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 0.5, -0.0, 2.5, -30.0, 30.0, -1e-4, 1e4)
_POOL = 1009
_SORTED = ("sorted_sequence", "boundaries", "bins")
_DOMAINS = {"running_var": "positive", "std": "positive", "random_samples": "unit"}


def make(
    name: str, operand: Operand, recipe: str, dtype: torch.dtype, seed: int, turn: int
) -> torch.Tensor:
    """`turn` is the tensor's place in the call."""
    shape = operand.shape
    if operand.listed is not None:
        return torch.tensor(operand.listed, dtype=dtype).view(shape)
    cells = Cells(
        torch.arange(operand.numel), max(shape[-1], 1) if shape else 1, seed + 1000 * turn, dtype
    )
    if operand.below is not None:
        values = _indices(cells, max(operand.below, 1), recipe)
    elif dtype == torch.bool:
        values = cells.bits() % (16 if recipe == "ends" else 2) != 0
    elif not dtype.is_floating_point:
        values = _integers(cells, recipe, turn)
    else:
        values = _floats(cells, shape, _DOMAINS.get(name, recipe), turn)
    values = values.to(dtype).reshape(shape)
    return values.sort().values if name in _SORTED and shape else values


@functools.cache
def _pool(name: str, recipe: str, dtype: torch.dtype, turn: int) -> torch.Tensor:
    return make(name, Operand("", (_POOL,)), recipe, dtype, 0, turn)


def rough(
    name: str, operand: Operand, recipe: str, dtype: torch.dtype, seed: int, turn: int
) -> torch.Tensor:
    """Far quicker than `make`, for asking whether the reference takes a call."""
    if not operand.is_data or name in _SORTED:
        return make(name, operand, recipe, dtype, seed, turn)
    pool = _pool(name if name in _DOMAINS else "", recipe, dtype, turn)
    return pool.repeat(operand.numel // _POOL + 1)[: operand.numel].view(operand.shape).detach()


def _crossed(choices: torch.Tensor, cells: Cells, turn: int) -> torch.Tensor:
    """Each value of one tensor meets each of the next."""
    return choices[
        (cells.index + cells.index // len(choices) * turn + cells.seed % 1000) % len(choices)
    ]


def _floats(cells: Cells, shape: tuple[int, ...], recipe: str, turn: int) -> torch.Tensor:
    if recipe == "specials":
        return _crossed(torch.tensor(_SPECIALS, dtype=torch.float64), cells, turn)
    if recipe == "above_one":
        return cells.normal() * 0.5 + 4
    if recipe in ("repeated", "ends") or (turn and recipe in ("nan", "inf", "masked")):
        recipe = "normal"
    dims = range(len(shape))[-1:]
    return make_values(recipe, shape, dims, cells.dtype, cells.seed, torch.device("cpu"))


def _integers(cells: Cells, recipe: str, turn: int) -> torch.Tensor:
    """After the first tensor there is neither 0 nor -1, by which a division may end the process."""
    info = torch.iinfo(cells.dtype)
    if recipe == "ends":
        ends = [info.max, info.min or 3, info.max - 1, info.min + 1, 1, 2, -2 if info.min else 7]
        return _crossed(torch.tensor(ends), cells, turn)
    values = cells.bits() % (3 if recipe == "ties" else 6) + (2 if turn else 0)
    return values * cells.signs().long() if info.min and recipe in ("normal", "ties") else values


def _indices(cells: Cells, count: int, recipe: str) -> torch.Tensor:
    """As few alike as can be, unless they are to be repeated."""
    if recipe == "repeated":
        return (cells.bits() % 2 * (count // 2) + count // 3) % count
    stride = next(
        n for n in range(int(count * 0.618) | 1, 2 * count + 2) if math.gcd(n, count) == 1
    )
    return (cells.index * stride + count - 1 + cells.seed % 1000) % count

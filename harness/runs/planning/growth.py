"""How the tensors and the grids of a call grow with its sizes, from a few runs of its host code.

An op's spec describes only its inputs. A call's largest tensor may be one that it makes for itself,
such as the `[T*K, 2*I]` activations of a mixture of experts.

A *size* is a named dimension of the op, such as `T`. A call's *footprint* is the shapes of the
tensors that it is given or makes, and its launch grids.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...devices.vendors.facts import Limits
from ...inputs.sizes import Sizes
from ...judging.invariants.large_sizes import Footprint


class Measurement(NamedTuple):
    """One trial run of the host code: the sizes that it was given, and the footprint seen."""

    sizes: Sizes
    footprint: Footprint


@dataclass(frozen=True)
class DimFormula:
    """A dim or a grid's axis, as a factor times a product of named sizes.

    For example, `cdiv(T, 64)` is `DimFormula(1 / 64, ("T",))`.
    """

    factor: float
    names: tuple[str, ...]

    def at(self, sizes: Sizes) -> int:
        return math.ceil(self.factor * math.prod(sizes[name] for name in self.names))


def elements(formulas: Sequence[DimFormula], sizes: Sizes) -> int:
    """Return the element count of a shape or a grid, given as formulas, at these sizes."""
    return math.prod(formula.at(sizes) for formula in formulas)


@dataclass(frozen=True)
class GrowingTensor:
    """A tensor of the call, with each dim as a function of the sizes."""

    dims: Sequence[DimFormula]
    itemsize: int
    holds_indices: bool


class Growth:
    """Predicts a call's tensors and grids at any sizes.

    Parameters:
        ordinary: The call at ordinary sizes.
        enlarged: For each size's name, the call in which that size is much larger.
    """

    def __init__(self, ordinary: Measurement, enlarged: Mapping[str, Measurement]) -> None:
        self._ordinary, self._enlarged = ordinary, enlarged
        self.tensors = []
        # A key says where a tensor or a grid comes from, and so finds it in the other calls.
        for key, (shape, itemsize, holds_indices) in ordinary.footprint.tensors.items():
            shapes = {n: p.footprint.tensors.get(key, (shape,))[0] for n, p in enlarged.items()}
            self.tensors.append(GrowingTensor(self._fit(shape, shapes), itemsize, holds_indices))
        self.grids = [
            self._fit(grid, {n: p.footprint.grids.get(key, grid) for n, p in enlarged.items()})
            for key, grid in ordinary.footprint.grids.items()
        ]

    def _grows_with(self, name: str, other: str) -> bool:
        """Return whether a constraint makes `other` grow with `name`."""
        return other != name and self._enlarged[name].sizes[other] != self._ordinary.sizes[other]

    def _fit(
        self, shape: Sequence[int], enlarged_shapes: Mapping[str, Sequence[int]]
    ) -> list[DimFormula]:
        """Return a formula for each dim of a shape or a grid, from the sizes that make it grow.

        `shape` is its value at ordinary sizes, and `enlarged_shapes` its value when each size is
        enlarged.
        """
        formulas = []
        for index, value in enumerate(shape):
            grown = {
                n: s[index]
                for n, s in enlarged_shapes.items()
                if len(s) == len(shape) and s[index] > value
            }
            # If a constraint made another size grow too, the growth is put down to that size.
            names = list(grown)
            for name in grown:
                if any(self._grows_with(name, other) for other in names):
                    names.remove(name)
            factors = (
                grown[n] / math.prod(self._enlarged[n].sizes[m] for m in names) for n in names
            )
            formulas.append(DimFormula(min(factors, default=value), tuple(names)))
        return formulas

    def total_bytes(self, sizes: Sizes) -> int:
        """Return the memory of all the tensors together, though some may be freed early."""
        return sum(elements(tensor.dims, sizes) * tensor.itemsize for tensor in self.tensors)

    def max_index_elements(self, sizes: Sizes) -> int:
        """Return the element count of the largest tensor that may hold indices."""
        return max((elements(t.dims, sizes) for t in self.tensors if t.holds_indices), default=0)

    def grids_fit(self, sizes: Sizes, limits: Limits) -> bool:
        """Return whether every grid stays within the device's limits, in total and on each axis."""
        return all(
            elements(grid, sizes) <= (limits.grid_product or math.inf)
            and all(
                x.at(sizes) <= limit for x, limit in zip(grid, limits.grid_axes or (), strict=False)
            )
            for grid in self.grids
        )

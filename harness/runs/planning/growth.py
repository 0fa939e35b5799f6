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


class Probe(NamedTuple):
    """One trial run of the host code: the sizes that it was given, and the footprint seen."""

    sizes: Sizes
    footprint: Footprint


@dataclass(frozen=True)
class Extent:
    """A dim or a grid's axis, as a product of sizes. `cdiv(T, 64)` is `Extent(1 / 64, ("T",))`."""

    factor: float
    names: tuple[str, ...]

    def at(self, sizes: Sizes) -> int:
        return math.ceil(self.factor * math.prod(sizes[name] for name in self.names))


def elements(extents: Sequence[Extent], sizes: Sizes) -> int:
    return math.prod(extent.at(sizes) for extent in extents)


@dataclass(frozen=True)
class GrowingTensor:
    """A tensor of the call, with each dim as a function of the sizes."""

    dims: Sequence[Extent]
    itemsize: int
    holds_indices: bool


class Growth:
    """Predicts a call's tensors and grids at any sizes.

    Parameters:
        base: The call at ordinary sizes.
        probes: For each size, the call in which that size is much larger.
    """

    def __init__(self, base: Probe, probes: Mapping[str, Probe]) -> None:
        self._base, self._probes = base, probes
        self.tensors = []
        for key, (shape, itemsize, holds_indices) in base.footprint.tensors.items():
            shapes = {n: p.footprint.tensors.get(key, (shape,))[0] for n, p in probes.items()}
            self.tensors.append(GrowingTensor(self._fit(shape, shapes), itemsize, holds_indices))
        self.grids = [
            self._fit(grid, {n: p.footprint.grids.get(key, grid) for n, p in probes.items()})
            for key, grid in base.footprint.grids.items()
        ]

    def _drags(self, name: str, other: str) -> bool:
        """Return whether a constraint makes `other` grow with `name`."""
        return other != name and self._probes[name].sizes[other] != self._base.sizes[other]

    def _fit(self, shape: Sequence[int], probed: Mapping[str, Sequence[int]]) -> list[Extent]:
        """Return a formula for each dim of a shape or a grid, from the sizes that make it grow.

        `shape` is its value in the base call, and `probed` its value when each size is raised.
        """
        extents = []
        for index, value in enumerate(shape):
            grown = {
                n: s[index] for n, s in probed.items() if len(s) == len(shape) and s[index] > value
            }
            names = list(grown)
            for name in grown:
                if any(self._drags(name, other) for other in names):
                    names.remove(name)
            factors = (grown[n] / math.prod(self._probes[n].sizes[m] for m in names) for n in names)
            extents.append(Extent(min(factors, default=value), tuple(names)))
        return extents

    def total_bytes(self, sizes: Sizes) -> int:
        """Return the memory of all the tensors together, though some may be freed early."""
        return sum(elements(tensor.dims, sizes) * tensor.itemsize for tensor in self.tensors)

    def most_indices(self, sizes: Sizes) -> int:
        """Return the element count of the largest tensor that may hold indices."""
        return max((elements(t.dims, sizes) for t in self.tensors if t.holds_indices), default=0)

    def grids_fit(self, sizes: Sizes, limits: Limits) -> bool:
        """Return whether every grid stays within the device's limits at these sizes."""
        return all(
            elements(grid, sizes) <= (limits.grid_product or math.inf)
            and all(
                x.at(sizes) <= most for x, most in zip(grid, limits.grid_axes or (), strict=False)
            )
            for grid in self.grids
        )

"""The signature of an aten call. Its cases describe each tensor in full, as in `self=T[4,37]`.

A `SizeLocation` says where a size occurs: `("self", 1)` is dim 1 of `self`. With None as the dim,
it is an integer argument or the end of an index tensor's range. An `Operand` is a case's
description of one tensor. Its `below` is the end of that range, `listed` holds its values if the
case spells them out, and it `is_data` if it has neither and is no bool mask.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...inputs.parameters import Choice, Parameter, Scalar
from ...inputs.signature import Signature
from ...inputs.sizes import Dim, Size, Sizes
from ...inputs.traits import ZERO_DIMS, Topic, Trait
from ...model.case import CASE_DTYPE, Case
from . import schemas
from .operands import (
    Operand,
    SizeLocation,
    forward_op,
    leaves_of,
    operands,
    sizes_by_location,
    with_operands,
    with_sizes_at,
)
from .values import parameter_of


@dataclass(frozen=True)
class SizeGroup:
    """The locations in a call that change size together.

    Attributes:
        locations: Each location, with its size in the example.
        step: 1 if the locations are always equal. Otherwise they keep their ratios, and the
            smallest is a multiple of this.
    """

    locations: dict[SizeLocation, int]
    step: int = 1

    @property
    def example(self) -> int:
        """Return the group's size in the example, which is that of its smallest location."""
        return min(self.locations.values())

    @property
    def name(self) -> str:
        leaf, dim = next(iter(self.locations))
        return leaf if dim is None else f"{leaf}.shape[{dim}]"

    def at_size(self, size: int) -> dict[SizeLocation, int]:
        """Return the size of each location when the group has this size."""
        if self.step == 1:
            return dict.fromkeys(self.locations, size)
        return {
            location: example * size // self.example for location, example in self.locations.items()
        }


@dataclass(frozen=True)
class AtenSignature(Signature):
    """The calls that differ from one example only in their sizes.

    For example, `aten::mm/.../mat2=T[4,5]/self=T[3,4]` has three sizes, of which the second is at
    the locations `("self", 1)` and `("mat2", 0)`.

    Attributes:
        example: The call that all cases of the signature are made from.
        groups: The locations of each size, in the order of `sizes`.
    """

    example: Case = field(kw_only=True)
    groups: tuple[SizeGroup, ...] = field(kw_only=True)

    @classmethod
    def of(
        cls,
        example: Case,
        groups: Sequence[SizeGroup],
        dtypes: Sequence[str],
        choices: Sequence[Choice] = (),
    ) -> "AtenSignature":
        """Return the signature of an example in which these groups of locations may change size."""
        dims = {location: Dim((), size) for location, size in sizes_by_location(example).items()}
        for group in groups:
            for location, size in group.locations.items():
                dims[location] = Dim((group.name,), size // group.example if group.step > 1 else 1)
        tensors = operands(example)
        parameters: list[Parameter] = [
            parameter_of(leaf, tensors[leaf], dims)
            if leaf in tensors
            else Scalar(leaf, dims.get((leaf, None), value))
            for _, leaf, value in leaves_of(example)
        ]
        sizes = tuple(
            Size(group.name, group.example, small=2 + index, step=group.step)
            for index, group in enumerate(groups)
        )
        return cls(
            example.op,
            (*parameters, *choices),
            sizes,
            tuple(dtypes),
            traits=_traits_of(example),
            example=example,
            groups=tuple(groups),
        )

    @classmethod
    def of_case(cls, case: Case, dtypes: Sequence[str]) -> "AtenSignature":
        """Return the signature for shrinking a case, whose equal sizes are taken to be one size.

        Each optional argument that the case gives may also be left out.
        """
        by_size: dict[int, dict[SizeLocation, int]] = {}
        for location, size in sizes_by_location(case).items():
            by_size.setdefault(size, {})[location] = size
        # The range of an index only follows a size; it is not one by itself.
        ranges = {(leaf, None) for leaf in operands(case)}
        groups = [SizeGroup(locations) for locations in by_size.values() if set(locations) - ranges]
        known = schemas.parameters(forward_op(case))
        options = [
            # None leaves the argument out, and a finding says only that it was given.
            Choice(name, (None, value), is_option=True)
            for name, value in case.args
            if name in known and schemas.is_optional(known[name]) and value != CASE_DTYPE
        ]
        return cls.of(case, groups, dtypes, options)

    @property
    def first_dims(self) -> Sequence[Dim]:
        """Return the dims of the first tensor or, with no tensor, the size arguments."""
        if self.tensors:
            return self.tensors[0].dims
        scalars = (p.value for p in self.parameters if isinstance(p, Scalar))
        return [value for value in scalars if isinstance(value, Dim)]

    @functools.cached_property
    def sizes_of_first_tensor(self) -> list[Size]:
        """Return the first tensor's sizes, the innermost first. With no tensor, return all."""
        first = self.tensors[0].name if self.tensors else None
        pairs = zip(reversed(self.sizes), reversed(self.groups), strict=True)
        return [s for s, g in pairs if not first or any(leaf == first for leaf, _ in g.locations)]

    @functools.cached_property
    def tiled_sizes(self) -> list[Size]:
        """Return the sizes that a kernel is likely to cut into tiles.

        They are the first tensor's last two, and two that it lacks. Any further size is usually
        that of a window, as in a convolution.
        """
        others = [size for size in self.sizes if size not in self.sizes_of_first_tensor]
        return [*self.sizes_of_first_tensor[:2], *others[:2]]

    @functools.cached_property
    def batch_sizes(self) -> list[Size]:
        return self.sizes_of_first_tensor[2:]

    def is_batch(self, name: str) -> bool:
        return any(size.name == name for size in self.batch_sizes)

    def tiled_index(self, size: Size) -> int:
        """Return 0 or 1 for a size of the first tensor, and 2 or 3 for one of another."""
        first = self.sizes_of_first_tensor[:2]
        return first.index(size) if size in first else 2 + self.tiled_sizes.index(size) - len(first)

    def blank_case(self) -> Case:
        return self.example

    def sizes_of(self, case: Case) -> dict[str, int]:
        sizes = sizes_by_location(case)
        return {g.name: min(sizes[location] for location in g.locations) for g in self.groups}

    def write_sizes(self, case: Case, sizes: Sizes) -> Case:
        """Return the case with these sizes at each location of their groups."""
        changed = (group.at_size(sizes[group.name]) for group in self.groups if group.name in sizes)
        return with_sizes_at(
            case, {location: n for locations in changed for location, n in locations.items()}
        )

    def extents(self, case: Case) -> dict[str, int]:
        """Return the case's largest size, under the phrase with which a report quotes it."""
        shapes = [case.shape, *(operand.shape for operand in operands(case).values())]
        return {"a size of at least {:,}": max((n for shape in shapes for n in shape), default=0)}

    def with_tensor_changed(self, case: Case, name: str, **changes: Any) -> Case | None:
        """Return the case with one tensor given another `shape` or `dtype`, or made a `number`.

        Return None if the tensor has stored values, or holds indices or a mask and is to change in
        more than its shape.
        """
        operand = operands(case)[name]
        if operand.listed is not None or ("shape" not in changes and not operand.is_data):
            return None
        if "number" in changes:
            return with_operands(case, {name: changes["number"]})
        dtype = changes.get("dtype", operand.dtype) or CASE_DTYPE
        changed = Operand(dtype, changes.get("shape", operand.shape), operand.below)
        return with_operands(case, {name: changed})


def _traits_of(case: Case) -> tuple[Trait, ...]:
    """Return the ways in which the case is unusual, in the words that a failure's report uses."""
    tensors, known = operands(case), schemas.parameters(forward_op(case))
    has_number = any(
        leaf not in tensors and value != "None" and schemas.type_name(known[name]) == "Tensor"
        for name, leaf, value in leaves_of(case)
    )
    has_other_dtype = any(x.is_data and x.dtype != CASE_DTYPE for x in tensors.values())
    conditions: Mapping[Trait, bool] = {
        Trait("mixed dtypes", Topic.MIXED_DTYPES): has_other_dtype,
        Trait("a number for a tensor", Topic.NUMBER): has_number,
        ZERO_DIMS: any(not tensor.shape for tensor in tensors.values()),
    }
    return tuple(trait for trait, holds in conditions.items() if holds)

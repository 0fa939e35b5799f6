"""A signature: all the calls of one form that an op takes."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..model.case import Case, shares_memory
from .parameters import ABSENT, Choice, Domain, Parameter, TensorParameter
from .sizes import Dim, Size, Sizes
from .traits import Trait

S = TypeVar("S", bound="Signature")

# A tensor whose elements share memory would no longer be in one of these domains.
_NEED_DISTINCT_ELEMENTS = (Domain.EXAMPLE, Domain.MADE, Domain.SORTED, Domain.PROBABILITIES)


@dataclass(frozen=True)
class Signature:
    """The parameters of an op, and the constraints between their sizes.

    For example, the signature of a matmul has the parameters `a: T[M, K]` and `b: T[K, N]`, and the
    sizes M, K and N. One of its cases is `matmul/float16/M=67,K=131,N=5/normal`.

    A case of this class holds its sizes by name. Where case ids write the sizes in another way, a
    subclass overrides `sizes_of` and `write_sizes`.

    Attributes:
        op: The name of the op.
        parameters: The leaves of the call's arguments, in order.
        sizes: The named sizes that the parameters' dims are made of.
        dtypes: The dtypes that a case may have. The plainest comes first.
        plain_values: The input distribution of its plainest case.
        number: Its index among the op's signatures.
        traits: What sets it apart from the op's plainest signature.
        notes: What the user should know about how it was inferred.
    """

    op: str
    parameters: tuple[Parameter, ...]
    sizes: tuple[Size, ...]
    dtypes: tuple[str, ...]
    plain_values: str = "normal"
    number: int = 0
    traits: tuple[Trait, ...] = ()
    notes: tuple[str, ...] = ()

    @functools.cached_property
    def tensors(self) -> list[TensorParameter]:
        return [p for p in self.parameters if isinstance(p, TensorParameter)]

    @functools.cached_property
    def choices(self) -> list[Choice]:
        return [p for p in self.parameters if isinstance(p, Choice)]

    @functools.cached_property
    def size_named(self) -> dict[str, Size]:
        return {size.name: size for size in self.sizes}

    @property
    def first_dims(self) -> Sequence[Dim]:
        """Return the dims that a shape given by the user refers to."""
        return self.tensors[0].dims

    def is_batch(self, name: str) -> bool:
        """Return whether a size is like a batch or a head: never in a tensor's last two dims."""
        return not any(name in dim.names for tensor in self.tensors for dim in tensor.dims[-2:])

    @functools.cached_property
    def batch_sizes(self) -> list[Size]:
        return [size for size in self.sizes if self.is_batch(size.name) and not size.broadcasts_to]

    @functools.cached_property
    def tiled_sizes(self) -> list[Size]:
        """Return the sizes that a kernel is likely to cut into tiles, the innermost first."""
        sizes = reversed(self.sizes)
        return [size for size in sizes if not (self.is_batch(size.name) or size.broadcasts_to)]

    def depth_of(self, size: Size) -> int:
        """Return how far out one of the tiled sizes lies, where the innermost has 0."""
        return self.tiled_sizes.index(size)

    def blank_case(self) -> Case:
        """Return a case with the plainest arguments, whose sizes are yet to be written."""
        case = Case(self.op, (), self.dtypes[0], values=self.plain_values, example=self.number)
        return case.with_args(**{choice.name: choice.labels[0] for choice in self.choices})

    def sizes_of(self, case: Case) -> dict[str, int]:
        return case.sizes

    def write_sizes(self, case: Case, sizes: Sizes) -> Case:
        """Return the case with exactly these sizes, which are in the order of `self.sizes`."""
        return case.replace(names=list(sizes), shape=list(sizes.values()))

    def with_sizes(self, case: Case, wanted: Sizes) -> Case:
        """Return the case with the valid sizes that are nearest to those wanted."""
        sizes = {**self.sizes_of(case), **wanted}
        valid = {size.name: size.nearest(sizes[size.name]) for size in self.sizes}
        return self.write_sizes(case, self._with_constraints_met(valid))

    def case(self, dtype: str = "", sizes: Sizes | None = None) -> Case:
        """Return the plainest case near these sizes. Sizes that are not given are small."""
        small = {size.name: size.small or size.example for size in self.sizes}
        case = self.with_sizes(self.blank_case(), {**small, **(sizes or {})})
        return case.replace(dtype=dtype) if dtype else case

    def _with_constraints_met(self, sizes: Sizes) -> dict[str, int]:
        """Return the sizes, with those that depend on others changed to agree with them."""
        sizes = dict(sizes)
        for size in self.sizes:
            minimum = max((sizes[name] for name in size.at_least), default=0)
            if sizes[size.name] < minimum:
                sizes[size.name] = size.nearest(minimum)
        for size in self.sizes:
            if size.broadcasts_to and sizes[size.name] != 1:
                sizes[size.name] = sizes[size.broadcasts_to]
        return sizes

    def tensors_of(self, case: Case) -> list[TensorParameter]:
        """Return the tensors that a case passes, which leaves out absent optional ones."""
        return [t for t in self.tensors if not t.is_optional or case.arg(t.name) != ABSENT]

    def row_dims(self, case: Case, rank: int) -> Sequence[int]:
        """Return the dims of a tensor of this rank that form one of its rows."""
        return range(rank)[-1:]

    def admits(self, case: Case) -> bool:
        """Return whether the case meets every constraint of this signature."""
        sizes = case.sizes
        if case.names != tuple(self.size_named) or case.dtype not in self.dtypes:
            return False
        if not all(size.takes(sizes[size.name]) for size in self.sizes):
            return False
        for index, tensor in enumerate(self.tensors_of(case)):
            shape = tensor.shape(sizes)
            if min(shape, default=0) < 0:
                return False
            if tensor.below and tensor.below.evaluate(sizes) <= 0 and math.prod(shape):
                return False  # no index would be in range
            needs_distinct = tensor.is_mutated or tensor.domain in _NEED_DISTINCT_ELEMENTS
            if needs_distinct and shares_memory(case.layout(index)):
                return False
        return self._with_constraints_met(sizes) == sizes and self.has_every_choice(case)

    def has_every_choice(self, case: Case) -> bool:
        """Return whether the case gives a value to each argument that needs one."""
        return all(case.arg(c.name) is not None or None in c.labels for c in self.choices)

    def extents(self, case: Case) -> dict[str, int]:
        """Return the sizes on which a failure may depend, each under the phrase that reports it."""
        return {
            f"{size.name} of at least {{:,}}": value if value > size.nearest(1) else 0
            for size, value in zip(self.sizes, case.shape, strict=True)
        }

    def with_other_tensor(self, case: Case, name: str, **changes: Any) -> Case | None:
        """Return the case with one tensor given another `shape` or `dtype`, or made a `number`.

        Only a case that describes its own tensors can hold such a change. Others give None.
        """
        return None

    def without_each_dim(self, case: Case) -> Iterator[Case]:
        """Yield the case with one dim less, for each dim that it can do without."""
        return iter(())

    def replace_size(self: S, name: str, **changes: Any) -> S:
        sizes = (dataclasses.replace(s, **changes) if s.name == name else s for s in self.sizes)
        return dataclasses.replace(self, sizes=tuple(sizes))

    def replace_tensor(self: S, name: str, **changes: Any) -> S:
        parameters = tuple(
            dataclasses.replace(p, **changes) if p in self.tensors and p.name == name else p
            for p in self.parameters
        )
        return dataclasses.replace(self, parameters=parameters)

    def __str__(self) -> str:
        return f"{self.op}({', '.join(map(str, self.parameters))})"

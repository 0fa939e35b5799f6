"""A signature: a family of an op's calls that have the same parameters, at any valid sizes.

A `Case` is one call of the family. The "plainest" case has the default for everything: the first
dtype, the first value of each argument, contiguous tensors and the default input distribution. A
tensor's domain is the set of values that it may hold, such as indices or offsets.

An integer tensor's values lie in [`low`, `below`). A tensor of offsets, counts or lengths has a
`total` instead, which is the dim that they split or must fit in. A size with `broadcasts_to` is
either 1 or equal to the size of that name.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..model.case import Case, shares_memory
from .parameters import ABSENT, PARTS, Choice, Distinct, Domain, Parameter, Scalar, TensorParameter
from .sizes import Dim, Size, Sizes
from .traits import Trait

S = TypeVar("S", bound="Signature")

# A tensor in one of these domains would leave it if its elements shared memory, as when expanded.
_NEED_DISTINCT_ELEMENTS = (
    *(Domain.EXAMPLE, Domain.MADE, Domain.SORTED, Domain.PROBABILITIES, Domain.UNIT_NORM),
    *(*PARTS, Domain.LENGTHS),
)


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
        traits: What sets it apart from the op's first signature, in the words of a bug report.
        notes: What the user should know about how it was inferred.
        caveats: What every report should say, since it limits what a pass means.
        extra_values: Further input distributions, which concern several tensors at once.
        is_predicate: Whether a result holds bools. Random inputs would nearly always give the same
            answer, so such an op gets input distributions of its own.
        loop_steps: If the reference has Python loops, terms whose sum is the number of torch ops
            that they run, such as `(4*B, 9*B*T)`.
    """

    op: str
    parameters: tuple[Parameter, ...]
    sizes: tuple[Size, ...]
    dtypes: tuple[str, ...]
    plain_values: str = "normal"
    number: int = 0
    traits: tuple[Trait, ...] = ()
    notes: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    extra_values: tuple[str, ...] = ()
    is_predicate: bool = False
    loop_steps: tuple[Dim, ...] = ()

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
        """Return the first tensor's dims, to which a shape given by the user refers."""
        return self.tensors[0].dims

    @functools.cached_property
    def looped_names(self) -> frozenset[str]:
        """Return the names of the sizes over which the reference has a Python loop."""
        return frozenset(name for term in self.loop_steps for name in term.names)

    def loop_ops(self, sizes: Sizes) -> int:
        """Return about how many torch ops the reference's Python loops run at these sizes."""
        return sum(term.evaluate(sizes) for term in self.loop_steps)

    def is_batch(self, name: str) -> bool:
        """Return whether a size counts batches or heads, which kernels do not cut into tiles.

        It does if it counts sequences or experts, or if it is never in a tensor's last two dims.
        But if the layout is known to be `[B, T, H, D]`, H is a batch size and T is not.
        """
        sequence_counts = (t.dims[0] for t in self.tensors if t.total and t.dims)
        if any(name in dim.names for dim in sequence_counts):
            return True
        if self._has_heads_after_tokens:
            tokens, heads = self.first_dims[1:3]
            if name in (*tokens.names, *heads.names):
                return name in heads.names
        return not self._is_in_last_two_dims(name)

    def _is_in_last_two_dims(self, name: str) -> bool:
        return any(name in dim.names for tensor in self.tensors for dim in tensor.dims[-2:])

    @functools.cached_property
    def _likely_token_count(self) -> Size | None:
        """Return the first tensor's second size, if it seems to be the T of `[B, T, H, D]`.

        By its position alone, it could be the H of `[B, H, L, D]`. It is taken for T by its name,
        or if it exceeds the next dim in the user's example.
        """
        if not self.tensors or len(self.first_dims) < 4 or len(self.first_dims[1].names) != 1:
            return None
        size = self.size_named[self.first_dims[1].names[0]]
        if size.few_values or size.broadcasts_to or self._is_in_last_two_dims(size.name):
            return None
        examples = {each.name: each.example for each in self.sizes}
        second, third = (dim.evaluate(examples) for dim in self.first_dims[1:3])
        # A tensor has `stored_at` if it has stored values, and so its sizes are those of a real
        # call.
        is_longer = self.tensors[0].stored_at is not None and second > third
        is_named_so = size.name in ("T", "L", "S") or "seq" in size.name.lower()
        return size if is_longer or is_named_so else None

    @functools.cached_property
    def _has_heads_after_tokens(self) -> bool:
        """Return whether the user's names, or a loop over T alone, confirm `[B, T, H, D]`."""
        if not (tokens := self._likely_token_count):
            return False
        heads = self.first_dims[2].names
        is_named_so = any(name.startswith("H") or "head" in name.lower() for name in heads)
        # The name counts only if the tensor has no stored values, as when the user declared it.
        if self.tensors[0].stored_at is None and is_named_so:
            return True
        return tokens.name in self.looped_names and self.looped_names.isdisjoint(heads)

    @functools.cached_property
    def batch_sizes(self) -> list[Size]:
        return [size for size in self.sizes if self.is_batch(size.name) and not size.broadcasts_to]

    @functools.cached_property
    def tiled_sizes(self) -> list[Size]:
        """Return the sizes that a kernel is likely to cut into tiles, the innermost first."""
        sizes = reversed(self.sizes)
        return [size for size in sizes if not (self.is_batch(size.name) or size.broadcasts_to)]

    @functools.cached_property
    def sequence_sizes(self) -> list[Size]:
        """Return the size, if any, that counts as a batch but may be the T of `[B, T, H, D]`."""
        return [size for size in self.batch_sizes if size == self._likely_token_count]

    def tiled_index(self, size: Size) -> int:
        """Return the index of a size in `tiled_sizes`, where the innermost has 0."""
        return self.tiled_sizes.index(size)

    def blank_case(self) -> Case:
        """Return a case with the plainest arguments, whose sizes are yet to be written."""
        case = Case(self.op, (), self.dtypes[0], values=self.plain_values, example=self.number)
        return case.with_args(**{choice.name: choice.labels[0] for choice in self.choices})

    def sizes_of(self, case: Case) -> dict[str, int]:
        """Return the value that a case gives to each named size."""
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
            if sizes[size.name] < (minimum := size.lower_limit(sizes)):
                sizes[size.name] = size.round_up(minimum)
        for dim, needed in self._minimum_dims(sizes):
            for size in (self.size_named[name] for name in dim.names):
                growth_per_unit = dim.evaluate({**sizes, size.name: 1}) - dim.added(sizes)
                if dim.evaluate(sizes) < needed and growth_per_unit > 0:
                    enough = -((dim.added(sizes) - needed) // growth_per_unit)
                    sizes[size.name] = size.round_up(enough)
        for size in self.sizes:
            if size.broadcasts_to and sizes[size.name] != 1:
                sizes[size.name] = sizes[size.broadcasts_to]
        return sizes

    def _minimum_dims(self, sizes: Sizes) -> Iterator[tuple[Dim, int]]:
        """Yield each dim that limits an integer tensor's values, with the minimum that it needs.

        For example, 8 distinct indices need a dim of at least 8 to point into.
        """
        for tensor in self.tensors:
            if tensor.total:
                count = tensor.part_count(sizes)
                # Parts add up to the total, whereas each length only has to fit into it.
                summed = count if tensor.domain in PARTS else min(count, 1)
                yield tensor.total, tensor.low * summed
                # `at_least` names a tensor whose parts are never longer than this one's.
                shorter = next((t.total for t in self.tensors if t.name == tensor.at_least), None)
                if shorter:
                    yield tensor.total, shorter.evaluate(sizes)
            elif tensor.below and tensor.distinct != Distinct.NO:
                shape = tensor.shape(sizes)
                distinct = shape[-1:] if tensor.distinct == Distinct.WITHIN_ROWS else shape
                yield tensor.below, tensor.low + math.prod(distinct)
            elif tensor.below and tensor.below.minus:  # a range such as S-T+1 must not be empty
                yield tensor.below, tensor.low + 1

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
        if any(sizes[s.name] < s.lower_limit(sizes) for s in self.sizes if not s.broadcasts_to):
            return False
        for index, tensor in enumerate(self.tensors_of(case)):
            shape = tensor.shape(sizes)
            if min(shape, default=0) < 0:
                return False
            if tensor.below and tensor.below.evaluate(sizes) <= 0 and math.prod(shape):
                return False  # no index would be in range
            if tensor.total and tensor.domain in PARTS:
                count, total = tensor.part_count(sizes), tensor.total.evaluate(sizes)
                if count < 0 or total < 0 or (total and not count):
                    return False
            needs_distinct_elements = (
                tensor.domain in _NEED_DISTINCT_ELEMENTS
                or tensor.distinct != Distinct.NO
                or tensor.is_sorted
            )
            if (needs_distinct_elements or tensor.is_mutated) and shares_memory(case.layout(index)):
                return False
        if any(dim.evaluate(sizes) < needed for dim, needed in self._minimum_dims(sizes)):
            return False
        return self._with_constraints_met(sizes) == sizes and self.gives_every_argument(case)

    def gives_every_argument(self, case: Case) -> bool:
        """Return whether the case gives a value to each argument that needs one."""
        return all(case.arg(c.name) is not None or None in c.labels for c in self.choices)

    def extents(self, case: Case) -> dict[str, int]:
        """Return the sizes on which a failure may depend, keyed by the phrase that reports each.

        An example is `{"K of at least {:,}": 131}`. A size that is at its minimum is given as 0.
        """
        return {
            f"{size.name} of at least {{:,}}": value if value > size.nearest(1) else 0
            for size, value in zip(self.sizes, case.shape, strict=True)
        }

    def with_tensor_changed(self, case: Case, name: str, **changes: Any) -> Case | None:
        """Return the case with one tensor given another `shape` or `dtype`, or made a `number`.

        This returns None, since a case of named sizes cannot express such a change. A subclass
        whose cases list each tensor's shape and dtype overrides it.
        """
        return None

    def without_each_dim(self, case: Case) -> Iterator[Case]:
        """Yield the case with each dim removed in turn. Here the rank is fixed, so yield none."""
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

    def with_parameter(self: S, new: Parameter) -> S:
        """Return the signature with this parameter in place of the one of its name, or added."""
        by_name = {parameter.name: parameter for parameter in self.parameters} | {new.name: new}
        return dataclasses.replace(self, parameters=tuple(by_name.values()))

    def with_dims_changed(self: S, change: Callable[[Dim], Dim]) -> S:
        """Return the signature with `change` applied to every dim of every parameter."""
        signature = self
        for p in self.parameters:
            if isinstance(p, Scalar) and isinstance(p.value, Dim):
                signature = signature.with_parameter(dataclasses.replace(p, value=change(p.value)))
            elif isinstance(p, TensorParameter):
                ends = {"below": p.below and change(p.below), "total": p.total and change(p.total)}
                signature = signature.replace_tensor(
                    p.name, dims=tuple(map(change, p.dims)), **ends
                )
        return signature

    def merge_sizes(self: S, dropped: str, kept: str) -> S:
        """Return the signature with the size `dropped` replaced by `kept` wherever it is used."""

        def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(kept if name == dropped else name for name in names)

        def with_names_changed(dim: Dim) -> Dim:
            minus = kept if dim.minus == dropped else dim.minus
            return dataclasses.replace(dim, names=renamed(dim.names), minus=minus)

        merged = self.with_dims_changed(with_names_changed)
        sizes = tuple(
            dataclasses.replace(
                size,
                at_least=renamed(size.at_least),
                at_least_multiples=tuple(map(with_names_changed, size.at_least_multiples)),
            )
            for size in self.sizes
            if size.name != dropped or dropped == kept
        )
        return dataclasses.replace(merged, sizes=sizes)

    def __str__(self) -> str:
        return f"{self.op}({', '.join(map(str, self.parameters))})"

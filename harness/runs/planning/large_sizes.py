"""Choosing sizes at which an offset may pass 2^31, or a grid its limit, on a GPU that could exist.

An index times a dim's stride can pass 2^31 only if that dim and the dims after it have 2^31
elements together. So for each dim of a tensor, it and the dims after it are grown together, for as
long as the grids and the memory still fit.

A *size* is a named dimension of the op, such as `T`, and `support` is what the implementation
declares that it takes. A call's *footprint* is the shapes of its tensors and its launch grids.
`Growth` predicts the footprint at any sizes from trial runs of the host code with one size
enlarged. The huge tensors take no memory, so only the interpreter runs these cases.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...devices.vendors.facts import Limits
from ...inputs.hollow import MOST_REAL_INTEGERS
from ...inputs.integers import HIGHEST_FIRST
from ...inputs.sizes import Sizes
from ...judging.invariants.large_sizes import Footprint
from ...judging.spec import Spec
from ...model.case import LARGE_SIZES, Case
from ...model.faults import Kind, Outcome, Status
from .growth import DimFormula, Growth, Measurement, elements
from .refusals import is_grid_over_heads
from .supports import Support

_LARGEST_GPU_BYTES = 288e9
_MIN_ELEMENTS = 1.1 * 2**31  # a case that cannot grow this far is dropped
# The elements to aim for: past unsigned offsets too, and past 2^31 in a tensor of half the size.
_TARGET_ELEMENTS = 2.25 * 2**31
# A trial run enlarges one size by this factor, and to this minimum, so that the grid grows too.
_TRIAL_FACTOR, _MIN_TRIAL_SIZE = 16, 4096
# About the longest context and the largest vocabulary. A size grows past it only if it must.
_USUAL_SIZE = 1_000_000
_USUAL_ROWS = 2**24  # a dim longer than this is beyond any real model's
# The outer dims and the last dim first grow only this far, which keeps the sizes realistic.
_FIRST_OUTER_LIMIT, _FIRST_LAST_LIMIT = 2**16, 2**14
# With index tensors this small, the interpreter can run every program of the launches that sort or
# count them.
_FEW_INDICES = 2**14
_MAX_DIM_SETS = 6
_TINY_ELEMENTS = 2**14  # in a tiny example, every tensor has fewer elements than this
_TINY_WIDTH = 128  # and no matrix is wider than this
_TINY_EXAMPLE_HINT = "this fails the check once the example has real sizes, or `sizes=` lists some"


class _DimsToGrow(NamedTuple):
    """One way to grow a call: the last dims of a tensor, whose product is to pass 2^31."""

    dims: Sequence[DimFormula]
    outside: Sequence[DimFormula]  # its other dims

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for dim in self.dims for name in dim.names))


def _has_only_a_tiny_example(spec: Spec, support: Support, case: Case) -> bool:
    """Return whether all that the user says of the op's sizes is a very small example."""
    signature = spec.inputs.signature(case)
    example = {size.name: size.example for size in signature.sizes}
    shapes = [tensor.shape(example) for tensor in signature.tensors]
    is_small = all(
        math.prod(shape) < _TINY_ELEMENTS and (len(shape) < 2 or shape[-1] <= _TINY_WIDTH)
        for shape in shapes
    )
    return spec.has_example and is_small and not (spec.lists_sizes or support.sizes)


def _are_all_listed(spec: Spec, support: Support, case: Case) -> bool:
    """Return whether each size that exceeds the example's has a list in `sizes=` or `supports`."""
    signature = spec.inputs.signature(case)
    sizes = signature.sizes_of(case)
    grown = [size for size in signature.sizes if sizes[size.name] > size.example]
    return all(size.allowed or size.name in support.sizes for size in grown)


def excuse_unrealistic_sizes(
    spec: Spec, support: Support, limits: Limits, case: Case, outcome: Outcome
) -> Outcome:
    """Return a huge case's outcome, changed to "unsupported" if its failure is excusable.

    A failure is excusable if the op's only example is tiny, or if a launch passes a limit only at
    sizes that real models do not have. Those include a grid axis that is too long in a call with
    heads, since few models have so many batches times heads, unless the user has listed the sizes.
    """
    # Only a user's own spec has dtypes that its examples show.
    is_aten_or_built_in = spec.shown_dtypes(case) is None  # those must take every size
    if not outcome.has_failed or is_aten_or_built_in:
        return outcome
    fault = outcome.faults[0]
    shapes = [tensor.shape for tensor in spec.inputs.call(case).tensors if len(tensor.shape) > 1]
    is_unusual = any(shape[-1] > _USUAL_SIZE or max(shape) > _USUAL_ROWS for shape in shapes)
    if _has_only_a_tiny_example(spec, support, case):
        fault = fault.with_hint(_TINY_EXAMPLE_HINT)
    elif is_grid_over_heads(spec, case, fault, limits):
        if _are_all_listed(spec, support, case):
            return outcome
    elif not (fault.kind is Kind.LAUNCH_LIMIT and is_unusual):
        return outcome
    reason = "it fails at sizes far beyond any that were shown or declared"
    return Outcome(Status.UNSUPPORTED, (fault.replace(excused=True),), reason)


class LargeCases:
    """Chooses the huge cases for one way of calling an op, that of `plain_case`.

    Parameters:
        plain_case: A plain case that the implementation passes. The huge ones have its arguments.
        footprint: Asks a worker to run the host code of a case.
    """

    def __init__(
        self,
        spec: Spec,
        support: Support,
        limits: Limits,
        plain_case: Case,
        footprint: Callable[[Case], Footprint],
    ) -> None:
        self._spec, self._support, self._limits, self._footprint = spec, support, limits, footprint
        self._signature = signature = spec.inputs.signature(plain_case)
        # A case's `names` are those of its sizes, and are empty if it has only a shape.
        has_integers = any(
            "int" in tensor.dtype for tensor in signature.tensors if plain_case.names
        )
        # Indices start at their largest value, which gives the largest offsets.
        values = HIGHEST_FIRST if has_integers else plain_case.values
        self.plain_case = plain_case.replace(invariant=LARGE_SIZES, values=values)
        example_sizes = {size.name: size.example for size in signature.sizes if plain_case.names}
        self.plain_case = self._case(example_sizes) or self.plain_case

    def _sizes(self, wanted: Sizes) -> dict[str, int]:
        """Return the plain case's sizes with those wanted, and with any that must follow them."""
        # `equalized` raises the sizes that are declared to be equal to the largest among them.
        sizes = self._support.equalized({**self._signature.sizes_of(self.plain_case), **wanted})
        return self._signature.sizes_of(self._signature.with_sizes(self.plain_case, sizes))

    def _case(self, wanted: Sizes) -> Case | None:
        """Return the case of these sizes, or None if the op or the declarations rule it out."""
        inputs = self._spec.inputs
        case = self._signature.with_sizes(self.plain_case, self._sizes(wanted))
        is_taken = inputs.is_valid(case) and not self._support.excludes(self._spec, case)
        return case if is_taken else None

    def _enlarged(self, sizes: Sizes, name: str, value: int) -> dict[str, int] | None:
        """Return the sizes with `name` enlarged to about `value`, or None if it cannot grow.

        A size with a list of allowed values takes the first that reaches `value`, or the largest.
        """
        size = self._signature.size_named[name]
        if listed := self._support.sizes.get(name) or size.allowed:
            value = min((n for n in listed if n >= value), default=max(listed))
        enlarged = self._sizes({**sizes, name: value})
        row_length = self._spec.inputs.row_length(
            self._signature.with_sizes(self.plain_case, enlarged)
        )
        if enlarged[name] > sizes[name] and row_length <= self._support.max_length:
            return enlarged
        return None

    @functools.cached_property
    def plain_footprint(self) -> Footprint:
        return self._footprint(self.plain_case)

    @functools.cached_property
    def _growth(self) -> Growth | None:
        """Return how the call grows, or None if it launches no Triton kernel."""
        if not (footprint := self.plain_footprint).grids:
            return None
        sizes, measurements = self._sizes({}), {}
        for name, value in sizes.items():
            for wanted in (max(value * _TRIAL_FACTOR, _MIN_TRIAL_SIZE), 2 * value):
                enlarged = self._enlarged(sizes, name, wanted)
                if (
                    enlarged
                    and (case := self._case(enlarged))
                    and (enlarged_footprint := self._footprint(case)).grids
                ):
                    measurements[name] = Measurement(enlarged, enlarged_footprint)
                    break
        return Growth(Measurement(sizes, footprint), measurements)

    def _dim_sets_to_grow(self, growth: Growth) -> list[_DimsToGrow]:
        """Return the dims to grow, once for each set of named sizes that can grow together.

        Whole tensors come before parts of tensors, and larger ones before smaller.
        """
        start_sizes, by_names = self._sizes({}), dict[frozenset[str], _DimsToGrow]()
        dim_sets = [
            _DimsToGrow(tensor.dims[index:], tensor.dims[:index])
            for tensor in growth.tensors
            for index in range(len(tensor.dims))
            if any(dim.names for dim in tensor.dims[index:]) and not tensor.holds_indices
        ]
        for to_grow in sorted(
            dim_sets, key=lambda d: (bool(d.outside), -elements(d.dims, start_sizes))
        ):
            by_names.setdefault(frozenset(to_grow.names), to_grow)
        return list(by_names.values())

    def _grown(
        self,
        growth: Growth,
        to_grow: _DimsToGrow,
        stages: Sequence[tuple[Sequence[str], float]],
        max_index_elements: int,
    ) -> Case | None:
        """Return a case in which `to_grow.dims` pass 2^31 elements, or None if none fits.

        Each of `stages` has the names of some sizes, which are doubled in turns, and their upper
        limit. `max_index_elements` limits the elements of any tensor of indices.
        """
        outside = {name for dim in to_grow.outside for name in dim.names} - {*to_grow.names}
        least = {name: min(self._support.sizes.get(name) or [1]) for name in outside}
        start_sizes = sizes = self._sizes(least)
        max_index_elements = max(max_index_elements, growth.max_index_elements(start_sizes))
        for stage, limit in stages:
            growing = list(stage)
            while growing and elements(to_grow.dims, sizes) < _TARGET_ELEMENTS:
                name = min(growing, key=lambda name: sizes[name] / start_sizes[name])
                # The last step stops near the target, so that the strides still fit in 32 bits.
                # A step multiplies the size by `eighths` / 8, and so at most doubles it.
                eighths = min(math.ceil(8 * _TARGET_ELEMENTS / elements(to_grow.dims, sizes)), 16)
                enlarged = self._enlarged(sizes, name, -(-sizes[name] * eighths // 8))
                if (
                    enlarged
                    and enlarged[name] <= limit
                    and growth.total_bytes(enlarged) <= _LARGEST_GPU_BYTES
                    and growth.max_index_elements(enlarged) <= max_index_elements
                    and growth.grids_fit(enlarged, self._limits)
                ):
                    sizes = enlarged
                else:
                    growing.remove(name)
        return self._case(sizes) if elements(to_grow.dims, sizes) >= _MIN_ELEMENTS else None

    def offset_overflow_cases(self, max_count: int = _MAX_DIM_SETS) -> Iterator[list[Case]]:
        """Yield cases whose offsets may pass 2^31, in up to `max_count` lists.

        Each list grows another set of dims. A second case in a list is an alternative, to be tried
        if the function refuses the first.

        Index tensors cannot be hollow, so they are kept to `_FEW_INDICES` elements if possible, and
        otherwise to `MOST_REAL_INTEGERS`.
        """
        if (growth := self._growth) is None:
            return
        dim_sets = self._dim_sets_to_grow(growth)
        for to_grow in dim_sets:
            last = [name for name in to_grow.dims[-1].names if len(to_grow.dims) > 1]
            outer = [name for name in to_grow.names if name not in last]
            usual = [
                (outer, _FIRST_OUTER_LIMIT),
                (last, _FIRST_LAST_LIMIT),
                (outer, _USUAL_SIZE),
                (last, _USUAL_SIZE),
            ]
            tries = [
                self._grown(growth, to_grow, usual, _FEW_INDICES)
                or self._grown(growth, to_grow, usual, MOST_REAL_INTEGERS)
            ]
            # The function may refuse a large last dim, such as a head size, so the alternative
            # grows only the outer dims. A tensor whose sizes are all among another's, such as a
            # bias, needs no alternative of its own.
            is_a_part = any({*to_grow.names} < {*other.names} for other in dim_sets)
            if not (to_grow.outside or is_a_part):
                stages = [([name], math.inf) for name in outer]
                tries.append(self._grown(growth, to_grow, stages, MOST_REAL_INTEGERS))
            if cases := list(dict.fromkeys(filter(None, tries))):
                yield cases
                if (max_count := max_count - 1) == 0:
                    return

    def grid_overflow_cases(self) -> Iterator[Case]:
        """Yield, for each size, a case in which that size alone takes a grid past its limit."""
        if (growth := self._growth) is None:
            return
        for name in self._sizes({}):
            sizes: Sizes | None = self._sizes({})
            while sizes and growth.grids_fit(sizes, self._limits):
                sizes = self._enlarged(sizes, name, 2 * sizes[name])
                if sizes and (
                    growth.total_bytes(sizes) > _LARGEST_GPU_BYTES
                    or growth.max_index_elements(sizes) > MOST_REAL_INTEGERS
                    or sizes[name] > (2 * _USUAL_ROWS if len(sizes) > 1 else 2**40)
                ):
                    sizes = None
            if sizes and (case := self._case(sizes)):
                yield case

"""The base cases of a signature: the generator makes other cases by varying these.

A signature describes a family of an op's calls by named sizes. Its `tiled_sizes` are those that a
kernel is likely to cut into tiles, and the others are `batch_sizes`. An op `gets_many_cases` if the
generator combines its sizes with arguments, dtypes and values, which it does not for the catalogue
or for an op with hand-picked cases.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...model.case import Case
from ..op_inputs import OpInputs
from ..parameters import ABSENT, Distinct
from ..signature import Signature
from ..sizes import Dim, Size


class _BaseSizes(NamedTuple):
    """The sizes of the base cases. Tiled sizes are listed from the innermost outwards."""

    odd_sized: Sequence[int]  # none fills a tile, and all differ, so that a mix-up shows
    past_a_tile: Sequence[int]  # the tiled sizes of `multi_tile`
    odd_batches: Sequence[int]  # the batch sizes of `odd_sized`, from the outermost inwards


_SIZES_FOR_MANY_CASES = _BaseSizes(
    odd_sized=(37, 21, 19, 23), past_a_tile=(131, 67, 75, 69), odd_batches=(2, 2, 1)
)
_SIZES_FOR_FEW_CASES = _BaseSizes(
    odd_sized=(37, 5, 7, 11), past_a_tile=(131, 67, 69, 73), odd_batches=(3, 2)
)
# A larger input is too much for Triton's interpreter, so its outer sizes are cut to 5.
_MAX_ELEMENTS, _CUT_SIZE = 2**21, 5
_SEQUENCE_COUNT = 5  # the number of sequences or experts in `several_sequences`
_TOKEN_COUNT = 203  # the number of tokens that they share
_LONGEST_LOOP = 4099  # steps
_FEW_BATCHES = (2, 2, 1)  # the last number holds for all further batches


class BaseCases:
    """The cases of one signature from which the generator derives all other fixed cases.

    Attributes:
        plain: The simplest case, whose sizes are small.
        half_dtypes: The half-precision dtypes that the op takes or, if none, its first dtype.
    """

    def __init__(self, inputs: OpInputs, signature: Signature) -> None:
        self.inputs, self.signature, self.plain = inputs, signature, signature.case()
        self.base_sizes = _SIZES_FOR_MANY_CASES if inputs.gets_many_cases else _SIZES_FOR_FEW_CASES
        half_dtypes = [dtype for dtype in signature.dtypes if dtype.endswith("float16")]
        self.half_dtypes = half_dtypes or [self.plain.dtype]

    @functools.cached_property
    def odd_sized(self) -> Case:
        """Return a case with odd sizes that fill no tile, such as M=19, K=21, N=37 for a matmul."""
        return self.with_tiled_sizes(self.base_sizes.odd_sized, self.base_sizes.odd_batches)

    @functools.cached_property
    def multi_tile(self) -> Case:
        """Return a case whose sizes span several tiles, such as M=75, K=67, N=131 for a matmul."""
        return self.with_tiled_sizes(self.base_sizes.past_a_tile)

    @functools.cached_property
    def aligned(self) -> Case:
        """Return a case with 64 in each tiled size, for which a kernel needs no mask."""
        return self.with_tiled_sizes([64])

    @functools.cached_property
    def odd_sized_one_batch(self) -> Case:
        """Return `odd_sized`, made cheaper by batch sizes of 1 if the op gets many cases."""
        return (
            self.with_tiled_sizes(self.base_sizes.odd_sized, [1])
            if self.inputs.gets_many_cases
            else self.odd_sized
        )

    @functools.cached_property
    def several_sequences(self) -> Case:
        """Return `odd_sized` with five sequences or experts, and tokens for several tiles."""
        sizes, odd_sizes = dict[str, int](), self.signature.sizes_of(self.odd_sized)
        for tensor in self.signature.tensors:
            # Offsets, counts and lengths have a `total`: what they add up to, or their capacity.
            if tensor.total:
                sizes |= {
                    name: _SEQUENCE_COUNT for dim in tensor.dims[:1] for name in dim.names[:1]
                }
                if tensor.total.names and tensor.total.evaluate(odd_sizes) < _TOKEN_COUNT:
                    name = min(
                        tensor.total.names, key=lambda n: len(self.signature.size_named[n].allowed)
                    )
                    sizes[name] = (
                        odd_sizes[name] * _TOKEN_COUNT // max(tensor.total.evaluate(odd_sizes), 1)
                    )
            # Indices below a size that are distinct in each row are taken for a top-k of experts.
            elif tensor.below and tensor.distinct == Distinct.WITHIN_ROWS:
                sizes |= self._with_idle_experts(tensor.dims[-1], tensor.below)
        return self._first_valid([odd_sizes | sizes, odd_sizes])

    def _with_idle_experts(self, k: Dim, experts: Dim) -> dict[str, int]:
        """Return sizes at which a top-k choice can leave experts idle, if k has listed values.

        Those are the size's `allowed` values. Without them, the result is empty.
        """
        size = self.signature.size_named[k.names[0]] if len(k.names) == 1 else None
        if not (size and size.allowed and len(experts.names) == 1):
            return {}
        return {size.name: size.nearest(2), experts.names[0]: size.nearest(2) + _SEQUENCE_COUNT}

    @functools.cached_property
    def example(self) -> Case:
        """Return the case at the sizes with which the reference is known to work."""
        return self.signature.case(sizes={s.name: s.example for s in self.signature.sizes})

    def with_long_loops(self, max_ops: int) -> list[Case]:
        """Return a case for each size that the reference loops over, in which that size is long.

        The loops then run up to `max_ops` torch ops. Other cases have to keep them far shorter, and
        so may never reach a chunked kernel's third chunk. `sequence_sizes` has the batch size, if
        any, that may be the T of `[B, T, H, D]`. A size with only a few allowed values is left out.
        """
        return [
            self.inputs.with_short_loops(self.with_one_size(size, _LONGEST_LOOP), max_ops)
            for size in (*self.signature.tiled_sizes, *self.signature.sequence_sizes)
            if size.name in self.signature.looped_names and not size.few_values
        ]

    def with_tiled_sizes(
        self, values: Sequence[int], batches: Sequence[int] = _FEW_BATCHES
    ) -> Case:
        """Return a case whose tiled sizes have these values, as far as the op takes them.

        `values` starts with the innermost size, and is repeated if there are more sizes.
        Some sizes may not go below the example's, and others, such as a window's, may not grow.
        """
        signature = self.signature
        wanted = {s: values[signature.tiled_index(s) % len(values)] for s in signature.tiled_sizes}
        batch_values = itertools.chain(batches, itertools.repeat(batches[-1]))
        wanted |= zip(signature.batch_sizes, batch_values, strict=False)
        # A size that `broadcasts_to` another must be 1 or equal to that one, so it is not set.
        examples = {size.name: size.example for size in signature.sizes if not size.broadcasts_to}
        grown = [(s.name, max(wanted[s], s.example)) for s in signature.sizes if s in wanted]
        # If the op refuses the wanted sizes, fewer and fewer of them grow past the example's.
        candidates = [
            {size.name: value for size, value in wanted.items()},
            *(dict(grown[:count]) for count in range(len(grown), -1, -1)),
        ]
        return self._within_element_limit(
            self._first_valid(examples | sizes for sizes in candidates)
        )

    def _within_element_limit(self, case: Case) -> Case:
        """Return the case with outer sizes cut until no input has over `_MAX_ELEMENTS` elements."""
        for size in reversed(self.signature.tiled_sizes if self.inputs.gets_many_cases else ()):
            if not self.inputs.is_valid(case) or self.inputs.elements(case) <= _MAX_ELEMENTS:
                break
            value = min(self.signature.sizes_of(case)[size.name], _CUT_SIZE)
            if self.inputs.is_valid(smaller := self.signature.with_sizes(case, {size.name: value})):
                case = smaller
        return case

    def with_one_size(self, size: Size, value: int) -> Case:
        """Return a case in which one size has this value, and the others are small."""
        signature, others = self.signature, dict[str, int]()
        if self.inputs.gets_many_cases and value > 2:
            others |= {batch.name: 1 for batch in signature.batch_sizes}
        if self.inputs.gets_many_cases and value > 1000:
            others |= {other.name: min(other.small, 3) for other in signature.tiled_sizes}
        candidates = [others]
        if not self.inputs.gets_many_cases:
            candidates.append(dict.fromkeys(signature.size_named, 2))
            candidates.append({other.name: other.example for other in signature.sizes})
        return self._first_valid(sizes | {size.name: value} for sizes in candidates)

    def _first_valid(self, candidates: Iterable[dict[str, int]]) -> Case:
        """Return the first valid case with one of these sets of sizes, or else the last case."""
        for sizes in candidates:
            case = self.signature.with_sizes(self.plain, sizes)
            if self.inputs.is_valid(case):
                break
        return case

    def with_equal_sizes(self, case: Case) -> Case:
        """Return the case with any tiled sizes that are equal in the example made equal again."""
        sizes, tiled_sizes = self.signature.sizes_of(case), self.signature.tiled_sizes
        by_example = {size.example: sizes[size.name] for size in reversed(tiled_sizes)}
        return self.signature.with_sizes(case, {s.name: by_example[s.example] for s in tiled_sizes})

    def with_each_choice(self, case: Case) -> Iterator[Case]:
        """Yield the case with each other value of one argument, or without one optional tensor."""
        for choice in self.signature.choices:
            # A label names one value of the argument, and the first label is the plain one.
            yield from (case.with_args(**{choice.name: label}) for label in choice.labels[1:])
        for tensor in self.signature.tensors:
            if tensor.is_optional:
                yield case.with_args(**{tensor.name: ABSENT})

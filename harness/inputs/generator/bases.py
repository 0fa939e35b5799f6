"""The base cases of a signature, from which the generator departs in one way at a time.

A signature describes a family of an op's calls by named sizes. Its "tiled" sizes are those that a
kernel is likely to cut into tiles, and the others are batch sizes. A "thorough" op
(`OpInputs.gets_many_cases`) gets about four times as many cases as a "brief" one.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...model.case import Case
from ..op_inputs import OpInputs
from ..parameters import ABSENT
from ..signature import Signature
from ..sizes import Size


class _Scale(NamedTuple):
    """The sizes of the base cases. Each list runs from the innermost size outwards."""

    odd: Sequence[int]  # none fills a tile, and all differ, so that a mix-up shows
    past_a_tile: Sequence[int]
    odd_batches: Sequence[int]


_THOROUGH = _Scale(odd=(37, 21, 19, 23), past_a_tile=(131, 67, 75, 69), odd_batches=(2, 2, 1))
_BRIEF = _Scale(odd=(37, 5, 7, 11), past_a_tile=(131, 67, 69, 73), odd_batches=(3, 2))
# A larger input is too much for Triton's interpreter, so its outer sizes are cut to `_FEW`.
_MAX_ELEMENTS, _FEW = 2**21, 5
_ROOMY_PARTS = 5  # the number of sequences or experts in the case `roomy`
_ROOMY_TOTAL = 203  # the number of tokens that they share
_FEW_BATCHES = (2, 2, 1)  # the last number holds for all further batches


class Bases:
    """The base cases of one signature.

    For a matmul, `odd` is M=19, K=21, N=37; `tiled` is M=75, K=67, N=131; and `aligned` is 64 in
    each size, which needs no mask.
    """

    def __init__(self, inputs: OpInputs, signature: Signature) -> None:
        self.inputs, self.signature, self.plain = inputs, signature, signature.case()
        self.scale = _THOROUGH if inputs.gets_many_cases else _BRIEF
        half_dtypes = [dtype for dtype in signature.dtypes if dtype.endswith("float16")]
        self.half_dtypes = half_dtypes or [self.plain.dtype]

    @functools.cached_property
    def odd(self) -> Case:
        return self.with_tiled_sizes(self.scale.odd, self.scale.odd_batches)

    @functools.cached_property
    def tiled(self) -> Case:
        return self.with_tiled_sizes(self.scale.past_a_tile)

    @functools.cached_property
    def aligned(self) -> Case:
        return self.with_tiled_sizes([64])

    @functools.cached_property
    def odd_with_one_batch(self) -> Case:
        """Return `odd` with every batch size 1, which is cheaper. A brief op gets `odd` itself."""
        return (
            self.with_tiled_sizes(self.scale.odd, [1]) if self.inputs.gets_many_cases else self.odd
        )

    @functools.cached_property
    def roomy(self) -> Case:
        """Return `odd` with five sequences or experts, and enough tokens to fill several tiles."""
        sizes, odd = dict[str, int](), self.signature.sizes_of(self.odd)
        for tensor in self.signature.tensors:
            if tensor.total:
                sizes |= {name: _ROOMY_PARTS for dim in tensor.dims[:1] for name in dim.names[:1]}
                if tensor.total.names and tensor.total.evaluate(odd) < _ROOMY_TOTAL:
                    name = min(
                        tensor.total.names, key=lambda n: len(self.signature.size_named[n].allowed)
                    )
                    sizes[name] = odd[name] * _ROOMY_TOTAL // max(tensor.total.evaluate(odd), 1)
        return self._first_valid([odd | sizes, odd])

    @functools.cached_property
    def example(self) -> Case:
        """Return the case at the sizes with which the reference is known to work."""
        return self.signature.case(sizes={s.name: s.example for s in self.signature.sizes})

    def with_tiled_sizes(
        self, values: Sequence[int], batches: Sequence[int] = _FEW_BATCHES
    ) -> Case:
        """Return a case whose tiled sizes have these values, as far as the op takes them.

        Some sizes may not go below the example's, and others, such as a window's, may not grow.
        """
        signature = self.signature
        wanted = {s: values[signature.depth_of(s) % len(values)] for s in signature.tiled_sizes}
        batch_values = itertools.chain(batches, itertools.repeat(batches[-1]))
        wanted |= zip(signature.batch_sizes, batch_values, strict=False)
        examples = {size.name: size.example for size in signature.sizes if not size.broadcasts_to}
        grown = [(s.name, max(wanted[s], s.example)) for s in signature.sizes if s in wanted]
        tries = [
            {size.name: value for size, value in wanted.items()},
            *(dict(grown[:count]) for count in range(len(grown), -1, -1)),
        ]
        return self._affordable(self._first_valid(examples | sizes for sizes in tries))

    def _affordable(self, case: Case) -> Case:
        """Return the case with outer sizes cut until no input has over `_MAX_ELEMENTS` elements."""
        for size in reversed(self.signature.tiled_sizes if self.inputs.gets_many_cases else ()):
            if not self.inputs.is_valid(case) or self.inputs.elements(case) <= _MAX_ELEMENTS:
                break
            value = min(self.signature.sizes_of(case)[size.name], _FEW)
            if self.inputs.is_valid(smaller := self.signature.with_sizes(case, {size.name: value})):
                case = smaller
        return case

    def varied(self, size: Size, value: int) -> Case:
        """Return a case in which one size has this value, and the others are small."""
        signature, others = self.signature, dict[str, int]()
        if self.inputs.gets_many_cases and value > 2:
            others |= {batch.name: 1 for batch in signature.batch_sizes}
        if self.inputs.gets_many_cases and value > 1000:
            others |= {other.name: min(other.small, 3) for other in signature.tiled_sizes}
        tries = [others]
        if not self.inputs.gets_many_cases:
            tries.append(dict.fromkeys(signature.size_named, 2))
            tries.append({other.name: other.example for other in signature.sizes})
        return self._first_valid(sizes | {size.name: value} for sizes in tries)

    def _first_valid(self, tries: Iterable[dict[str, int]]) -> Case:
        """Return the first valid case with one of these sets of sizes, or else the last case."""
        for sizes in tries:
            case = self.signature.with_sizes(self.plain, sizes)
            if self.inputs.is_valid(case):
                break
        return case

    def with_equal_sizes(self, case: Case) -> Case:
        """Return the case with any tiled sizes that are equal in the example made equal again."""
        sizes, tiled = self.signature.sizes_of(case), self.signature.tiled_sizes
        by_example = {size.example: sizes[size.name] for size in reversed(tiled)}
        return self.signature.with_sizes(case, {s.name: by_example[s.example] for s in tiled})

    def with_each_choice(self, case: Case) -> Iterator[Case]:
        """Yield the case with each other value of one argument, or without one optional tensor."""
        for choice in self.signature.choices:
            yield from (case.with_args(**{choice.name: label}) for label in choice.labels[1:])
        for tensor in self.signature.tensors:
            if tensor.is_optional:
                yield case.with_args(**{tensor.name: ABSENT})

"""The cases that test an op's invariants. Each is made from a plain case that the op passes.

An *invariant* is a property beyond the values of one call, such as determinism. Some are faults
only if the user *promises* them. A *plain* case has contiguous tensors and ordinary values, and
lies inside the op's declarations. A *variant* is a list of the plain cases that call the op in the
same way: with the same example, non-tensor arguments and number of sizes. A case's `scenario` is ""
for a forward call, or `GRADIENT` to check the backward pass too.
"""

import collections
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...judging.invariants.rows import IndependentSizes
from ...judging.spec import Spec
from ...model.case import (
    ATEN,
    BATCH_INVARIANT,
    CUDA_GRAPH,
    DETERMINISTIC,
    FLOATS,
    GRADIENT,
    ISOLATION,
    NEW_PROCESS,
    TRAINING,
    Case,
)
from ...model.settings import BUILT_IN_OPS
from .configs import most_tiled_first
from .policy import is_promised
from .supports import Support

_LONG_SIZE = 1024  # past this, a kernel may split a size among programs
_MAX_TRIES = 4  # how many cases `first_passing` tries before it gives up
_MAX_CONFIGS = 3  # how many other autotune configs are tested for determinism
_FEW_ROWS = 5  # the batch size of a case that needs only a few rows
_LONG_LOOP = 515  # steps, which span several chunks of a recurrence
_BATCH_ROWS = {True: 4097, False: 257}  # of the largest batch, by the result of `_is_thorough`
_MAX_ELEMENTS = {True: 2**25, False: 2**21}  # by whether there is a GPU
# The terms that the reference may compute for a plain case, by whether there is a GPU.
_MAX_WORK = {True: 2**26, False: 2**22}


@dataclass
class InvariantCases:
    """Chooses the cases for one op of one implementation.

    Attributes:
        candidates: The op's cases, from which the plain ones are chosen.
        passes: Says whether the implementation gets a case right.
        independent_sizes: Returns the names of a case's batch size, of its count of packed tokens
            and of its padded length, each "" if there is none.
        other_configs: Cases whose bits differ from those of the first autotune config.
    """

    spec: Spec
    support: Support
    on_gpu: bool
    candidates: Sequence[Case]
    passes: Callable[[Case], bool]
    independent_sizes: Callable[[Case], IndependentSizes]
    other_configs: Sequence[Case] = ()

    def _is_thorough(self, invariant: str) -> bool:
        """Return whether to test the invariant at length, as it is promised or cheap to test."""
        is_cheap = self.on_gpu and not self.spec.name.startswith(ATEN)
        return is_cheap or is_promised(self.spec, self.support, invariant)

    @functools.cached_property
    def call_variants(self) -> list[list[Case]]:
        """The plain cases, grouped by how they call the op. The first group is the main variant.

        Only the three largest groups are kept, or eight if an op of the user's has a promise.
        Cases with too much work are left out, but never those with the least.
        """
        inputs, by_variant = self.spec.inputs, collections.defaultdict(list)
        is_aten = self.spec.name.startswith(ATEN)  # its arguments hold its tensors' shapes
        # An aten op that takes only positive values, say, has those in most of its cases.
        commonest = statistics.mode([case.values for case in self.candidates] or [""])
        plain_values = commonest if is_aten else inputs.signatures[0].plain_values
        plain = [
            case
            for case in self.candidates
            if not (case.layouts or case.config or case.invariant or case.seed)
            and case.scenario in ("", GRADIENT)
            and case.values == plain_values
            and inputs.work(case) > 0
            and not self.support.excludes(self.spec, case)
        ]
        max_work = max(_MAX_WORK[self.on_gpu], min(map(inputs.work, plain), default=0))
        for case in plain:
            if inputs.work(case) <= max_work:
                variant = () if is_aten else (case.example, case.args, len(case.shape))
                by_variant[variant].append(case)
        # The built-in kernels always promise determinism, which must not lengthen their check.
        is_declared = self.support.invariants and self.spec.name not in BUILT_IN_OPS
        has_promise = (self.spec.invariants or is_declared) and not is_aten
        return sorted(by_variant.values(), key=len, reverse=True)[: 8 if has_promise else 3]

    def first_passing(self, ranked: Iterable[Case]) -> list[Case]:
        """Return the first of the cases that passes, as a list that may be empty."""
        tries = list(ranked)[:_MAX_TRIES]
        return next(([case] for case in tries if self.passes(case)), [])

    def _in_best_dtype(self, cases: Iterable[Case], scenario: str = "") -> list[Case]:
        """Return the forward or the gradient cases, in the first dtype that has a passing one.

        float32 is tried first, since a change in the order of a sum shows best in it.
        """
        cases = [case for case in cases if case.scenario == scenario]
        dtypes = dict.fromkeys(["float32", *self.spec.inputs.dtypes, *(c.dtype for c in cases)])
        by_dtype = ([case for case in cases if case.dtype == dtype] for dtype in dtypes)
        return next(
            (each for each in by_dtype if self.first_passing(self._most_tiled_first(each))), []
        )

    def _most_tiled_first(self, cases: Iterable[Case]) -> list[Case]:
        """Return the cases with the most partial tiles first, and no long ones unless all are."""
        cases = list(cases)
        ordinary = [case for case in cases if max(case.shape, default=0) <= _LONG_SIZE]
        return most_tiled_first(ordinary or cases, self.spec.inputs.work)

    def multi_tile_case(self, variant: Sequence[Case], scenario: str = "") -> list[Case]:
        """Return the passing case that best spans several tiles, as a list that may be empty."""
        return self.first_passing(self._most_tiled_first(self._in_best_dtype(variant, scenario)))

    def _long_cases(self, variant: Sequence[Case], scenario: str = "") -> Iterator[Case]:
        """Yield, for each size, a passing case in which that size is above `_LONG_SIZE`.

        On a GPU the longest is preferred. The interpreter prefers the shortest, to save time.
        """
        cases = self._in_best_dtype(variant, scenario)
        for index in range(max((len(case.shape) for case in cases), default=0)):
            long = [case for case in cases if max(case.shape[index:][:1], default=0) > _LONG_SIZE]
            sign = -1 if self.on_gpu else 1
            long.sort(key=lambda case: (sign * max(case.shape[index], 4 * _LONG_SIZE), case.numel))
            yield from self.first_passing(long)

    def in_half_precision(self, cases: Sequence[Case]) -> list[Case]:
        """Return the cases in each half-precision dtype that the op gets right."""
        variant = self.call_variants[0]
        dtypes = {case.dtype for case in variant if case.dtype.endswith("float16")}
        working = [
            d for d in sorted(dtypes) if self.multi_tile_case([c for c in variant if c.dtype == d])
        ]
        return [self.spec.inputs.with_dtype(case, dtype) for case in cases for dtype in working]

    def _determinism_cases(self) -> Iterator[Case]:
        """Yield the cases that must give the same bits when repeated, or in a new process.

        They span several tiles, have a long size, or force another autotune config. One of them,
        with a backward pass if there is such a case, is also run in a new process.
        """
        main_variant = self.call_variants[0]
        backward = self.multi_tile_case(main_variant, GRADIENT)
        cases = [
            *(case for variant in self.call_variants for case in self.multi_tile_case(variant)),
            *self._long_cases(main_variant),
            *backward,
        ]
        if self._is_thorough(DETERMINISTIC):
            cases += self._long_cases(main_variant, GRADIENT)
        cases += self.other_configs[:_MAX_CONFIGS]
        yield from (case.replace(invariant=DETERMINISTIC) for case in cases)
        yield from (
            case.replace(invariant=NEW_PROCESS)
            for case in backward or self.multi_tile_case(main_variant)
        )

    def _is_usable(self, case: Case) -> bool:
        """Return whether a case is valid, small enough, and an input that the op declares."""
        inputs = self.spec.inputs
        return (
            inputs.is_valid(case)
            and inputs.elements(case) <= _MAX_ELEMENTS[self.on_gpu]
            and not self.support.excludes(self.spec, case)
        )

    def _with_rows(self, case: Case, size: str, tokens: str, rows: int) -> Case:
        """Return the case with the size named `size` set to `rows`, or to as many as are usable.

        `_FEW_ROWS` is a minimum, and never lowers the size. `tokens` names a size that grows in
        proportion, or is "". The case is returned unchanged if `size` is "", or if no number of
        rows above 1 is usable.
        """
        inputs = self.spec.inputs
        sizes = inputs.signature(case).sizes_of(case)
        while size and rows > 1:
            wanted = {size: max(rows, sizes[size]) if rows == _FEW_ROWS else rows}
            if declared := self.support.sizes.get(size):  # the only values that it may have
                wanted[size] = max((n for n in declared if n <= wanted[size]), default=sizes[size])
            if tokens:
                wanted[tokens] = sizes[tokens] * wanted[size] // sizes[size]
            grown = inputs.with_sizes(case, wanted)
            # `with_short_loops` cuts the sizes that make the reference's Python loops slow.
            has_fast_reference = inputs.with_short_loops(grown) == grown
            if has_fast_reference and self._is_usable(grown):
                return grown
            rows = rows // 2 + (rows > 2)
        return case

    def _batch_invariance_cases(self) -> Iterator[Case]:
        """Yield the cases that test whether a row's bits depend on the batch or its padding.

        Each is a plain case with a large batch. The first is also tried with another autotune
        config, and with a large padded length.
        """
        is_thorough, main_variant = self._is_thorough(BATCH_INVARIANT), self.call_variants[0]
        rows = _BATCH_ROWS[is_thorough]
        main_cases = [*self.multi_tile_case(main_variant), *self._long_cases(main_variant)]
        also_in_half = main_cases[:1] if is_thorough else []
        if is_promised(self.spec, self.support, BATCH_INVARIANT):
            also_in_half = main_cases
        plain_cases = [*main_cases, *self.in_half_precision(also_in_half)]
        plain_cases += [
            case for variant in self.call_variants[1:] for case in self.multi_tile_case(variant)
        ]
        configs = [case.config for case in self.other_configs if not case.scenario][:1]
        for plain in dict.fromkeys(plain_cases):
            size_names = self.independent_sizes(plain)
            sizes = self.spec.inputs.signature(plain).sizes_of(plain)
            if sizes.get(size_names.batch, 0) > _LONG_SIZE and plain != plain_cases[0]:
                continue  # the batch is its long size
            cases = [self._with_rows(plain, size_names.batch, size_names.tokens, rows)]
            if plain == plain_cases[0]:
                cases += [cases[0].replace(config=config) for config in configs]
                if size_names.padding:
                    cases.append(self._with_rows(plain, size_names.padding, "", rows))
            yield from (case.replace(invariant=BATCH_INVARIANT) for case in cases)

    def _with_long_sequences(self) -> Iterator[Case]:
        """Yield cases with long sequences, on which to capture and replay a CUDA graph.

        A replay with other lengths then needs another number of tiles, chunks or splits. There are
        none unless the op takes a tensor that is not of floats, and so may hold lengths.
        """
        inputs, main_variant = self.spec.inputs, self.call_variants[0]
        for plain in self.multi_tile_case(main_variant):
            signature, size_names = inputs.signature(plain), self.independent_sizes(plain)
            if all(t.dtype in ("", *FLOATS) for t in signature.tensors):
                return
            for long in self._long_cases(main_variant):
                yield self._with_rows(long, size_names.batch, size_names.tokens, _FEW_ROWS)
            # Sizes that the reference loops over are short in every plain case, as it is slow.
            # They can be long here, because the test of a graph seldom runs the reference.
            few_rows = self._with_rows(plain, size_names.batch, size_names.tokens, _FEW_ROWS)
            for name in sorted(signature.looped_names - {size_names.batch}):
                grown = inputs.with_sizes(few_rows, {name: _LONG_LOOP})
                if self._is_usable(grown):
                    yield grown

    def _isolation_graph_and_training_cases(self) -> Iterator[Case]:
        """Yield the cases of three invariants that need no promise.

        `ISOLATION` is that NaN stays in its row, `CUDA_GRAPH` that the call can be captured and
        replayed, and `TRAINING` that gradients stay right over several passes.
        """
        for variant in self.call_variants:
            for plain in self.multi_tile_case(variant):
                size_names = self.independent_sizes(plain)
                few_rows = self._with_rows(plain, size_names.batch, size_names.tokens, _FEW_ROWS)
                yield few_rows.replace(invariant=ISOLATION)
                if self.on_gpu:
                    yield few_rows.replace(invariant=CUDA_GRAPH)
            gradients = self._in_best_dtype(variant, GRADIENT)
            gradients.sort(key=lambda case: (case.shape.count(1), self.spec.inputs.work(case)))
            yield from (case.replace(invariant=TRAINING) for case in self.first_passing(gradients))
        if self.on_gpu:
            yield from (case.replace(invariant=CUDA_GRAPH) for case in self._with_long_sequences())

    def cases(self) -> list[Case]:
        """Return all the cases. Those of invariants that need no promise come first."""
        if not self.call_variants:
            return []
        return list(
            dict.fromkeys(
                [
                    *self._isolation_graph_and_training_cases(),
                    *self._determinism_cases(),
                    *self._batch_invariance_cases(),
                ]
            )
        )

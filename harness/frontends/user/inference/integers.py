"""Finding what an integer tensor holds: indices, lengths, parts of a total, or plain numbers.

The answer is the tensor's domain, which is recorded in a draft of the op's signature (the
description of its inputs). `Use` flags say what the reference does with the integers. Stored values
are those of the user's example.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ....inputs.parameters import Distinct, Domain, TensorParameter
from ....inputs.sizes import Dim, Sizes
from ....model.errors import HarnessError
from .draft import SignatureDraft, ValueChanges, are_equal
from .order import rises
from .uses import ADDRESSING_USES, LENGTH_USES, Use

_HUGE_INDEX = 2**20  # past the end of any tensor in a trial call
_HUGE_LENGTH = 2**13  # longer than any dim of a trial call, yet quick for a reference to loop over
_USUAL_IGNORED_INDICES = (-100, -1)
_IGNORED_INDEX_NAMES = ("ignore", "padding_idx")
_MIN_PERMUTATION = 4  # fewer values may be a permutation by chance
_MAX_TOP_K = 16  # rows of distinct indices up to this long are taken for a top-k choice


class IntegerDomainFinder:
    """Finds one integer tensor's domain, by filling it with one value after another."""

    def __init__(self, draft: SignatureDraft, tensor: TensorParameter) -> None:
        self._draft, self._name = draft, tensor.name
        self._info = torch.iinfo(getattr(torch, tensor.dtype))
        self._use = draft.uses.get(tensor.name, Use.ARITHMETIC)
        self._stored = draft.stored_values(tensor)

    def refine(self, must_be_indices: bool) -> bool:
        """Set the tensor's domain, and return whether one was found.

        None is found if the values decide what the reference reads or writes, by an unknown rule.
        `must_be_indices` says that the user has declared it as indices, but with no `below=`.
        """
        tensor, out_of_range = self._draft.tensor(self._name), min(self._info.max, _HUGE_INDEX)
        if self._stored is None and not must_be_indices:
            self._find_special_indices()
            return True
        is_length_or_label = self._use & (LENGTH_USES | Use.EQUALITY_TEST)
        first = 0 if self._accepts_value(0) or not is_length_or_label else 1
        too_large = min(out_of_range, _HUGE_LENGTH) if is_length_or_label else out_of_range
        # If the reference refuses large values, the first that it refuses ends the range. An end
        # with `minus` subtracts one size from another, as `S-T+1` does for the start of a window.
        if self._accepts_value(first) and not self._accepts_value(too_large):
            end = self._end_of_range(self._accepts_value, first, out_of_range)
            if end.minus:
                return self._set_starts(end, first)
            if end.offset == 1 and is_length_or_label:  # it may equal a size, which no index may
                return self._set_lengths(Dim(end.names, end.factor))
            return self._set_indices(end, first)
        if must_be_indices:
            raise HarnessError(f"the reference sets no end to {tensor.name}; give it `below=`")
        if not self._use & ADDRESSING_USES:
            # The values are only computed with, and so may be any integers of the dtype.
            self._change(domain=Domain.NUMBERS, takes_zero=self._accepts_value(0))
            if Use.PACKED_BITS in self._use:  # packed values, whatever the example holds
                self._change(below=None)
            return True
        return self._refine_unchecked(tensor) if is_length_or_label else True

    def _refine_unchecked(self, tensor: TensorParameter) -> bool:
        """Set the domain of a tensor whose range the reference does not check.

        Its range is taken to end where larger values stop changing the results. Return False if no
        domain explains the tensor.
        """
        out_of_range = min(self._info.max, _HUGE_LENGTH)

        def affects_results(value: int, sizes: Sizes | None = None) -> bool:
            """Return whether this value is accepted, and gives other results than a huge one."""
            if not self._accepts_value(value, sizes):
                return False
            return not self._give_same_results(value, out_of_range, sizes)

        start = 0 if affects_results(0) else 1
        if affects_results(start) and not affects_results(out_of_range // 2):
            end = self._end_of_range(affects_results, start, out_of_range)
            if end.minus:
                return self._set_starts(end, 0)
            if end.names and self._use & LENGTH_USES and Use.EQUALITY_TEST not in self._use:
                # With a sliding window, a length a little past the tensor's end still changes the
                # result. No kernel need take such a length, so lengths stop at the size itself.
                return self._set_lengths(replace(end, offset=min(end.offset, 0)))
            if end.names:
                return self._set_indices(end, 0)
            if Use.EQUALITY_TEST in self._use:
                # Values that equal nothing matter too, such as the 1s of a test `mask == 0`.
                largest = 1 if self._stored is None else max(int(self._stored.max()), 1)
                return self._set_indices(Dim((), max(end.evaluate({}), largest + 1)), 0)
        if self._use & LENGTH_USES and (capacity := self._size_that_is_masked(tensor)):
            return self._set_lengths(capacity)
        # A single number, a count of repeats and a label may each take the example's range.
        is_single = self._stored is not None and self._stored.numel() == 1
        return is_single or not self._use & LENGTH_USES or Use.AMOUNT in self._use

    def _size_that_is_masked(self, tensor: TensorParameter) -> Dim | None:
        """Return the size that the tensor's values mask as lengths do, or None if there is none.

        That is a size n whose last slice affects the results if the values are n, but not at n - 1.
        """
        draft = self._draft
        for name, size in draft.case().sizes.items():
            changes = draft.last_slice_changes(name)
            if changes and size > 1 and not any(name in dim.names for dim in tensor.dims):
                short, full = (self._filled(value) for value in (size - 1, size))
                is_masked = are_equal(
                    draft.run_reference(None, short),
                    draft.run_reference(None, {**changes, **short}),
                )
                if is_masked and not are_equal(
                    draft.run_reference(None, full), draft.run_reference(None, {**changes, **full})
                ):
                    return Dim((name,))
        return None

    def _set_lengths(self, capacity: Dim) -> bool:
        """Treat the tensor as lengths up to `capacity` if its values fit, and say if they do."""
        stored = self._stored
        if stored is None or stored.min() < 0 or stored.max() > self._value_in_example(capacity):
            return False
        takes_empty = self._draft.gives_no_nan(self._filled(0)) or bool(stored.min() == 0)
        # For lengths, `total` is the longest that one may be, and `low` is the shortest.
        self._change(domain=Domain.LENGTHS, total=capacity, below=None, low=int(not takes_empty))
        are_start_end_pairs = stored.dim() > 1 and len(stored) > 1 and (stored.diff() >= 0).all()
        self._change(is_sorted=bool(are_start_end_pairs), has_padding_last=False)
        return True

    def _set_starts(self, end: Dim, low: int) -> bool:
        """Treat the tensor as the starts of windows, such as the positions of new tokens.

        Return False if windows that are written could overlap, which leaves no one right result.
        They cannot if the tensor that they lie in has a row for each.
        """
        draft = self._draft
        needed = {*end.names, *(n for dim in draft.tensor(self._name).dims for n in dim.names)}
        has_row_for_each = any(
            needed <= {name for dim in tensor.dims for name in dim.names}
            for tensor in draft.signature.tensors
        )
        if Use.WRITE_INDEX in self._use and not has_row_for_each:
            return False
        self._change(domain=Domain.INDICES, low=low, below=end)
        return True

    def _set_indices(self, end: Dim, low: int) -> bool:
        """Treat the tensor as indices from `low` up to `end`.

        Return False if the example has values past that end which the reference refuses here.
        """
        stored, is_declared = self._stored, self._draft.tensor(self._name).domain == Domain.SORTED
        self._change(domain=Domain.SORTED if is_declared else Domain.INDICES, low=low, below=end)
        if stored is not None and stored.numel() and Use.CLASS_LABEL not in self._use:
            self._change(distinct=self._distinctness(stored, self._value_in_example(end)))
        self._find_special_indices()
        if stored is None or not stored.numel():
            return True
        outside = stored[stored >= self._value_in_example(end)].unique().tolist()
        return all(map(self._accepts_value, outside))

    def _distinctness(self, stored: torch.Tensor, end: int) -> Distinct:
        """Return which indices must differ, as far as the example has them differ."""
        non_negative = stored[stored >= 0]
        all_differ = len(non_negative.unique()) == len(non_negative)
        if all_differ and len(non_negative) > 1:
            has_each_once = stored.dim() == 1 and len(non_negative) == end >= _MIN_PERMUTATION
            # An `arange` that is only read from is the handiest valid index, and implies no rule.
            if has_each_once and (Use.WRITE_INDEX in self._use or not rises(stored)):
                return Distinct.PERMUTATION
            if Use.WRITE_INDEX in self._use or (
                Use.READ_ON_HOST in self._use and stored.dim() == 1
            ):
                return Distinct.ALL
        if stored.dim() > 1 and stored.shape[-1] > 1:
            rows = stored.sort().values
            rows_differ = ((rows.diff() > 0) | (rows[..., 1:] < 0)).all()
            is_top_k_or_block_table = stored.shape[-1] <= _MAX_TOP_K or all_differ
            is_plain_lookup = len(self._draft.signature.tensors) <= 2  # such as `table[ids]`
            if rows_differ and is_top_k_or_block_table and not is_plain_lookup:
                return Distinct.WITHIN_ROWS
        return Distinct.NO

    def _find_special_indices(self) -> None:
        """Find whether negative indices wrap round, and which indices the reference ignores."""
        draft, tensor = self._draft, self._draft.tensor(self._name)
        if tensor.domain != Domain.INDICES or not tensor.below:
            return
        end, scalars = tensor.below.evaluate(draft.case().sizes), draft.inputs.scalars(draft.case())
        negatives_in_example = (
            set() if self._stored is None else set(self._stored[self._stored < 0].tolist())
        )
        is_only_compared = (self._use & ADDRESSING_USES) == Use.EQUALITY_TEST
        wraps = (
            not is_only_compared
            and self._accepts_value(-end)
            and self._give_same_results(-1, end - 1)
            and not (self._give_same_results(-1, 0) and self._accepts_value(-end - 1))
        )
        checks_range = not (self._accepts_value(-end - 7) and self._accepts_value(end + 7))

        def is_ignored(value: Any) -> bool:
            """Return whether the reference takes this out-of-range index on purpose."""
            is_outside = type(value) is int and not (-end if wraps else 0) <= value < end
            looks_intended = (
                checks_range
                or value in negatives_in_example
                or (
                    value == -1
                    and Use.PADDING_TEST in self._use
                    and Use.EQUALITY_TEST not in self._use
                )
            )
            return is_outside and looks_intended and self._accepts_value(value)

        # The names of the arguments whose value is an ignored index, such as `ignore_index`.
        by_argument = [
            name
            for name, value in scalars.items()
            if any(word in name for word in _IGNORED_INDEX_NAMES)
            or (is_ignored(value) and (value < 0 or not self._accepts_value(value + 1)))
        ]
        given = [scalars[name] for name in by_argument]
        usual = [n for n in _USUAL_IGNORED_INDICES if is_ignored(n) and n not in given]
        if self._accepts_value(-2) and not wraps:  # it skips any negative index; -1 is usual
            usual = [n for n in usual if n == -1 or n in negatives_in_example]
        # Python's indexing makes any reference wrap, but a kernel for a table or a router does not.
        has_rule = tensor.distinct != Distinct.NO or tensor.is_sorted
        is_plain_lookup = len(draft.signature.tensors) <= 2 and not has_rule
        wraps = wraps and (is_plain_lookup or bool(negatives_in_example - {-1}))
        self._change(takes_negative_indices=wraps, ignored=(*by_argument, *usual))

    def _end_of_range(self, is_inside: Callable[..., bool], first: int, out_of_range: int) -> Dim:
        """Return the first value for which `is_inside` is false, as a formula of the named sizes.

        It is found by a search from `first` to `out_of_range`, which is repeated with each size
        changed.
        """

        def end_at(sizes: Sizes) -> int:
            """Search by doubling and then by bisection, so that a huge value is seldom tried."""
            low, high = first, out_of_range
            while high - low > 1:
                middle = min(2 * low + 1, (low + high) // 2)
                low, high = (middle, high) if is_inside(middle, sizes) else (low, middle)
            return high

        draft = self._draft
        end, sizes, names = end_at({}), draft.case().sizes, []
        size_changes = []
        for size in draft.signature.sizes:
            others = [value for value in size.allowed if value != sizes[size.name]]
            if size.broadcasts_to or (size.allowed and not others):
                continue
            change = {size.name: others[0] if others else sizes[size.name] + 2 * size.step}
            # Other sizes may have to grow with it, so they are grown in both calls.
            after = draft.case(change).sizes
            before = draft.case({**after, size.name: sizes[size.name]}).sizes
            changes_alone = {**before, **change} == after != before
            if changes_alone and is_inside(first, after) and end_at(after) > end_at(before):
                names.append(size.name)
                size_changes.append((before, after))
        fixed = [s.name for s in draft.signature.sizes if len(s.allowed) == 1 and s.allowed[0] > 1]
        if not names:  # the end is a size that has only one value, or a constant
            equal = [name for name in fixed if sizes[name] == end]
            return Dim((equal[0],)) if equal else Dim((), end)
        product, (before, after) = Dim(tuple(names)), size_changes[0]
        growth = product.evaluate(after) - product.evaluate(before)
        factor = max((end_at(after) - end_at(before)) // growth, 1) if growth else 1
        found = Dim(product.names, factor, end - factor * product.evaluate(sizes))
        return self._with_window_subtracted(found, end_at) if found.offset < 0 else found

    def _with_window_subtracted(self, end: Dim, end_at: Callable[[Sizes], int]) -> Dim:
        """Rewrite an end such as `S-4` as `S-T+1`, if it falls by as much as some size T grows."""
        draft = self._draft
        sizes, named = draft.case().sizes, draft.signature.size_named
        enlarged = draft.case(
            {name: sizes[name] + 8 * named[name].step for name in end.names}
        ).sizes
        for size in (size for size in draft.signature.sizes if size.name not in end.names):
            grown = draft.case({**enlarged, size.name: enlarged[size.name] + size.step}).sizes
            rewritten = replace(end, offset=end.offset + sizes[size.name], minus=size.name)
            if grown != enlarged and all(
                end_at(at) == rewritten.evaluate(at) for at in (grown, enlarged)
            ):
                return rewritten
        return end

    def _value_in_example(self, dim: Dim) -> int:
        return dim.evaluate(self._draft.example_sizes)

    def _filled(self, value: int) -> ValueChanges:
        """Return the `changes` for `run_reference` that fill the tensor with one value."""
        return {self._name: lambda values: values.fill_(value)}

    def _accepts_value(self, value: int, sizes: Sizes | None = None) -> bool:
        """Return whether the reference works with the tensor filled with this value."""
        fits = self._info.min <= value <= self._info.max
        return fits and self._draft.reference_accepts(sizes, self._filled(value))

    def _give_same_results(self, one: int, other: int, sizes: Sizes | None = None) -> bool:
        """Return whether filling the tensor with either value gives the same results."""
        if not all(self._info.min <= value <= self._info.max for value in (one, other)):
            return False
        return are_equal(*(self._draft.run_reference(sizes, self._filled(n)) for n in (one, other)))

    def _change(self, **changes: object) -> None:
        self._draft.change_tensor(self._name, **changes)

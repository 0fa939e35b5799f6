"""Finding what an integer tensor holds: indices, lengths, parts of a total, or plain numbers.

The answer is the tensor's domain, which is recorded in the signature (the description of the op's
inputs) that a `Probe` holds. The probe also calls the reference on trial inputs. `Use` flags say
what the reference does with the integers. They "steer" it if they decide what it reads or writes,
as indices and lengths do. "Stored" values are those of the user's example.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ....inputs.integers import lengths_in
from ....inputs.parameters import PARTS, Distinct, Domain, Scalar, TensorParameter
from ....inputs.sizes import Dim, Sizes
from ....model.errors import HarnessError
from .probe import Changes, Probe, are_equal
from .uses import STEERING, Use

_FAR_INDEX = 2**20  # past the end of any tensor in a trial call
_FAR_LENGTH = 2**13  # longer than any dim of a trial call, yet quick for a reference to loop over
_USUAL_IGNORED_INDICES = (-100, -1)
_IGNORED_INDEX_NAMES = ("ignore", "padding_idx")
_MIN_PERMUTATION = 4  # fewer values may be a permutation by chance
_MAX_TOP_K = 16  # rows of distinct indices up to this long are taken for a top-k choice


class IntegerProbe:
    """Tries the reference with one integer tensor filled with one value after another."""

    def __init__(self, probe: Probe, tensor: TensorParameter) -> None:
        self._probe, self._name = probe, tensor.name
        self._info = torch.iinfo(getattr(torch, tensor.dtype))
        self._use = probe.uses.get(tensor.name, Use.ARITHMETIC)
        self._stored = probe.stored_values(tensor)

    def refine(self, must_be_indices: bool) -> bool:
        """Set the tensor's domain. Return False if it steers the reference in an unknown way."""
        tensor, far = self._probe.tensor(self._name), min(self._info.max, _FAR_INDEX)
        if self._stored is None and not must_be_indices:
            self._find_special_indices()
            return True
        steers = self._use & (Use.HOST | Use.ORDER | Use.EQUALS)
        first = 0 if self._takes(0) or not steers else 1
        if self._takes(first) and not self._takes(min(far, _FAR_LENGTH) if steers else far):
            end = self._end_of_range(self._takes, first, far)
            if end.offset == 1 and steers:  # it may equal a size, which no index may
                return self._set_lengths(Dim(end.names, end.factor))
            return self._set_indices(end, first)
        if must_be_indices:
            raise HarnessError(f"the reference sets no end to {tensor.name}; give it `below=`")
        if not self._use & STEERING:
            self._change(domain=Domain.NUMBERS, takes_zero=self._takes(0))
            if Use.BITS in self._use:  # packed values, whatever the example holds
                self._change(below=None)
            return True
        return self._refine_unchecked(tensor) if steers else True

    def _refine_unchecked(self, tensor: TensorParameter) -> bool:
        """Set the domain of a tensor whose range the reference does not check.

        Its range is taken to end where larger values stop changing the results. Return False if no
        domain explains the tensor.
        """
        far = min(self._info.max, _FAR_LENGTH)

        def matters(value: int, sizes: Sizes | None = None) -> bool:
            return self._takes(value, sizes) and not self._are_alike(value, far, sizes)

        start = 0 if matters(0) else 1
        if matters(start) and not matters(far // 2):
            end = self._end_of_range(matters, start, far)
            if end.names and self._use & (Use.HOST | Use.ORDER) and Use.EQUALS not in self._use:
                # With a sliding window, a length a little past the tensor's end still changes the
                # result. No kernel need take such a length, so lengths stop at the size itself.
                return self._set_lengths(replace(end, offset=min(end.offset, 0)))
            if end.names or Use.EQUALS in self._use:
                return self._set_indices(end, 0)
        if self._use & (Use.HOST | Use.ORDER) and (capacity := self._size_that_is_masked(tensor)):
            return self._set_lengths(capacity)
        # A single number, a count of repeats and a label may each take the example's range.
        is_single = self._stored is not None and self._stored.numel() == 1
        return is_single or not self._use & (Use.HOST | Use.ORDER) or Use.AMOUNT in self._use

    def _size_that_is_masked(self, tensor: TensorParameter) -> Dim | None:
        """Return the size that the tensor's values mask as lengths do, or None if there is none.

        That is a size n whose last slice affects the results if the values are n, but not at n - 1.
        """
        probe = self._probe
        for name, size in probe.case().sizes.items():
            changes = probe.end_changes(name)
            if changes and size > 1 and not any(name in dim.names for dim in tensor.dims):
                short, full = (self._filled(value) for value in (size - 1, size))
                is_masked = are_equal(
                    probe.results(None, short), probe.results(None, {**changes, **short})
                )
                if is_masked and not are_equal(
                    probe.results(None, full), probe.results(None, {**changes, **full})
                ):
                    return Dim((name,))
        return None

    def _set_lengths(self, capacity: Dim) -> bool:
        """Treat the tensor as lengths up to `capacity` if its values fit, and say if they do."""
        stored = self._stored
        if stored is None or stored.min() < 0 or stored.max() > self._in_the_example(capacity):
            return False
        takes_empty = self._probe.gives_numbers(self._filled(0)) or bool(stored.min() == 0)
        self._change(domain=Domain.LENGTHS, total=capacity, below=None, low=int(not takes_empty))
        if (
            stored.dim() > 1 and len(stored) > 1 and (stored.diff() >= 0).all()
        ):  # (start, end) pairs
            self._change(is_sorted=True)
        return True

    def _set_indices(self, end: Dim, low: int) -> bool:
        """Treat the tensor as indices from `low` up to `end`.

        Return False if the example has values past that end which the reference refuses here.
        """
        stored, is_sorted = self._stored, self._probe.tensor(self._name).domain == Domain.SORTED
        self._change(domain=Domain.SORTED if is_sorted else Domain.INDICES, low=low, below=end)
        if stored is not None and stored.numel() and not is_sorted:
            self._change(distinct=self._distinctness(stored, self._in_the_example(end)))
        self._find_special_indices()
        if stored is None or not stored.numel():
            return True
        outside = stored[stored >= self._in_the_example(end)].unique().tolist()
        return all(map(self._takes, outside))

    def _distinctness(self, stored: torch.Tensor, end: int) -> Distinct:
        """Return which indices must differ, as far as the example has them differ."""
        real = stored[stored >= 0]
        if len(real.unique()) == len(real) > 1:
            if stored.dim() == 1 and len(real) == end >= _MIN_PERMUTATION:
                return Distinct.PERMUTATION
            if Use.WRITE in self._use or (Use.HOST in self._use and stored.dim() == 1):
                return Distinct.ALL
        if stored.dim() > 1 and stored.shape[-1] > 1:
            rows = stored.sort().values
            rows_differ = ((rows.diff() > 0) | (rows[..., 1:] < 0)).all()
            is_table = stored.shape[-1] <= _MAX_TOP_K or len(real.unique()) == len(real)
            if rows_differ and is_table and len(self._probe.signature.tensors) > 2:
                return Distinct.WITHIN_ROWS
        return Distinct.NO

    def _find_special_indices(self) -> None:
        """Find whether negative indices wrap round, and which indices the reference ignores."""
        probe, tensor = self._probe, self._probe.tensor(self._name)
        if tensor.domain != Domain.INDICES or not tensor.below:
            return
        end, scalars = tensor.below.evaluate(probe.case().sizes), probe.inputs.scalars(probe.case())
        shown = set() if self._stored is None else set(self._stored[self._stored < 0].tolist())
        wraps = self._takes(-end) and self._are_alike(-1, end - 1) and not self._are_alike(-1, 0)
        checks_range = not (self._takes(-end - 7) and self._takes(end + 7))

        def is_ignored(value: Any) -> bool:
            is_outside = type(value) is int and not (-end if wraps else 0) <= value < end
            is_meant = (
                checks_range
                or value in shown
                or (value == -1 and Use.SIGN in self._use and Use.EQUALS not in self._use)
            )
            return is_outside and is_meant and self._takes(value)

        by_argument = [
            name
            for name, value in scalars.items()
            if any(word in name for word in _IGNORED_INDEX_NAMES)
            or (is_ignored(value) and (value < 0 or not self._takes(value + 1)))
        ]
        given = [scalars[name] for name in by_argument]
        usual = [n for n in _USUAL_IGNORED_INDICES if is_ignored(n) and n not in given]
        if self._takes(-2) and not wraps:  # any negative index is skipped, and -1 is the usual one
            usual = [n for n in usual if n == -1 or n in shown]
        # Python's indexing makes any reference wrap, but a kernel for a table or a router does not.
        is_plain_lookup = len(probe.signature.tensors) <= 2 and tensor.distinct == Distinct.NO
        wraps = wraps and (is_plain_lookup or bool(shown - {-1}))
        self._change(takes_negative_indices=wraps, ignored=(*by_argument, *usual))

    def _end_of_range(self, is_inside: Callable[..., bool], first: int, far: int) -> Dim:
        """Return the first value for which `is_inside` is false, as a formula of the named sizes.

        It is found by a search from `first` to `far`, which is repeated with each size changed.
        """

        def end_at(sizes: Sizes) -> int:
            low, high = first, far
            while high - low > 1:
                middle = min(2 * low + 1, (low + high) // 2)
                low, high = (middle, high) if is_inside(middle, sizes) else (low, middle)
            return high

        probe = self._probe
        end, sizes, names = end_at({}), probe.case().sizes, []
        moves = []
        for size in probe.signature.sizes:
            others = [value for value in size.allowed if value != sizes[size.name]]
            if size.broadcasts_to or (size.allowed and not others):
                continue
            change = {size.name: others[0] if others else sizes[size.name] + 2 * size.step}
            # Other sizes may have to grow with it, so they are grown on both sides.
            after = probe.case(change).sizes
            before = probe.case({**after, size.name: sizes[size.name]}).sizes
            changes_alone = {**before, **change} == after != before
            if changes_alone and is_inside(first, after) and end_at(after) != end_at(before):
                names.append(size.name)
                moves.append((before, after))
        fixed = [s.name for s in probe.signature.sizes if len(s.allowed) == 1 and s.allowed[0] > 1]
        if not names:  # the end is a size that has only one value, or a constant
            equal = [name for name in fixed if sizes[name] == end]
            return Dim((equal[0],)) if equal else Dim((), end)
        product, (before, after) = Dim(tuple(names)), moves[0]
        growth = product.evaluate(after) - product.evaluate(before)
        factor = max((end_at(after) - end_at(before)) // growth, 1) if growth else 1
        return Dim(product.names, factor, end - factor * product.evaluate(sizes))

    def _in_the_example(self, dim: Dim) -> int:
        return dim.evaluate(self._probe.example_sizes)

    def _filled(self, value: int) -> Changes:
        """Return the change, for `Probe.results`, that fills the tensor with one value."""
        return {self._name: lambda values: values.fill_(value)}

    def _takes(self, value: int, sizes: Sizes | None = None) -> bool:
        """Return whether the reference works with the tensor filled with this value."""
        fits = self._info.min <= value <= self._info.max
        return fits and self._probe.works(sizes, self._filled(value))

    def _are_alike(self, one: int, other: int, sizes: Sizes | None = None) -> bool:
        """Return whether filling the tensor with either value gives the same results."""
        if not all(self._info.min <= value <= self._info.max for value in (one, other)):
            return False
        return are_equal(*(self._probe.results(sizes, self._filled(n)) for n in (one, other)))

    def _change(self, **changes: object) -> None:
        self._probe.change_tensor(self._name, **changes)


def allow_empty_parts(probe: Probe) -> None:
    """Let offsets and counts have empty parts, if the example has one or they cause no NaN."""
    for tensor in probe.signature.tensors:
        if tensor.domain in PARTS and (stored := probe.stored_values(tensor)) is not None:
            probe.change_tensor(tensor.name, low=0)
            is_shown = (lengths_in(stored, tensor.domain) == 0).any()
            batches = {name: 3 for dim in tensor.dims for name in dim.names}
            if not (is_shown or probe.gives_numbers(sizes=batches, values=f"{tensor.name}:empty")):
                probe.change_tensor(tensor.name, low=1)


def relate_lengths(probe: Probe) -> None:
    """Record that one tensor's lengths are never below another's, if the example has them so.

    For example, a sequence has at least as many keys as it has queries.
    """
    lengths = {}
    for tensor in probe.signature.tensors:
        stored = probe.stored_values(tensor)
        if stored is not None and tensor.total and stored.dim() == 1:
            lengths[tensor.name] = lengths_in(stored, tensor.domain)
    related: set[str] = set()
    for name in reversed(lengths):
        for other in lengths:
            is_free = name != other and not related & {name, other}
            if is_free and lengths[name].shape == lengths[other].shape:
                may_follow = (
                    probe.tensor(name).domain == Domain.LENGTHS
                    or probe.tensor(other).domain in PARTS
                )
                if may_follow and (lengths[name] >= lengths[other]).all():
                    probe.change_tensor(name, at_least=other)
                    related |= {name, other}


def tie_derived_values(probe: Probe) -> None:
    """Tie together values that must agree in every case.

    A permutation's length becomes the same size as the range of its indices. An argument such as
    `max_seqlen` becomes the size that limits the lengths.
    """
    for tensor in probe.signature.tensors:
        if tensor.distinct == Distinct.PERMUTATION and tensor.below:
            (length,), end = tensor.dims, tensor.below
            if all(dim == Dim(dim.names) and len(dim.names) == 1 for dim in (length, end)):
                probe.signature = probe.signature.merge_sizes(length.names[0], end.names[0])
        stored = probe.stored_values(tensor)
        if tensor.domain == Domain.LENGTHS and stored is not None:
            for parameter in probe.signature.parameters:
                if not (isinstance(parameter, Scalar) and type(parameter.value) is int):
                    continue
                if "max" in parameter.name and parameter.value >= stored.max():
                    probe.signature = probe.signature.with_parameter(
                        replace(parameter, value=tensor.total)
                    )

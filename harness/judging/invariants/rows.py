"""Finding the sizes along which a reference treats rows independently, and taking some rows.

A row is one item of a batch. A size is independent if the reference, given only some of its rows in
another order, gives the same rows of its results. For packed sequences, a row is one sequence with
all of its tokens. A capacity that limits a tensor of lengths is padding, if cutting it down to
those lengths changes nothing.

A "size" is a named dimension of the op, such as `B`, which several tensors may share. A tensor
parameter's `total` is what its offsets or counts add up to, or the capacity that limits its
lengths. `PARTS` are the domains that split such a total, as `cu_seqlens` splits tokens.
"""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ...devices.vendors.adapters import adapter_for
from ...inputs.call import Call
from ...inputs.integers import lengths_in
from ...inputs.parameters import PARTS, Domain, TensorParameter
from ...inputs.signature import Signature
from ...inputs.sizes import Dim
from ...model.case import Case
from ...model.faults import Obstacle, skipped
from ..prepared_case import CPU, PreparedCase
from ..spec import Spec
from .plain_calls import Tensors

_ROWS = 5  # the rows of the small case on which the reference is tried
_TOKENS_PER_ROW = 4
_MAX_SIZES = 3  # the independent sizes that are used
_MAX_WORK = 2**24  # roughly the number of terms that the reference may compute in that small case
NO_BATCH = skipped(
    Obstacle.NO_BATCH, "the reference has no size that may change and whose rows are independent"
)

Indices = Mapping[str, torch.Tensor]  # for each size that changes, the positions that are kept


@dataclass(frozen=True)
class Rows:
    """How the tensors of an op's calls are cut along one size.

    Attributes:
        signature: The signature of the real call. The small call may have another, since that of
            an aten call depends on which of its sizes are equal.
        size: The name of the size.
        tokens: If it counts packed sequences, the sizes that count their tokens. Queries and keys
            may each have their own.
        is_padding: Whether it is a capacity, which is cut short but still holds all the lengths.
        cuts_products: Whether a dim that is a product, such as `B*H`, is cut too. It must not be
            if it counts the pages of a cache.
        results: For each result that has the rows, their dim and the name of its size. A result
            that padding does not change has the name "".
        prepared: The small call on which this was found. It knows the names of the results.
    """

    prepared: PreparedCase
    signature: Signature
    size: str
    tokens: tuple[str, ...] = ()
    is_padding: bool = False
    cuts_products: bool = True
    results: Mapping[str, tuple[int, str]] = field(default_factory=dict)

    def parameters(self, case: Case) -> list[TensorParameter]:
        """Return the description of each of the case's tensors, in the order of the call."""
        return self.signature.tensors_of(case)

    def sizes(self, case: Case) -> dict[str, int]:
        """Return the value that the case gives to each named size."""
        return self.signature.sizes_of(case)

    def call(self, case: Case, indices: Indices) -> Call:
        """Return the description of the case's call, with its sizes cut down to `indices`."""
        sizes = {**self.sizes(case), **{name: len(index) for name, index in indices.items()}}
        return self.prepared.spec.inputs.call_on_a_part(
            case, self.signature.write_sizes(case, sizes)
        )

    def indices(self, case: Case, values: Sequence[torch.Tensor], rows: Sequence[int]) -> Indices:
        """Return the positions of these rows, and of their tokens if they are packed, by size."""
        indices = {self.size: torch.tensor(list(rows), dtype=torch.long)}
        for tensor, parts in zip(self.parameters(case), values, strict=True):
            total = _total_split_by(tensor, self.size)
            if total in self.tokens and total not in indices:
                ends = lengths_in(parts, tensor.domain).cumsum(0).tolist()
                starts = [0, *ends]
                tokens = [torch.arange(starts[row], ends[row]) for row in rows]
                indices[total] = torch.cat(tokens)
        return indices

    def input_dim(self, tensor: TensorParameter) -> tuple[int, str] | None:
        """Return the dim along which a tensor is cut and its size's name, or None if it is not."""
        for index, dim in enumerate(tensor.dims):
            for name in {self.size, *self.tokens}.intersection(dim.names):
                if self.cuts_products or dim == Dim((name,)):
                    return index, name
        return None

    def cut_inputs(
        self, case: Case, values: Sequence[torch.Tensor], indices: Indices
    ) -> list[torch.Tensor]:
        """Return copies of the call's tensors, with only the chosen rows.

        Offsets such as `cu_seqlens` are computed anew from the lengths of those rows.
        """
        chosen, sizes = [], self.sizes(case)
        for parameter, tensor in zip(self.parameters(case), values, strict=True):
            if _total_split_by(parameter, self.size) and parameter.domain != Domain.COUNTS:
                ends = lengths_in(tensor, parameter.domain)[indices[self.size]].cumsum(0)
                start = ends.new_zeros(int(parameter.domain == Domain.OFFSETS))
                tensor = torch.cat([start, ends]).to(tensor.dtype)
            elif found := self.input_dim(parameter):
                tensor = _select_slices(tensor, found[0], sizes[found[1]], indices[found[1]])
            chosen.append(tensor.clone(memory_format=torch.contiguous_format))
        return chosen

    def cut_results(self, results: Tensors, sizes: Mapping[str, int], indices: Indices) -> Tensors:
        """Return the chosen rows of the results of a call that has these sizes."""
        return {
            name: _select_slices(results[name], dim, sizes[size], indices[size])
            if size
            else results[name]
            for name, (dim, size) in self.results.items()
            if name in results
        }

    def with_short_lengths(
        self, case: Case, values: Sequence[torch.Tensor], kept: int
    ) -> list[torch.Tensor]:
        """Return the tensors with lengths that fit in the first `kept` positions of the padding."""
        sizes = {**self.sizes(case), self.size: kept}
        return [
            tensor.clamp(max=parameter.total.evaluate(sizes))
            if parameter.domain == Domain.LENGTHS and parameter.total
            else tensor
            for parameter, tensor in zip(self.parameters(case), values, strict=True)
        ]


class IndependentSizes(NamedTuple):
    """The names of an op's sizes of each sort, or "" where it has none."""

    batch: str = ""
    tokens: str = ""  # of the batch's packed sequences
    padding: str = ""


def _total_split_by(tensor: TensorParameter, size: str) -> str:
    """Return the name of the total that a tensor of offsets or counts splits into `size` parts.

    For `cu_seqlens` and the batch size, that is the number of tokens. Return "" for other tensors.
    """
    if tensor.domain in PARTS and tensor.total and [dim.names for dim in tensor.dims] == [(size,)]:
        return tensor.total.names[0] if len(tensor.total.names) == 1 else ""
    return ""


def _select_slices(tensor: torch.Tensor, dim: int, count: int, index: torch.Tensor) -> torch.Tensor:
    """Return some of the `count` equal slices that a tensor has along `dim`."""
    slices = tensor.unflatten(dim, (count, tensor.shape[dim] // count))
    return slices[(slice(None),) * dim + (index.to(tensor.device),)].flatten(dim, dim + 1)


def _are_close(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether two tensors agree within a few roundings of `a`'s largest value."""
    if a.shape != b.shape or not a.is_floating_point():
        return a.shape == b.shape and torch.equal(a, b)
    roundings = 64 if a.itemsize >= 4 else 2
    largest = float(a.double().nan_to_num(0, 0, 0).abs().max())
    limit = roundings * torch.finfo(a.dtype).eps * largest
    return torch.allclose(a.double(), b.double(), 0, limit, equal_nan=True)


def _agreeing_results(rows: Rows, chosen: Sequence[int]) -> dict[str, tuple[int, str]]:
    """Run the reference on all rows and on the `chosen` ones, and return the results that agree.

    Each result's name maps to the dim that has its rows and the name of that dim's size.
    """
    prepared = rows.prepared
    case, sizes, values = prepared.case, rows.sizes(prepared.case), prepared.values
    if rows.is_padding:
        values = rows.with_short_lengths(case, values, len(chosen))
    indices = rows.indices(case, values, chosen)
    whole = prepared.reference([tensor.clone() for tensor in values])
    tensors = rows.cut_inputs(case, values, indices)
    args, kwargs = rows.call(case, indices).bind(tensors, None, CPU)
    part, agreeing = prepared.results(prepared.spec.reference(*args, **kwargs), tensors), {}
    for name in (name for name in prepared.result_types if torch.is_tensor(whole[name])):
        of_all, of_chosen = whole[name], part[name]
        changed = [
            dim
            for dim in range(min(of_all.dim(), of_chosen.dim()))
            if of_all.shape[dim] != of_chosen.shape[dim]
        ]
        if rows.is_padding and not changed and _are_close(of_all, of_chosen):
            agreeing[name] = (-1, "")
        for dim, size in itertools.product(changed[:1], indices):
            fits = of_all.numel() and of_all.shape[dim] % sizes[size] == 0
            if fits and _are_close(
                _select_slices(of_all, dim, sizes[size], indices[size]), of_chosen
            ):
                agreeing[name] = (dim, size)
    return agreeing


def _try_cutting_along(spec: Spec, case: Case, size: str, is_padding: bool) -> Rows | None:
    """Return how calls are cut along a size, or None if the reference does not allow that.

    The reference is tried on a small version of the case, whole and in parts.
    """
    inputs, signature = spec.inputs, spec.inputs.signature(case)
    # `below` is the end of an index tensor's range.
    if any(tensor.below and size in tensor.below.depends_on for tensor in signature.tensors):
        return None  # indices would point past the rows that are kept
    totals = (_total_split_by(tensor, size) for tensor in signature.tensors)
    tokens = tuple(dict.fromkeys(filter(None, totals)))
    # The token counts differ, so that a result's shape shows which of them it has.
    wanted = {size: _ROWS} | {name: _ROWS * n for n, name in enumerate(tokens, _TOKENS_PER_ROW)}
    # The other sizes are made small too, unless the op or its reference then refuses the call.
    for starting_case in (inputs.miniature(case), case):
        small = signature.with_sizes(starting_case, wanted)
        count = signature.sizes_of(small)[size]
        if count < 2 or not inputs.is_valid(small) or inputs.work(small) > _MAX_WORK:
            continue
        prepared = (spec.prepared_case_type or PreparedCase)(spec, small, adapter_for("cpu"))
        if prepared.contract.raises:
            continue
        # Alternate rows, reversed. That shows a reference which depends on the rows' order, or on
        # the largest value in the batch, since one half lacks it.
        halves = [range(count)[-1::-2], range(count)[-2::-2]]
        row_choices = [range(count // 2)] if is_padding else halves
        for cuts_products in (True, False):
            rows = Rows(prepared, signature, size, tokens, is_padding, cuts_products)
            # The reference may well refuse rows that are not independent, in any way that it likes.
            with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng([]):
                first, *others = (_agreeing_results(rows, chosen) for chosen in row_choices)
                if agreeing := {n: x for n, x in first.items() if all(n in o for o in others)}:
                    return replace(rows, results=agreeing)
        return None
    return None


def rows_of(spec: Spec, case: Case) -> list[Rows]:
    """Return the independent sizes of a case's call, the outermost first, and then its padding."""
    dtype = "float32" if case.dtype.endswith("float16") else case.dtype
    plain = case.replace(scenario="", invariant="", config=0, layouts=(), seed=0)
    precise = spec.inputs.with_dtype(plain, dtype) if dtype in spec.inputs.dtypes else plain
    return _rows_of(spec, precise)


@functools.lru_cache(maxsize=64)
def _rows_of(spec: Spec, case: Case) -> list[Rows]:
    """Do the work of `rows_of`, for a case without the fields that do not affect the answer."""
    signature = spec.inputs.signature(case)
    tensors = signature.tensors_of(case)
    # Sequences come first, since a reference may also treat the heads of each independently.
    by_sequences = sorted(tensors, key=lambda tensor: tensor.domain not in PARTS)
    names = dict.fromkeys(n for tensor in by_sequences for dim in tensor.dims for n in dim.names)
    independent = (_try_cutting_along(spec, case, name, is_padding=False) for name in names)
    capacities = [
        n for t in tensors if t.domain == Domain.LENGTHS and t.total for n in t.total.names
    ]
    paddings = (_try_cutting_along(spec, case, name, is_padding=True) for name in capacities)
    return [
        *itertools.islice(filter(None, independent), _MAX_SIZES),
        *itertools.islice(filter(None, paddings), 1),
    ]


def batch_of(all_rows: Sequence[Rows]) -> Rows | None:
    """Return the outermost independent size, which is taken as the batch, or None if none."""
    return next((rows for rows in all_rows if not rows.is_padding), None)


def independent_sizes(spec: Spec, case: Case) -> IndependentSizes:
    """Return the names of the op's batch size, its count of packed tokens, and its padding."""
    all_rows = rows_of(spec, case)
    batch, padding = batch_of(all_rows), next((r.size for r in all_rows if r.is_padding), "")
    tokens = batch.tokens[0] if batch and batch.tokens else ""
    return IndependentSizes(batch.size if batch else "", tokens, padding)

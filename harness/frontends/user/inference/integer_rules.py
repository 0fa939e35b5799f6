"""Adjusting a draft signature once each integer tensor's domain is known.

These rules look at the example's own values, and most concern several tensors or sizes at once.
`Use` flags say what the reference does with a tensor's integers.
"""

import functools
from dataclasses import replace

import torch

from ....inputs.integers import lengths_in
from ....inputs.parameters import PARTS, Distinct, Domain, Scalar
from ....inputs.sizes import Dim
from .draft import SignatureDraft
from .uses import Use

_USUAL_TOP_K = (1, 2, 3, 8)
_FEW_VALUES = 3  # the width of the range of integers that are all equal in the example


def widen_constant_integers(draft: SignatureDraft) -> None:
    """Give a few values to integers that would all be equal, because the example used `ones`."""
    for tensor in draft.signature.tensors:
        stored = draft.stored_values(tensor)
        has_example_range = tensor.below and tensor.domain in (Domain.INTEGERS, Domain.NUMBERS)
        if has_example_range and stored is not None and stored.numel() > 1 == len(stored.unique()):
            value = int(stored.max())
            low = value if value < _FEW_VALUES else value - _FEW_VALUES + 1
            fills = (
                {tensor.name: functools.partial(torch.full_like, fill_value=n)}
                for n in (low, low + _FEW_VALUES - 1)
            )
            if all(draft.reference_accepts(changes=fill) for fill in fills):
                draft.change_tensor(tensor.name, low=low, below=Dim((), low + _FEW_VALUES))


def allow_empty_parts(draft: SignatureDraft) -> None:
    """Let offsets and counts have empty parts, if the example has one or they cause no NaN."""
    for tensor in draft.signature.tensors:
        if tensor.domain in PARTS and (stored := draft.stored_values(tensor)) is not None:
            # For offsets and counts, `low` is the shortest that a part may be.
            draft.change_tensor(tensor.name, low=0)
            example_has_one = (lengths_in(stored, tensor.domain) == 0).any()
            batches = {name: 3 for dim in tensor.dims for name in dim.names}
            if not (
                example_has_one or draft.gives_no_nan(sizes=batches, values=f"{tensor.name}:empty")
            ):
                draft.change_tensor(tensor.name, low=1)


def keep_top_k_small(draft: SignatureDraft) -> None:
    """Limit the k of a router's expert ids to a few small values.

    If k grew as other sizes do, each token would go to every expert, and none would be idle.
    """
    tensors = draft.signature.tensors
    ranges = {name for t in tensors if (end := t.total or t.below) for name in end.depends_on}
    for ids in tensors:
        stored = draft.stored_values(ids)
        if ids.distinct != Distinct.WITHIN_ROWS or stored is None or not ids.below:
            continue
        names = ids.dims[-1].names
        selects_experts = Use.EQUALITY_TEST in draft.uses[ids.name] or any(
            len(weights.dims) > 2 and weights.dims[0] == ids.below for weights in tensors
        )
        is_shared = len(stored.unique()) < stored.numel()  # a block table's pages are not
        if selects_experts and is_shared and len(names) == 1 and names[0] not in ranges:
            size = draft.signature.size_named[names[0]]
            allowed = sorted(filter(size.takes, {*_USUAL_TOP_K, size.example}))
            draft.change_size(size.name, allowed=tuple(allowed), small=size.example)


def relate_lengths(draft: SignatureDraft) -> None:
    """Record that one tensor's lengths are never below another's, if the example has them so.

    For example, a sequence has at least as many keys as it has queries.
    """
    lengths = {}
    for tensor in draft.signature.tensors:
        stored = draft.stored_values(tensor)
        # Only tensors of lengths, offsets or counts have a `total`.
        if stored is not None and tensor.total and stored.dim() == 1:
            lengths[tensor.name] = lengths_in(stored, tensor.domain)
    related: set[str] = set()
    for name in reversed(lengths):
        for other in lengths:
            is_free = name != other and not related & {name, other}
            if is_free and lengths[name].shape == lengths[other].shape:
                may_follow = (
                    draft.tensor(name).domain == Domain.LENGTHS
                    or draft.tensor(other).domain in PARTS
                )
                if may_follow and (lengths[name] >= lengths[other]).all():
                    draft.change_tensor(name, at_least=other)
                    related |= {name, other}


def tie_derived_values(draft: SignatureDraft) -> None:
    """Tie together values that must agree in every case.

    A permutation's length becomes the same size as the range of its indices. An argument such as
    `max_seqlen` becomes the size that limits the lengths.
    """
    for tensor in draft.signature.tensors:
        if tensor.distinct == Distinct.PERMUTATION and tensor.below:
            (length,), end = tensor.dims, tensor.below
            if all(dim == Dim(dim.names) and len(dim.names) == 1 for dim in (length, end)):
                draft.signature = draft.signature.merge_sizes(length.names[0], end.names[0])
        stored = draft.stored_values(tensor)
        if tensor.domain == Domain.LENGTHS and stored is not None:
            for parameter in draft.signature.parameters:
                if not (isinstance(parameter, Scalar) and type(parameter.value) is int):
                    continue
                if "max" in parameter.name and parameter.value >= stored.max():
                    draft.signature = draft.signature.with_parameter(
                        replace(parameter, value=tensor.total)
                    )

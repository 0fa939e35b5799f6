"""Making the values of integer tensors: indices, lengths, parts of a total, and plain numbers.

A tensor's `Domain` says which of these it holds. A "part" is one of the pieces into which offsets
or counts split a total, such as one sequence of a packed batch.
"""

import itertools
import math
from collections.abc import Sequence

import torch

from . import partitions
from .distributions import INTEGER_DISTRIBUTIONS
from .parameters import Distinct, Domain
from .request import TensorRequest

# If a case's input distribution is this, every index tensor counts down from its largest index.
HIGHEST_FIRST = "descending"


def lengths_in(values: torch.Tensor, domain: Domain) -> torch.Tensor:
    """Return the length of each part that a tensor of this domain describes."""
    if domain == Domain.ENDS:
        return values.diff(prepend=values.new_zeros(1))
    return values.diff() if domain == Domain.OFFSETS else values


def from_lengths(request: TensorRequest, distribution: str) -> torch.Tensor:
    """Return offsets, counts or lengths, all made from a list of the parts' lengths."""
    # `shortest` has each part's least length, and is empty if only `tensor.low` limits them.
    tensor, shortest = request.tensor, request.shortest
    assert tensor.total
    count, total = tensor.part_count(request.sizes), tensor.total.evaluate(request.sizes)
    if distribution == "ends_early":
        total = max(total * 3 // 4, count * tensor.low, sum(shortest))
    if tensor.domain == Domain.LENGTHS:
        lengths = partitions.lengths_up_to(count, total, distribution, request.seed, tensor.low)
        lengths = list(map(max, lengths, shortest)) if shortest else lengths
    elif shortest:
        extra = partitions.split(count, total - sum(shortest), distribution, request.seed)
        lengths = [least + more for least, more in zip(shortest, extra, strict=True)]
    else:
        lengths = partitions.split(count, total, distribution, request.seed, tensor.low)
    if tensor.domain in (Domain.OFFSETS, Domain.ENDS):
        first = 0 if tensor.domain == Domain.OFFSETS else None
        lengths = list(itertools.accumulate(lengths, initial=first))
    return torch.tensor(lengths, dtype=torch.int64, device=request.device).view(request.shape)


def numbers(request: TensorRequest, distribution: str) -> torch.Tensor:
    """Return integers that the op only computes with, and does not use as indices or lengths.

    If the tensor has a range (that of the user's example), they stay inside it, unless the
    distribution is one of those made for integers.
    """
    if distribution not in INTEGER_DISTRIBUTIONS and request.tensor.below:
        values = in_range(request, distribution)
    else:
        name = distribution if distribution in INTEGER_DISTRIBUTIONS else "dtype_range"
        values = request.draw(name, request.dtype)
    if request.tensor.takes_zero:
        return values
    # Dividing the smallest integer by -1 may end the process.
    return values.masked_fill((values == 0) | (values.long() == -1), 3)


def in_range(
    request: TensorRequest, distribution: str, ignored: Sequence[int] = ()
) -> torch.Tensor:
    """Return integers or indices from the tensor's `low` up to, but not including, its `below`.

    The distribution "ends" alternates between the two ends of that range, and "repeated" and
    "ties" use only two values. Two others go outside the range: "from_the_end" mixes in negative
    indices, and "ignored" mixes in those in `ignored`, such as an `ignore_index` of -100.
    """
    # `elements` gives each element's flat `index`, and 31 random bits from `bits(stream)`.
    tensor, elements = request.tensor, request.elements()
    assert tensor.below
    below, index = tensor.below.evaluate(request.sizes), elements.index
    below = max(below, 1) if tensor.domain == Domain.INDICES else below
    low = min(tensor.low, below - 1)
    count = max(below - low, 1)
    if tensor.distinct != Distinct.NO or distribution == HIGHEST_FIRST:
        values = _distinct_indices(request, distribution, count)
    elif distribution in ("repeated", "ties"):
        values = (elements.bits() % 2 * (count // 2) + count // 3) % count
    elif distribution == "ends":
        # `earlier_indices` counts the call's earlier index tensors, which this should differ from.
        values = (index + 1 + index // 2 * request.earlier_indices) % 2 * (count - 1)
    elif tensor.domain == Domain.INDICES:
        values = _permuted_indices(request, count)
    else:
        values = (elements.bits() << 31 | elements.bits(1)) % count
    if distribution == "from_the_end":
        values = values - count * ((elements.bits(2) % 3 == 0) | (index == 0))
    elif distribution == "ignored" and ignored:
        special = torch.tensor(ignored, device=values.device)[index // 2 % len(ignored)]
        values = special.where(index % 2 == 1, values + low)
    else:
        values = values + low
    return values.view(request.shape)


def _permuted_indices(request: TensorRequest, count: int) -> torch.Tensor:
    """Return indices below `count` that repeat only once all are used.

    Each index tensor of a call gets another order.
    """
    # Stepping by a number that is coprime to the count visits every index once.
    start = int(count * (0.618 + 0.29 * request.earlier_indices) % max(count, 1)) | 1
    stride = next(n for n in itertools.count(start) if math.gcd(n, count) == 1)
    first = count - 1 + request.seed % 1000 + request.earlier_indices
    return (request.elements().index * stride + first) % count


def _distinct_indices(request: TensorRequest, distribution: str, count: int) -> torch.Tensor:
    """Return indices that differ within each row, and otherwise wherever they can."""
    elements = request.elements()
    if distribution == "ascending":
        return elements.index % count
    if distribution == "descending":
        return count - 1 - elements.index % count
    if distribution == "one_takes_all":  # every row has the same ones, and the rest go unused
        return (elements.col + request.seed % 1000 + 1) % count
    if distribution == "skewed":  # rows start at a few indices, and mostly at the last ones
        starts = (elements.row * 7 + request.seed) % 5 // 3 * (count // 2)
        return count - 1 - (starts + elements.col) % count
    return _permuted_indices(request, count)

"""Guessing which of an example's tensors are offsets or counts that split one of its sizes.

For example, `cu_seqlens` splits the tokens into sequences. The caller keeps a guess only if the
reference lets that size grow together with the tensor's total, and not without it. A `Use` says
what the reference does with an integer tensor, and `ADDRESSING_USES` covers uses such as indexing.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ....inputs.integers import lengths_in
from ....inputs.parameters import Domain
from ..example import Example
from .uses import ADDRESSING_USES, LENGTH_USES, Use


class Partition(NamedTuple):
    """A guess about one tensor.

    Attributes:
        domain: Offsets from 0, the ends of the parts, or counts.
        total: The size of the example that it splits.
        ends_early: Whether the example's offsets leave padding rows at the end of that size.
        longest_at: The indices of integer arguments such as `max_seqlen`, which have "max" in their
            name and equal its longest part or the total.
    """

    domain: Domain
    total: int
    ends_early: bool
    longest_at: tuple[int, ...]


def guess_partitions(example: Example, uses: Mapping[int, Use]) -> dict[int, Partition]:
    """Return a guess for each integer vector whose values suggest one, by the index of its leaf."""
    guesses = {}
    for index, use in uses.items():
        values = example.leaves[index]
        may_split = (
            use & ADDRESSING_USES and values.dim() == 1 and len(values) > 1 and values.min() >= 0
        )
        if may_split and (guess := _guess(example, values.long())):
            guesses[index] = guess
    return guesses


def _guess(example: Example, values: torch.Tensor) -> Partition | None:
    """Return how the values split a dim, as offsets, ends or counts, or None if they don't."""
    # A tensor with one row for each value is a padded batch, and the values are then its lengths.
    # So only the dims of the other tensors can be the total that is split.
    shapes = [example.leaves[index].shape for index in example.input_indices]
    sizes = {n for shape in shapes for n in shape[:2] if len(values) not in shape[:1] and n > 1}
    sizes |= {shape[-1] for shape in shapes if shape and len(values) not in shape}
    last, is_rising = int(values[-1]), bool((values.diff() >= 0).all())
    if is_rising and values[0] == 0 and last:
        fitting = [size for size in sizes if size == last or (size > last and len(values) > 3)]
        domain, total = Domain.OFFSETS, min(fitting, default=0)
    elif is_rising and last in sizes and int(values.sum()) not in sizes:
        domain, total = Domain.ENDS, last
    else:
        domain, total = Domain.COUNTS, int(values.sum())
    if total not in sizes:
        return None
    longest = int(lengths_in(values, domain).max())
    scalars = tuple(
        index
        for index, leaf in enumerate(example.leaves)
        if type(leaf) is int and leaf in (longest, total) and "max" in example.names[index]
    )
    return Partition(domain, total, domain == Domain.OFFSETS and last < total, scalars)


def placeholder(example_values: torch.Tensor, use: Use) -> int:
    """Return a value to fill an integer tensor with while its range is unknown.

    That is 0, which is always a valid index. A tensor that may hold lengths gets 1, since with
    lengths of 0 the reference would read nothing.
    """
    may_be_length = use & LENGTH_USES and example_values.numel()
    return int(bool(may_be_length and example_values.max() >= 1))

"""Cutting a large tensor into pieces whose float64 temporaries fit in memory."""

import math
from collections.abc import Iterator, Sequence

PIECE = 2**25  # the most elements that a piece should have


def whole_rows(shape: Sequence[int], dims: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Yield slices that together cover `shape`, and that never cut through the reduced `dims`."""
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    size = math.prod(shape)
    if size <= PIECE or not kept:
        yield ()
        return
    along = max(kept, key=lambda dim: shape[dim])
    step = math.ceil(shape[along] / math.ceil(size / PIECE))
    for first in range(0, shape[along], step):
        yield (slice(None),) * along + (slice(first, first + step),)

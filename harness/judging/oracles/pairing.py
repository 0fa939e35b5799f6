"""Pairing the values of an unsorted topk with their indices.

`topk(sorted=False)` may give its results in any order, but each value must stay beside its index.
So the values are put in the order of the expected indices before they are compared.
"""

import torch

from .bound import Expected, as_tensor
from .oracle import Results


def in_expected_order(values: torch.Tensor, results: Results, expected: Expected) -> torch.Tensor:
    """Return `values`, which are in the order of a call's own indices, in the expected order.

    With the call's indices `[7, 2]` and the expected `[2, 7]`, `[a, b]` becomes `[b, a]`. An index
    that is not expected, as after a tie, takes the place of one that is missing. If `expected` has
    no indices, `values` is returned as it is.
    """
    if expected.indices is None or not values.numel():
        return values
    # `paired_with` names the result with the indices, and `piece` is the slice that is judged.
    own = as_tensor(results[expected.paired_with])[expected.piece]
    own, wanted = (
        x.to(values.device).long().movedim(expected.dim, -1).contiguous()
        for x in (own, expected.indices)
    )
    ascending, order = own.sort()
    places = torch.searchsorted(ascending, wanted).clamp(max=own.shape[-1] - 1)
    is_found, sources = ascending.gather(-1, places) == wanted, order.gather(-1, places)
    unexpected_first = torch.zeros_like(own).scatter_add_(-1, sources, is_found.long()).argsort()
    stand_ins = unexpected_first.gather(-1, ((~is_found).cumsum(-1) - 1).clamp(min=0))
    return values.gather(expected.dim, sources.where(is_found, stand_ins).movedim(-1, expected.dim))

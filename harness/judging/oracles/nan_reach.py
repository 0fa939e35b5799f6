"""Where a NaN in the input may spread under another algorithm.

A recurrence carries a NaN only to later tokens. A chunked kernel multiplies the whole chunk by a
mask, and since 0 * NaN is NaN, earlier tokens get it too. That is harmless, for the sequence is
lost anyway. It is a fault only if the NaN reaches another sequence, head or row, or if the
reference ignores it altogether.
"""

from collections.abc import Sequence

import torch

from .trace import Reference

_SPREADING_STEPS = 2  # from a query to the keys that it reads, and from those to the other queries


def nan_reach(
    forward: Reference, whole: Reference, values: Sequence[torch.Tensor], input_count: int
) -> dict[str, torch.Tensor]:
    """Return, by result, a mask of the elements to which another algorithm may spread a NaN.

    They are the elements that share inputs with those that are NaN in the reference. The dict is
    empty if no input has a NaN, or if the reference cannot be differentiated to find them.

    Parameters:
        forward: The reference's forward pass, which takes the first `input_count` of `values`.
        whole: The reference of the whole call, which may include a backward pass.
        values: The call's inputs.
    """
    inputs = [x.cpu() for x in values[:input_count]]  # on a GPU, a bad index would end the process
    sources = [x for x in inputs if x.is_floating_point() and x.isnan().any()]
    # A weight is shared by all rows, so only tensors with the same rows as a source connect them.
    linked = [
        index
        for index, x in enumerate(inputs)
        if x.is_floating_point() and any(_has_rows_of(x, source) for source in sources)
    ]
    if not linked:
        return {}
    try:
        for _ in range(_SPREADING_STEPS):
            inputs = _with_nan_in_all_that_feeds_a_nan(forward, inputs, linked)
        results = whole([x.clone() for x in (*inputs, *(x.cpu() for x in values[input_count:]))])
    except (RuntimeError, ValueError, IndexError, AssertionError):  # it may have no gradient
        return {}
    return {name: x.isnan() for name, x in results.items() if torch.is_tensor(x)}


def _has_rows_of(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """Return whether `tensor` is `source`, or has the same rows: all but the last dim.

    A `source` with fewer than three dims shares its rows with no other tensor.
    """
    rows = source.shape[:-1]
    return tensor is source or (len(rows) > 1 and rows in (tensor.shape[:-1], tensor.shape))


def _with_nan_in_all_that_feeds_a_nan(
    forward: Reference, inputs: Sequence[torch.Tensor], linked: Sequence[int]
) -> list[torch.Tensor]:
    """Return the inputs, with NaN in each element on which a NaN result depends.

    Only the inputs at the indices `linked` change. A backward pass of NaN finds the elements.
    """
    leaves = {index: inputs[index].detach().requires_grad_() for index in linked}
    with torch.enable_grad():
        results = forward([leaves.get(index, x).clone() for index, x in enumerate(inputs)])
    roots = [x for x in results.values() if torch.is_tensor(x) and x.requires_grad]
    # A result over all rows, such as a mean, would connect them all.
    rows = {leaf.shape[:1] for leaf in leaves.values()}
    roots = [x for x in roots if x.shape[:1] in rows and x.isnan().any()]
    spread = list(inputs)
    if roots:
        marks = [torch.zeros_like(x).masked_fill(x.isnan(), torch.nan) for x in roots]
        gradients = torch.autograd.grad(roots, list(leaves.values()), marks, materialize_grads=True)
        for index, gradient in zip(leaves, gradients, strict=True):
            spread[index] = inputs[index].masked_fill(gradient.isnan(), torch.nan)
    return spread

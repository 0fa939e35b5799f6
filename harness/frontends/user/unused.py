"""Poisoning (filling with NaN or huge values) the elements that a reference's result ignores.

A real cache holds stale values in its unused pages and past each sequence's end. A kernel that
multiplies those by 0 gives NaN, and one that forgets a mask gives a wrong value.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...inputs.call import tensors_in
from ...judging.contract import watching_changes

# Calls the reference on these tensors.
Run = Callable[[Sequence[torch.Tensor]], Any]

_HUGE = 3e4  # fits every float dtype but float8
_FILLS = {"unused_nan": (torch.nan,), "unused_huge": (_HUGE, -_HUGE)}
DISTRIBUTIONS = tuple(_FILLS)
_MAX_ROWS_TRIED = 8  # of a block table


def poisoned(run: Run, tensors: Sequence[torch.Tensor], distribution: str) -> list[torch.Tensor]:
    """Return the tensors with NaN or huge values wherever the reference ignores those.

    The candidates are the elements whose gradient is 0. A tensor is poisoned only if the reference
    then gives exactly the same results, which rules out an element that only lost a `max`.
    """
    tensors = [tensor.contiguous() for tensor in tensors]
    try:
        tensors = _with_page_0_unused(run, tensors)
        masks, expected = _zero_gradient_masks(run, tensors), _results(run, tensors)
    except Exception:  # the call is refused, or has no gradient
        return tensors
    for index, mask in masks.items():
        fills = [tensors[index].masked_fill(mask, value) for value in _FILLS[distribution]]
        trials = ([*tensors[:index], fill, *tensors[index + 1 :]] for fill in fills)
        if all(_gives_results(run, trial, expected) for trial in trials):
            tensors[index] = fills[0]
    return tensors


def _with_page_0_unused(run: Run, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Swap page 0 of a block table into an entry that the reference ignores, if there is one.

    A masked load of a table gives 0, so a kernel that lacks a later mask reads that page. A block
    table is taken to be any matrix of distinct integers whose least is 0.
    """
    for index, table in enumerate(tensors):
        if table.dtype not in (torch.int32, torch.int64) or table.dim() != 2 or not table.numel():
            continue
        if table.min() != 0 or len(table.unique()) < table.numel() or table.shape[1] < 2:
            continue
        before, after, expected = tensors[:index], tensors[index + 1 :], _results(run, tensors)
        for row in range(min(len(table), _MAX_ROWS_TRIED)):
            changed = table.clone()
            changed[row, -1] = table[row, 0]
            if _gives_results(run, [*before, changed, *after], expected):
                swapped = table.masked_fill(table == 0, table[row, -1])
                swapped[row, -1] = 0
                return [*before, swapped, *after]
    return tensors


def _results(run: Run, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return a call's new results, and what it has written into its arguments."""
    copies = [tensor.clone() for tensor in tensors]
    with torch.random.fork_rng(devices=[]), watching_changes(copies) as changed:
        torch.default_generator.manual_seed(0)
        returned = tensors_in(run(copies))
    results = [result for result in returned if not any(result is copy for copy in copies)]
    for index in changed:  # an element that the call has left as it was is no result
        copy, before = copies[index], tensors[index]
        is_kept = (copy == before) | (copy.isnan() & before.isnan())
        results.append(copy.masked_fill(is_kept, 0))
    return results


def _gives_results(run: Run, tensors: Sequence[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    """Return whether the reference takes these tensors, and gives exactly the expected results."""
    try:
        results = _results(run, tensors)
    except Exception:  # a reference may also refuse them with an `assert`
        return False
    return len(results) == len(expected) and all(map(torch.equal, results, expected))


def _zero_gradient_masks(run: Run, tensors: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Return a mask of the elements with no gradient, for each float tensor that has some."""
    leaves = {
        index: tensor.detach().requires_grad_()
        for index, tensor in enumerate(tensors)
        if tensor.is_floating_point() and tensor.itemsize > 1
    }
    with torch.enable_grad():
        results = _results(run, [leaves.get(index, tensor) for index, tensor in enumerate(tensors)])
    outputs = [result for result in results if result.requires_grad]
    if not outputs:
        return {}
    generator = torch.Generator().manual_seed(0)
    weights = [(torch.rand(output.shape, generator=generator) + 1).to(output) for output in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), weights, materialize_grads=True)
    masks = {index: gradient == 0 for index, gradient in zip(leaves, gradients, strict=True)}
    # A tensor with no gradient at all may be detached, or passed only for the kernel's sake.
    return {index: mask for index, mask in masks.items() if mask.any() and not mask.all()}

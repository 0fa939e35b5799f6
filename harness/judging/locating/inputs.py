"""Finding the lines behind inputs that a wrong element leaves out, or wrongly uses."""

import collections
import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from ...model.case import GRADIENT
from ..problem import CPU
from .accesses import MOST_ELEMENTS, Access, addresses_of
from .evidence import Clue, Clues, TapeEvidence
from .memory import mask_and_offset
from .rerun import Rerun


def _why_missed(evidence: TapeEvidence, loads: Sequence[Access], missed: np.ndarray) -> Clues:
    """Yield the mask, the loop or the load that keeps `loads` from the `missed` addresses."""
    elements = loads[0].element(missed[0])
    if missed.size > 1:
        elements += f" and {missed.size - 1:,} more"
    if masked := next((x for x in loads if (~x.active & (x.addresses == missed[0])).any()), None):
        for line in masked.mask_lines(masked.addresses == missed[0], False):
            yield Clue(line, f"this mask leaves out {elements}")
    else:
        for line in evidence.loops_around(loads[0].line):
            yield Clue(line, f"this loop may be why no load reaches {elements}")
    yield Clue(loads[0].line, f"this load leaves out {elements}")


def never_loaded(evidence: TapeEvidence) -> Clues:
    """Yield the lines behind elements of an argument that a load skips in every program."""
    by_line = collections.defaultdict(list)
    for load in evidence.loads:
        name, tensor = load.argument
        if torch.is_tensor(tensor) and tensor.numel() <= MOST_ELEMENTS:
            by_line[load.operation.launch, name, load.line].append(load)
    for loads in by_line.values():
        tensor = loads[0].argument[1]
        reached = np.concatenate([load.addresses[load.active] for load in loads])
        missed = np.setdiff1d(addresses_of(tensor), reached)
        if 0 < 2 * missed.size <= tensor.numel() + 1:  # a load that skips more means to do so
            yield from _why_missed(evidence, loads, missed)


def _reference_dependencies(rerun: Rerun) -> list[tuple[torch.Tensor, np.ndarray]]:
    """Return each float input, with a mask of the elements that the wrong element depends on.

    The mask is where the reference's gradient is not zero.
    """
    problem, wrong = rerun.problem, rerun.wrong
    with contextlib.suppress(Exception), torch.enable_grad():  # it may have no gradient
        values = problem.tensors(CPU, "contiguous")
        leaves = {
            index: x.requires_grad_() for index, x in enumerate(values) if x.is_floating_point()
        }
        result = problem.reference([x.clone() for x in values])[wrong.result]
        element = result.reshape(-1)[wrong.indices[0]]
        gradients = torch.autograd.grad(element, list(leaves.values()), allow_unused=True)
        return [
            (rerun.caller.tensors[index], (gradient.nan_to_num() != 0).numpy())
            for index, gradient in zip(leaves, gradients, strict=True)
            if gradient is not None
        ]
    return []


def against_the_reference(evidence: TapeEvidence, rerun: Rerun) -> Clues:
    """Yield the loads that use other inputs for the wrong element than the reference does.

    If only one element has a gradient, as in a maximum, the others are rightly loaded too.
    """
    if not evidence.is_of_one_element or rerun.problem.case.scenario == GRADIENT:
        return
    for tensor, is_needed in _reference_dependencies(rerun):
        addresses = addresses_of(tensor)
        reaching = [
            (load, lanes)
            for load in evidence.loads
            if (lanes := evidence.used(load) & load.active).any()
            and (lanes := lanes & np.isin(load.addresses, addresses)).any()
        ]
        if not reaching:
            continue
        used = np.concatenate([load.addresses[lanes] for load, lanes in reaching])
        missed = np.setdiff1d(addresses[is_needed], used)
        if not missed.size and is_needed.sum() <= 1:
            continue
        for load, lanes in reaching:
            if (needless := lanes & ~np.isin(load.addresses, addresses[is_needed])).any():
                remark = "on which the wrong element does not seem to depend in the reference"
                yield Clue(load.line, f"{load.describe(needless)}, {remark}")
                yield from mask_and_offset(load, needless)
                break
        if missed.size:
            yield from _why_missed(evidence, [load for load, _ in reaching], missed)

"""The lines behind inputs that a wrong element leaves out, or uses besides its own."""

import collections
import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from ...model.case import GRADIENT
from ..problem import CPU
from .accesses import Access, addresses_of
from .attempt import Attempt
from .evidence import Clue, Clues, Evidence
from .memory import behind

_MOST_ELEMENTS = 2**22


def _missed(evidence: Evidence, loads: Sequence[Access], missed: np.ndarray) -> Clues:
    said = loads[0].element(missed[0]) + (
        f" and {missed.size - 1:,} more" if missed.size > 1 else ""
    )
    if masked := next((x for x in loads if (~x.active & (x.addresses == missed[0])).any()), None):
        for line in masked.mask_lines(masked.addresses == missed[0], False):
            yield Clue(line, f"this mask leaves out {said}")
    else:
        for line in evidence.loops_round(loads[0].at):
            yield Clue(line, f"this loop may be why no load reaches {said}")
    yield Clue(loads[0].at, f"this load leaves out {said}")


def never_loaded(evidence: Evidence) -> Clues:
    """Elements of an argument that a load passes over in every program."""
    by_line = collections.defaultdict(list)
    for load in evidence.loads:
        name, tensor = load.argument
        if torch.is_tensor(tensor) and tensor.numel() <= _MOST_ELEMENTS:
            by_line[load.operation.launch, name, load.at].append(load)
    for loads in by_line.values():
        tensor = loads[0].argument[1]
        reached = np.concatenate([load.addresses[load.active] for load in loads])
        missed = np.setdiff1d(addresses_of(tensor), reached)
        if 0 < 2 * missed.size <= tensor.numel() + 1:  # else it is meant to pick a few
            yield from _missed(evidence, loads, missed)


def _slopes(attempt: Attempt) -> list[tuple[torch.Tensor, np.ndarray]]:
    """Each float input, and which of its elements the reference's wrong element depends on."""
    problem, wrong = attempt.problem, attempt.wrong
    with contextlib.suppress(Exception), torch.enable_grad():  # it may have no gradient
        values = problem.tensors(CPU, "contiguous")
        leaves = {at: x.requires_grad_() for at, x in enumerate(values) if x.is_floating_point()}
        result = problem.reference([x.clone() for x in values])[wrong.result]
        element = result.reshape(-1)[wrong.indices[0]]
        slopes = torch.autograd.grad(element, list(leaves.values()), allow_unused=True)
        return [
            (attempt.trial.tensors[at], (slope.nan_to_num() != 0).numpy())
            for at, slope in zip(leaves, slopes, strict=True)
            if slope is not None
        ]
    return []


def against_the_reference(evidence: Evidence, attempt: Attempt) -> Clues:
    """What the wrong element was made from, beside what the reference's gradient says.

    Where one element alone has a slope, as in a maximum, the others are rightly used too.
    """
    if not evidence.is_of_one_element or attempt.problem.case.scenario == GRADIENT:
        return
    for tensor, counts in _slopes(attempt):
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
        missed = np.setdiff1d(addresses[counts], used)
        for load, lanes in reaching if missed.size or counts.sum() > 1 else ():
            if (besides := lanes & ~np.isin(load.addresses, addresses[counts])).any():
                said = "on which the wrong element does not seem to depend in the reference"
                yield Clue(load.at, f"{load.told(besides)}, {said}")
                yield from behind(load, besides)
                break
        if missed.size:
            yield from _missed(evidence, [load for load, _ in reaching], missed)

"""Cutting a large call into parts whose shadows fit in memory: by batch, by head, or by row."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...judging.gradient_problem import GradientProblem
from ...judging.oracles.bound import as_tensor
from ...judging.oracles.shadow import Part
from ...judging.problem import META, Problem
from ...model.faults import NO_ROOM, Obstacle, not_checked
from .cost import count_on_meta

PART = {True: 2**25, False: 2**22}  # elements of the largest tensor: on a card, and on the host
BYTES_AN_ELEMENT = 128


@dataclass(frozen=True)
class _Cut:
    """A size along which the call falls into independent calls."""

    count: int
    inputs: Mapping[int, int]  # the dim of each tensor that has it
    results: Mapping[str, int]


def _sliced(tensor: Any, cuts: list[tuple[int, int, range]]) -> tuple[slice, ...]:
    """`cuts` has a dim, the count of the size along it, and the part of that size."""
    index = [slice(None)] * len(tensor.shape)
    for dim, count, part in cuts:
        unit = tensor.shape[dim] // count
        index[dim] = slice(part.start * unit, part.stop * unit)
    return tuple(index)


def _result_dims(small: Problem, count: int, inputs: dict[int, int]) -> dict[str, int] | None:
    """Tried on a miniature: a slice of the inputs must give that slice of every result."""
    part, dims = range(count // 2, count), {}
    whole_values = [x.cpu() for x in small.values]  # on a card, a bad index would end the process
    values = [
        x[_sliced(x, [(inputs[at], count, part)])] if at in inputs else x
        for at, x in enumerate(whole_values)
    ]
    with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
        whole, cut = (small.reference([x.clone() for x in side]) for side in (whole_values, values))
        for name in small.forms:
            a, b = as_tensor(whole[name]).double(), as_tensor(cut[name]).double()
            (dim,) = (dim for dim in range(a.dim()) if a.shape[dim] != b.shape[dim])
            a = a[_sliced(a, [(dim, count, part)])]
            if a.shape != b.shape or (a - b).norm() > 1e-3 * a.norm() or a.isnan().any():
                return None
            dims[name] = dim
        return dims
    return None


def _cuts(problem: Problem) -> Iterator[_Cut]:
    calls: Any = problem.spec.inputs
    dtype = "float32" if "float32" in calls.dtypes else problem.case.dtype
    plain = calls.miniature(problem.case).replace(dtype=dtype, layouts=(), values="normal")
    small = problem.replace(**vars(plain))
    for axis, inputs in enumerate(calls.outer_dims(problem.case)):
        count, few = problem.case.shape[axis], plain.shape[axis]
        if not inputs or few < 2 or small.contract.raises:
            continue
        if isinstance(small, GradientProblem):
            if (forward := _result_dims(small.forward, few, inputs)) is None:
                continue
            inputs = inputs | {at: forward[name] for name, at in small.upstream}
        if (results := _result_dims(small, few, inputs)) is not None:
            yield _Cut(count, inputs, results)


def parts_of(problem: Problem) -> Iterator[Part]:
    adapter, work = problem.adapter, problem.spec.inputs.work(problem.case)
    most = PART[adapter.reference_device.type != "cpu"]
    count = work > most and count_on_meta(lambda: problem.reference(problem.tensors(META)))
    peak = count.peak if count else problem.elements
    chosen = []
    for cut in _cuts(problem) if peak > most else ():
        if peak > most:
            step = max(1, cut.count * most // peak)
            chosen.append(
                (cut, [range(a, min(a + step, cut.count)) for a in range(0, cut.count, step)])
            )
            peak = math.ceil(peak * step / cut.count)
    if peak > most and (needed := BYTES_AN_ELEMENT * peak) > adapter.free_bytes():
        raise not_checked(
            f"{NO_ROOM}: the reference's shadows need {needed / 1e9:.0f} GB", Obstacle.MEMORY
        )
    for ranges in itertools.product(*(parts for _, parts in chosen)):
        taken = list(zip((cut for cut, _ in chosen), ranges, strict=True))
        values = [
            x[_sliced(x, [(cut.inputs[at], cut.count, r) for cut, r in taken if at in cut.inputs])]
            for at, x in enumerate(problem.values)
        ]
        slices = {
            name: _sliced(
                torch.empty(form.shape, device=META),
                [(c.results[name], c.count, r) for c, r in taken],
            )
            for name, form in problem.forms.items()
            if taken
        }
        yield Part(values, slices)

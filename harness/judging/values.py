"""A result's values against the reference, and what the pattern of its errors suggests."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..cases.pieces import whole_rows
from ..model.case import Case
from ..model.faults import Fault
from ..oracles.bound import allowance, error_ratios
from ..specs.rows.row_spec import Spec
from .calls import Subject
from .contract import shape_fault
from .guards import holds


@dataclass(frozen=True)
class Due:
    """The reference for one piece of a result."""

    piece: tuple[slice, ...]
    values: torch.Tensor
    allowed: torch.Tensor


@dataclass
class Tally:
    """The comparison of one result, gathered piece by piece."""

    ratio: float = 0.0
    abs_error: float = 0.0
    faults: dict[str, Fault] = field(default_factory=dict)


def dues(
    subject: Subject, case: Case, inputs: Sequence[torch.Tensor], dtype: torch.dtype
) -> Iterator[Due]:
    spec, device = subject.spec, subject.adapter.reference_device
    known_shape = spec.out_shape(case)
    if known_shape is not None and not math.prod(known_shape):
        return
    for piece in [()] if known_shape is None else whole_rows(case.shape, spec.dims(case)):
        expected = spec.expect(case, *(tensor[piece].to(device) for tensor in inputs))
        allowed = allowance(expected.values, expected.slack, dtype) * subject.bound_scale
        if expected.exact is not None and subject.bound_scale <= 1:
            allowed = torch.where(expected.exact, expected.slack, allowed)
        yield Due(piece, expected.values, allowed.expand(expected.values.shape))


def compare(
    subject: Subject,
    case: Case,
    inputs: Sequence[torch.Tensor],
    results: Sequence[Any],
    dtype: torch.dtype,
    fresh_byte: int | None = None,
) -> list[Tally]:
    """Judge several results of one case, working the reference out once."""
    spec, tallies = subject.spec, [Tally() for _ in results]
    shape = spec.out_shape(case)
    key = (case, dtype, subject.bound_scale)
    pieces = subject.remembered(key, lambda: dues(subject, case, inputs, dtype))
    if shape is None:
        pieces = list(pieces)
        shape = tuple(pieces[0].values.shape)
    sound = []
    for tally, result in zip(tallies, results, strict=True):
        if fault := shape_fault(result, shape, subject.adapter.device):
            tally.faults[fault.kind], tally.ratio = fault, math.inf
        else:
            sound.append((tally, result.detach()))
    for due in pieces if sound else ():
        for tally, result in sound:
            got = _with_dims_kept(spec, case, result)[due.piece].to(due.values.device)
            _add(tally, spec, case, got.reshape(due.values.shape), due, fresh_byte)
    return tallies


def _with_dims_kept(spec: Spec, case: Case, result: torch.Tensor) -> torch.Tensor:
    return result.reshape(spec.out_shape(case.replace(keepdim=True))) if spec.reduces else result


def _add(
    tally: Tally, spec: Spec, case: Case, got: torch.Tensor, due: Due, fresh_byte: int | None
) -> None:
    if not got.numel():
        return
    ratios = error_ratios(got, due.values, due.allowed)
    errors = (got.double() - due.values).abs().nan_to_num(0.0, 0.0)
    worst = ratios.max().item()
    tally.ratio = max(tally.ratio, worst)
    tally.abs_error = max(tally.abs_error, errors.max().item())
    if worst <= 1:
        return
    wrong = ratios > 1
    kind, shown = "wrong_value", wrong
    if fresh_byte is not None and (unwritten := wrong & holds(got, fresh_byte)).any():
        kind, shown = "unwritten", unwritten
    elif (special := wrong & ~(got.isfinite() & due.values.isfinite())).any():
        kind, shown = "non_finite", special
    if not tally.faults:
        tally.faults[kind] = _explain(kind, spec, case, got, due, ratios.masked_fill(~shown, 0))


def _explain(
    kind: str, spec: Spec, case: Case, got: torch.Tensor, due: Due, ratios: torch.Tensor
) -> Fault:
    at = int(ratios.reshape(-1).argmax())
    value, ref, allowed = (t.reshape(-1)[at].item() for t in (got, due.values, due.allowed))
    start = [part.start or 0 for part in due.piece] + [0] * got.dim()
    index = [at // math.prod(got.shape[d + 1 :]) % n + start[d] for d, n in enumerate(got.shape)]
    if spec.reduces and not case.arg("keepdim"):
        index = [
            i for d, i in enumerate(index) if d not in spec.dims(case) and spec.out_shape(case)
        ]
    wrong = ratios > 1
    count = f"{int(wrong.sum())} of {wrong.numel()} wrong" if wrong.numel() > 1 else ""
    came = "memory that was never written" if kind == "unwritten" else _number(value)
    came += (f" at {index}" if index else "") + (f" ({count})" if count else "")
    margin = f" +- {allowed:.2g}" if math.isfinite(ref) and allowed > 1e-30 else ""
    return Fault(kind, came, _number(ref) + margin, _pattern(spec, case, wrong, start))


def _number(value: float) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _pattern(spec: Spec, case: Case, wrong: torch.Tensor, start: list[int]) -> str:
    """Where the errors begin, if all that comes before some index is right."""
    for dim in reversed(range(wrong.dim())):
        along = wrong.movedim(dim, 0).reshape(wrong.shape[dim], -1).any(1)
        first = int(along.byte().argmax())
        if first + start[dim] and along[first:].float().mean() > 0.9:
            name = "column" if dim in spec.dims(case) else "row"
            where = f" of dim {dim}" if wrong.dim() > 2 else ""
            return f"wrong from {name} {first + start[dim]}{where} on"
    return ""

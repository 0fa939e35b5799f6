"""The verdict on one case."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..cases.layouts import place, span_of
from ..cases.pieces import PIECE
from ..model.case import FLOATS, HUGE, OTHER_DEVICE, STREAMS, Case
from ..model.faults import (
    NO_ROOM,
    NOT_CHECKED,
    PASS,
    RACE_HINT,
    CaseEndedError,
    Fault,
    Outcome,
    failed,
    outcome_of,
)
from ..vendors.adapters import Card
from . import guards, streams
from .calls import ImplementationError, Subject, call, describe
from .contract import Contract, contract_of, form_faults
from .guards import Guarded, Poison, bits_of
from .sampling import judge_sampling
from .values import Tally, compare

_INTERPRETER_SECOND_CALL = 2**15  # larger cases are called once there, to save time
_IN_STEP = 4


def judge(subject: Subject, case: Case) -> Outcome:
    adapter = subject.adapter
    try:
        if span_of(case) >= HUGE // 16 and (reason := too_large(subject, case)):
            return Outcome(NOT_CHECKED, reason=reason)
        contract = contract_of(subject.spec, case)
        if contract.dtype is None:
            return _judge_refusal(subject, case, contract)
        if case.scenario in (STREAMS, OTHER_DEVICE):
            assert isinstance(adapter, Card)
            scenario = (
                streams.judge_streams if case.scenario == STREAMS else streams.judge_other_device
            )
            outcome = scenario(subject, adapter, case, contract.dtype)
            if outcome.faults and not outcome.fault("stream"):  # it is wrong in a plain call too
                plain = judge(subject, case.replace(scenario=""))
                return plain if plain.faults else outcome
            return outcome
        if subject.spec.random:
            return judge_sampling(subject, case)
        return _judge_values(subject, case, contract.dtype)
    except CaseEndedError as ended:
        return ended.outcome


def too_large(subject: Subject, case: Case) -> str:
    """Why the case does not fit the device's free memory, or nothing."""
    subject.adapter.release_memory()
    # Each input twice, the output, and one more for a copy that the implementation may make.
    tensors = 2 * len(subject.spec.tensors) + 2
    needed = tensors * span_of(case) * getattr(torch, case.dtype).itemsize
    # The reference is worked out in float64, on whole rows.
    whole = subject.spec.out_shape(case) is None
    row = case.numel if whole else 0 if subject.spec.in_any_pieces else subject.spec.length(case)
    needed += 128 * min(max(row, PIECE), case.numel)
    free = subject.adapter.free_bytes()
    reason = f"{NO_ROOM}: needs {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free"
    return reason if needed > free else ""


def _guard(subject: Subject, case: Case, values: Sequence[torch.Tensor]) -> list[Guarded]:
    device, byte = subject.adapter.device, guards.NAN.around
    places = (place(tensor.shape, case.layout(i)) for i, tensor in enumerate(values))
    return [Guarded(where, v.dtype, device, byte) for where, v in zip(places, values, strict=True)]


def _load(inputs: Sequence[Guarded], values: Sequence[torch.Tensor], around: int) -> None:
    for guarded, tensor in zip(inputs, values, strict=True):
        guarded.load(tensor, around)


def _judge_refusal(subject: Subject, case: Case, contract: Contract) -> Outcome:
    assert contract.raises
    values = subject.inputs(case)
    inputs = _guard(subject, case, values)
    _load(inputs, values, guards.NAN.around)
    try:
        result = call(subject, case, inputs, guards.NAN).result
    except ImplementationError as raised:
        if isinstance(raised.error, contract.raises):
            return Outcome(PASS)
        return failed("wrong_exception", describe(raised.error), contract.raises.__name__)
    is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
    if contract.no_kernel and is_float and not subject.spec.random and case.dtype not in FLOATS:
        floats = [tensor.float() for tensor in values]
        (tally,) = compare(subject, case.replace(dtype="float32"), floats, [result], result.dtype)
        if not tally.faults:
            return Outcome(PASS)
    return failed("no_exception", "a result", contract.raises.__name__)


def rounds(subject: Subject, case: Case) -> list[tuple[Case, Poison]]:
    """A second call has the same addresses, but other values and other poison.

    It shows a cached result, and an autotuner whose trials filled in for the winner.
    """
    limit = HUGE // 4 if subject.adapter.on_card else _INTERPRETER_SECOND_CALL
    both = [(case, guards.NAN), (case.replace(seed=case.seed + 1), guards.HUGE)]
    return both if case.numel <= limit else both[:1]


def _judge_values(subject: Subject, case: Case, dtype: torch.dtype) -> Outcome:
    spec, faults, tallies, dispatches = subject.spec, list[Fault](), list[Tally](), set[str]()
    inputs: list[Guarded] = []
    earlier: tuple[torch.Tensor, torch.Tensor] | None = None
    aten_ratios: list[float] = []
    schedule = rounds(subject, case)
    for each, poison in schedule:
        values = subject.inputs(each)
        inputs = inputs or _guard(subject, case, values)
        _load(inputs, values, poison.around)
        called = call(subject, each, inputs, poison)
        dispatches |= called.dispatches
        faults += [*called.faults, *_changed(spec.tensors, inputs, values)]
        if earlier and not torch.equal(bits_of(earlier[0]), bits_of(earlier[1])):
            faults.append(_reuse(spec.tensors, inputs, earlier[0]))

        results = [called.result, *_aten_result(subject, each, values)]
        tally, *atens = compare(subject, each, values, results, dtype, poison.fresh)
        aten_ratios += [aten.ratio for aten in atens]
        for fault in tally.faults.values():
            fault = _cause_of(fault, subject, each, inputs, values)
            later = tallies and fault.kind in ("wrong_value", "non_finite", "unwritten")
            hints = [fault.hint, "the call before it, with other values, was right" * bool(later)]
            hints += [RACE_HINT * called.raced]
            hints += ["aten is outside the bound here too" for aten in atens if aten.faults]
            faults.append(dataclasses.replace(fault, hint="; ".join(filter(None, hints))))
        tallies.append(tally)
        if "wrong_shape" not in tally.faults:
            faults += form_faults(spec, called.result, dtype)
        if tally.faults or len(schedule) == 1:
            break
        earlier = (called.result.detach(), called.result.detach().clone())
    return outcome_of(
        faults,
        error_ratio=max(tally.ratio for tally in tallies),
        max_abs_error=max(tally.abs_error for tally in tallies),
        aten_error_ratio=max(aten_ratios, default=None),
        dispatches=tuple(sorted(dispatches)),
    )


def _changed(
    names: Sequence[str], inputs: Sequence[Guarded], values: Sequence[torch.Tensor]
) -> Iterator[Fault]:
    for name, guarded, before in zip(names, inputs, values, strict=True):
        now, tensor = guarded.view(), guarded.tensor
        reshaped = (tensor.shape, tensor.stride()) != (now.shape, now.stride())
        if reshaped or not torch.equal(bits_of(now), bits_of(before).to(now.device)):
            yield Fault("input_changed", f"{name} differs after the call", "unchanged inputs")


def _reuse(names: Sequence[str], inputs: Sequence[Guarded], result: torch.Tensor) -> Fault:
    came = "the first call's result changed in the second"
    for name, guarded in zip(names, inputs, strict=True):
        if 0 <= result.data_ptr() - guarded.memory.data_ptr() < len(guarded.memory):
            came = f"the result is a view of {name}, and changes with it"
    return Fault("output_reused", came, "memory of its own")


def _aten_result(subject: Subject, case: Case, values: Sequence[torch.Tensor]) -> list[Any]:
    """aten's own result, to report its error beside the implementation's."""
    if case.numel < HUGE // 4:
        tensors = [tensor.to(subject.adapter.device) for tensor in values]
        args, kwargs = subject.spec.call_args(case, tensors)
        with contextlib.suppress(RuntimeError):  # this back end may have no kernel
            return [subject.spec.aten(*args, **kwargs)]
    return []


def _cause_of(
    fault: Fault, subject: Subject, case: Case, inputs: Sequence[Guarded], values: Any
) -> Fault:
    """A wrong result that changes with the poison has read that poison."""
    if fault.kind not in ("wrong_value", "non_finite") or case.numel >= HUGE // 4:
        return fault

    def result_with(around: int, masked: int) -> torch.Tensor:
        _load(inputs, values, around)
        return bits_of(call(subject, case, inputs, Poison(around, masked, 0)).result.clone())

    plain = result_with(0, 0)
    suspects = [("stray_read", 1, 0)] + ([] if subject.adapter.on_card else [("masked_load", 0, 1)])
    for kind, around, masked in suspects:
        for byte in (guards.NAN.around, guards.HUGE.around):
            if not torch.equal(result_with(byte * around, byte * masked), plain):
                # A race changes the result too, but not in step with the poison.
                steady = all(
                    torch.equal(result_with(on * byte * around, on * byte * masked), plain) != on
                    for on in (False, True) * _IN_STEP
                )
                return dataclasses.replace(fault, kind=kind) if steady else fault
    return fault

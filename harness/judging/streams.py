"""Scenarios that only a card has: side streams, and a device that is not the current one."""

import dataclasses
from typing import Any

import torch

from ..model.case import Case
from ..model.faults import NOT_CHECKED, Fault, Outcome, outcome_of
from ..oracles.draws import judge_draws
from ..vendors.adapters import Card
from .calls import Subject, attempt
from .sampling import rate_of
from .values import compare

_HOLD_CYCLES = 60_000_000  # some 30 ms: the host queues every call before the first one starts
_CALLS = 6


def _wrong(
    subject: Subject, case: Case, inputs: Any, results: list[Any], dtype: Any
) -> list[Fault]:
    if subject.spec.random:
        return [Fault(*found) for result in results for found in judge_draws(result, rate_of(case))]
    tallies = compare(subject, case, inputs, results, dtype)
    return [fault for tally in tallies for fault in tally.faults.values()]


def _call(subject: Subject, case: Case, tensors: list[torch.Tensor]) -> Any:
    args, kwargs = subject.spec.call_args(case, tensors)
    return subject.function(*args, **kwargs)


def judge_streams(subject: Subject, card: Card, case: Case, dtype: torch.dtype) -> Outcome:
    """Two held streams each write their inputs and then call.

    Work sent to another stream runs early, on inputs not yet written; scratch that the two share
    mixes their results.
    """
    cases = [case, case.replace(seed=case.seed + 1)]
    inputs = [subject.spec.inputs(each, card.device) for each in cases]
    with attempt(subject):
        alone = _call(subject, case, [tensor.clone() for tensor in inputs[0]])
    if faults := _wrong(subject, case, inputs[0], [alone], dtype):
        return outcome_of(faults)

    streams = [card.module.Stream() for _ in cases]
    for _ in range(2):  # the first time, allocating on a new stream may wait for the device
        blanks = [[[t.new_zeros(t.shape) for t in side] for _ in range(_CALLS)] for side in inputs]
        results: list[list[Any]] = [[], []]
        card.synchronize()
        with attempt(subject):
            with card.module.stream(streams[0]):
                card.hold(_HOLD_CYCLES)
            streams[1].wait_stream(streams[0])
            for turn in range(_CALLS):
                for side, stream in enumerate(streams):
                    with card.module.stream(stream):
                        pairs = zip(blanks[side][turn], inputs[side], strict=True)
                        tensors = [blank.copy_(values) for blank, values in pairs]
                        results[side].append(_call(subject, case, tensors))
        for side, each in enumerate(cases):
            faults += _wrong(subject, each, inputs[side], results[side], dtype)
    hint = "right on the default stream: it launches there, or shares scratch between streams"
    return outcome_of(dataclasses.replace(fault, kind="stream", hint=hint) for fault in faults)


def judge_other_device(subject: Subject, card: Card, case: Case, dtype: torch.dtype) -> Outcome:
    count = card.module.device_count()
    if count < 2:
        return Outcome(NOT_CHECKED, reason="needs two cards")
    other = (card.module.current_device() + 1) % count
    inputs = subject.spec.inputs(case, torch.device(card.device.type, other))
    tensors = [tensor.new_zeros(tensor.shape) for tensor in inputs]
    with attempt(subject):
        with card.module.device(other):
            card.hold(_HOLD_CYCLES)
            for tensor, values in zip(tensors, inputs, strict=True):
                tensor.copy_(values)
        result = _call(subject, case, tensors)
        card.module.synchronize(other)
    hint = "the tensors are on a card that is not the current one"
    faults = _wrong(subject, case, inputs, [result], dtype)
    return outcome_of(dataclasses.replace(fault, kind="stream", hint=hint) for fault in faults)

"""Scenarios that only a card has: side streams, and a device that is not the current one."""

import torch

from ...devices.vendors.adapters import Gpu
from ...model.faults import Kind, Obstacle, Outcome, harness_work, outcome_of, skipped
from ..oracles.oracle import Results
from ..problem import Problem
from .calls import Subject, attempt
from .values import check

_HOLD_CYCLES = 60_000_000  # some 30 ms: the host queues every call before the first one starts
_CALLS = 6


def _call(subject: Subject, problem: Problem, tensors: list[torch.Tensor]) -> Results:
    return problem.results(problem.bind(subject.function, tensors)(), tensors)


def _copied(results: Results) -> Results:
    """Read the results on the current stream at once, as a caller would."""
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in results.items()}


def judge_streams(subject: Subject, card: Gpu, problem: Problem) -> Outcome:
    """Two held streams each write their inputs and then call.

    Work sent to another stream runs early, on inputs not yet written; scratch that the two share
    mixes their results.
    """
    problems = [problem, problem.reseeded]
    inputs = [each.tensors(card.device) for each in problems]
    with attempt(subject):
        alone = _call(subject, problem, [tensor.clone() for tensor in inputs[0]])
    if faults := check(subject, problem, [alone]):
        return outcome_of(faults)

    with harness_work("use side streams"):
        streams = [card.module.Stream() for _ in problems]
    for _ in range(2):  # the first time, allocating on a new stream may wait for the device
        blanks = [[[t.new_zeros(t.shape) for t in side] for _ in range(_CALLS)] for side in inputs]
        results: list[list[Results]] = [[], []]
        card.synchronize()
        with attempt(subject):
            with harness_work("use side streams"):
                with card.module.stream(streams[0]):
                    card.hold(_HOLD_CYCLES)
                streams[1].wait_stream(streams[0])
            for turn in range(_CALLS):
                for side, stream in enumerate(streams):
                    with card.module.stream(stream):
                        pairs = zip(blanks[side][turn], inputs[side], strict=True)
                        with harness_work("use side streams"):
                            tensors = [blank.copy_(values) for blank, values in pairs]
                        results[side].append(_copied(_call(subject, problem, tensors)))
        for side, each in enumerate(problems):
            faults += check(subject, each, results[side])
    hint = "right on the default stream: it uses another than its caller's, or shares its scratch"
    return outcome_of(fault.replace(kind=Kind.STREAM, hint=hint) for fault in faults)


def judge_other_device(subject: Subject, card: Gpu, problem: Problem) -> Outcome:
    count = card.module.device_count()
    if count < 2:
        return skipped(Obstacle.NO_GPU, "needs two GPUs")
    other = (card.module.current_device() + 1) % count
    inputs = problem.tensors(torch.device(card.device.type, other))
    tensors = [tensor.new_zeros(tensor.shape) for tensor in inputs]
    with attempt(subject):
        with harness_work("use a second card"), card.module.device(other):
            card.hold(_HOLD_CYCLES)
            for tensor, values in zip(tensors, inputs, strict=True):
                tensor.copy_(values)
        result = _call(subject, problem, tensors)
        card.module.synchronize(other)
    hint = "the tensors are on a card that is not the current one"
    faults = check(subject, problem, [result])
    return outcome_of(fault.replace(kind=Kind.STREAM, hint=hint) for fault in faults)

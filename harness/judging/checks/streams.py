"""The checks that need a GPU: side streams, and a device that is not the current one.

The `Subject` is the function under test, and a `Problem` is one test case with its input tensors.
To hold a stream is to queue a delay on it, so that the work behind the delay starts late.
"""

import torch

from ...devices.vendors.adapters import Gpu
from ...model.faults import Kind, Obstacle, Outcome, harness_work, outcome_of, skipped
from ..oracles.oracle import Results
from ..problem import Problem
from .calls import Subject, attempt
from .values import unguarded_faults

_CALLS_PER_STREAM = 6


def _call(subject: Subject, problem: Problem, tensors: list[torch.Tensor]) -> Results:
    """Call the function on `tensors`, and return its results by name."""
    return problem.results(problem.bind(subject.function, tensors)(), tensors)


def _copied(results: Results) -> Results:
    """Copy the results on the current stream at once, as a caller would read them."""
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in results.items()}


def judge_streams(subject: Subject, gpu: Gpu, problem: Problem) -> Outcome:
    """Call the function on two held streams, each of which first writes the inputs.

    Work that is sent to another stream then runs early, on inputs that are not yet written. Scratch
    memory that the two calls share mixes up their results.
    """
    problems = [problem, problem.reseeded]
    inputs = [stream_problem.tensors(gpu.device) for stream_problem in problems]
    with attempt(subject):
        alone = _call(subject, problem, [tensor.clone() for tensor in inputs[0]])
    if faults := unguarded_faults(subject, problem, [alone]):
        return outcome_of(faults)

    with harness_work("use side streams"):
        streams = [gpu.module.Stream() for _ in problems]
    for _ in range(2):  # the first time, allocating on a new stream may wait for the device
        blanks = [
            [[t.new_zeros(t.shape) for t in side] for _ in range(_CALLS_PER_STREAM)]
            for side in inputs
        ]
        results: list[list[Results]] = [[], []]
        gpu.synchronize()
        with attempt(subject):
            with harness_work("use side streams"):
                with gpu.module.stream(streams[0]):
                    gpu.hold()
                streams[1].wait_stream(streams[0])
            for turn in range(_CALLS_PER_STREAM):
                for side, stream in enumerate(streams):
                    with gpu.module.stream(stream):
                        pairs = zip(blanks[side][turn], inputs[side], strict=True)
                        with harness_work("use side streams"):
                            tensors = [blank.copy_(values) for blank, values in pairs]
                        results[side].append(_copied(_call(subject, problems[side], tensors)))
        for side, stream_problem in enumerate(problems):
            faults += unguarded_faults(subject, stream_problem, results[side])
    hint = "it is right on the default stream, so it ignores the current one or shares its scratch"
    return outcome_of(fault.replace(kind=Kind.STREAM, hint=hint) for fault in faults)


def judge_other_device(subject: Subject, gpu: Gpu, problem: Problem) -> Outcome:
    """Call the function on tensors that lie on another GPU than the current one."""
    count = gpu.module.device_count()
    if count < 2:
        return skipped(Obstacle.NO_GPU, "needs two GPUs")
    other = (gpu.module.current_device() + 1) % count
    inputs = problem.tensors(torch.device(gpu.device.type, other))
    tensors = [tensor.new_zeros(tensor.shape) for tensor in inputs]
    with attempt(subject):
        with harness_work("use a second GPU"), gpu.module.device(other):
            gpu.hold()
            for tensor, values in zip(tensors, inputs, strict=True):
                tensor.copy_(values)
        result = _call(subject, problem, tensors)
        gpu.module.synchronize(other)
    hint = "the tensors are on a GPU that is not the current one"
    faults = unguarded_faults(subject, problem, [result])
    return outcome_of(fault.replace(kind=Kind.STREAM, hint=hint) for fault in faults)

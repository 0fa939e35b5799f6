"""The checks that need a GPU: side streams, and a device that is not the current one.

`gpu.hold()` queues a delay on the current stream, so that the work behind the delay starts late.
An exception inside `attempt` ends the case. One in `harness_work` is not blamed on the kernel.
`AllowingGrowth` lets the implementation enlarge a workspace that it kept from a guarded call.
"""

import torch

from ...devices.vendors.adapters import Gpu
from ...model.faults import Kind, Obstacle, Outcome, harness_work, outcome_of, skipped
from ..oracles.oracle import Results
from ..prepared_case import PreparedCase
from .calls import FunctionUnderTest, attempt
from .guards import AllowingGrowth
from .values import unguarded_faults

_CALLS_PER_STREAM = 6


def _call(
    under_test: FunctionUnderTest, prepared: PreparedCase, tensors: list[torch.Tensor]
) -> Results:
    """Call the function on `tensors`, and return its results by name."""
    return prepared.results(prepared.bind(under_test.function, tensors)(), tensors)


def _copied(results: Results) -> Results:
    """Copy the results on the current stream at once, as a caller would read them."""
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in results.items()}


def judge_streams(under_test: FunctionUnderTest, gpu: Gpu, prepared: PreparedCase) -> Outcome:
    """Call the function on two delayed streams, each of which first writes the inputs.

    Work that is sent to another stream then runs early, on inputs that are not yet written. Scratch
    memory that the two calls share mixes up their results, since each stream has other values.

    A call on the default stream comes first. If that is wrong, its faults are returned as they are.
    """
    prepared_cases = [prepared, prepared.reseeded]
    inputs = [stream_case.tensors(gpu.device) for stream_case in prepared_cases]
    with attempt(under_test), AllowingGrowth():
        default_stream_results = _call(
            under_test, prepared, [tensor.clone() for tensor in inputs[0]]
        )
    if faults := unguarded_faults(under_test, prepared, [default_stream_results]):
        return outcome_of(faults)

    with harness_work("use side streams"):
        streams = [gpu.module.Stream() for _ in prepared_cases]
    for _ in range(2):  # the first time, allocating on a new stream may wait for the device
        zeroed_inputs = [
            [[t.new_zeros(t.shape) for t in originals] for _ in range(_CALLS_PER_STREAM)]
            for originals in inputs
        ]
        results: list[list[Results]] = [[], []]
        gpu.synchronize()
        with attempt(under_test):
            with harness_work("use side streams"):
                with gpu.module.stream(streams[0]):
                    gpu.hold()
                streams[1].wait_stream(streams[0])
            for turn in range(_CALLS_PER_STREAM):
                for index, stream in enumerate(streams):
                    with gpu.module.stream(stream):
                        pairs = zip(zeroed_inputs[index][turn], inputs[index], strict=True)
                        with harness_work("use side streams"):
                            tensors = [blank.copy_(values) for blank, values in pairs]
                        results[index].append(
                            _copied(_call(under_test, prepared_cases[index], tensors))
                        )
        for index, stream_case in enumerate(prepared_cases):
            faults += unguarded_faults(under_test, stream_case, results[index])
    hint = "it is right on the default stream, so it ignores the current one or shares its scratch"
    return outcome_of(fault.replace(kind=Kind.STREAM, hint=hint) for fault in faults)


def judge_other_device(under_test: FunctionUnderTest, gpu: Gpu, prepared: PreparedCase) -> Outcome:
    """Call the function on tensors that lie on another GPU than the current one."""
    count = gpu.module.device_count()
    if count < 2:
        return skipped(Obstacle.NO_GPU, "needs two GPUs")
    other = (gpu.module.current_device() + 1) % count
    inputs = prepared.tensors(torch.device(gpu.device.type, other))
    tensors = [tensor.new_zeros(tensor.shape) for tensor in inputs]
    with attempt(under_test):
        with harness_work("use a second GPU"), gpu.module.device(other):
            gpu.hold()
            for tensor, values in zip(tensors, inputs, strict=True):
                tensor.copy_(values)
        with AllowingGrowth():
            result = _call(under_test, prepared, tensors)
        gpu.module.synchronize(other)
    hint = "the tensors are on a GPU that is not the current one"
    faults = unguarded_faults(under_test, prepared, [result])
    return outcome_of(fault.replace(kind=Kind.STREAM, hint=hint) for fault in faults)

"""CUDA graphs: a captured call must be right when it is replayed on other values."""

import traceback
from collections.abc import Iterator
from typing import Any

import torch

from ...devices import cuda_graphs
from ...devices.triton_internals.interpreting.kernel_trace import Line, is_users
from ...devices.vendors.adapters import Gpu
from ...inputs.bits import exact_copy
from ...inputs.call import TensorArg
from ...model.faults import Fault, Flag, Kind, Obstacle, Outcome, Status, outcome_of, skipped
from ..checks.calls import FunctionUnderTest, attempt, describe
from ..checks.guards import AllowingGrowth
from ..checks.places import place_of
from ..checks.values import unguarded_faults
from ..oracles.oracle import RandomOracle
from ..prepared_case import PreparedCase
from .plain_calls import Tensors, difference

_SEEDS = 2  # the number of other seeds whose values are replayed
# The endings of the names of input distributions that give extreme lengths or indices.
_EDGE_DISTRIBUTIONS = ("full", "shortest", "one_takes_all", "beside_tiles", "descending")
_MAX_EDGE_DISTRIBUTIONS = 3
_HINT = (
    "a plain call on these values is right, so the graph keeps something that the host worked out "
    "from the first values"
)


def _fixed_parts(prepared: PreparedCase) -> list[Any]:
    """Return what a graph cannot change: the tensors' shapes, and the other arguments."""
    return [x.shape if isinstance(x, TensorArg) else repr(x) for x in prepared.call.leaves]


def _replay_cases(prepared: PreparedCase) -> Iterator[PreparedCase]:
    """Yield the same call on other values, with other lengths and indices where it has those."""
    case, inputs = prepared.case, prepared.spec.inputs
    edges = [
        name for name in inputs.special_distributions(case) if name.endswith(_EDGE_DISTRIBUTIONS)
    ]
    cases = [case.replace(seed=case.seed + step) for step in range(1, _SEEDS + 1)]
    cases += [case.replace(values=edge) for edge in edges[:_MAX_EDGE_DISTRIBUTIONS]]
    others = [prepared.with_case(other) for other in cases if inputs.is_valid(other)]
    replayable = [
        other
        for other in others
        if _fixed_parts(other) == _fixed_parts(prepared)
        and other.result_types == prepared.result_types
    ]
    yield from replayable
    # An argument such as the longest length may depend on the integer tensors. Then only the
    # floating-point tensors get other values.
    if not replayable:
        mixed = prepared.with_case(case)
        mixed.values = [
            new if old.is_floating_point() and new.shape == old.shape else old
            for old, new in zip(prepared.values, prepared.reseeded.values, strict=True)
        ]
        yield mixed


def _only_tensors(results: Tensors) -> Tensors:
    return {name: x for name, x in results.items() if torch.is_tensor(x)}


def _not_capturable(error: BaseException) -> Outcome:
    """Return the outcome of a call whose capture raised `error`, with the user's line.

    It is a pass that is flagged `DOES_NOT_HOLD`, since a function need not be capturable.
    """
    frames = [
        (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)
    ]
    where = ""
    if frames:
        frame, number = frames[-1]
        place = place_of(Line(frame.f_code.co_filename, number, ""), "")
        where = f" at {place.file}:{place.line}, `{place.source}`"
    reason = f"it cannot be captured{where} ({describe(error)[:120]})"
    return Outcome(Status.PASS, reason=reason, flags=(Flag.DOES_NOT_HOLD,))


def judge_graph(under_test: FunctionUnderTest, prepared: PreparedCase) -> Outcome:
    """Capture the call, overwrite its inputs, replay it, and judge the results.

    A random op need only give new draws in each replay. For any other op, a wrong replay is a fault
    only if an ordinary call on the same values is right.
    """
    gpu = under_test.adapter
    if not (isinstance(gpu, Gpu) and cuda_graphs.has_graphs(gpu)):
        return skipped(Obstacle.NO_GPU, "needs a GPU that has CUDA graphs")
    # These are the graph's inputs. Below, `attempt` waits for the device after the user's code, and
    # ends the case if that code raises.
    tensors = prepared.tensors(gpu.device)
    call = prepared.bind(under_test.function, tensors)
    with attempt(under_test):
        with AllowingGrowth():  # lets it enlarge a workspace that it kept from a guarded call
            call()
        try:
            captured = cuda_graphs.capture(gpu, call)
        except Exception as error:
            return _not_capturable(error)

    def replayed(other: PreparedCase) -> Tensors:
        """Replay the graph on the input values of `other`, and return copies of the results."""
        for tensor, values in zip(tensors, other.values, strict=True):
            tensor.copy_(values)
        with attempt(under_test):
            captured.replay()
        results = prepared.results(captured.results, tensors)
        return {name: exact_copy(x) if torch.is_tensor(x) else x for name, x in results.items()}

    if isinstance(under_test.oracle(prepared), RandomOracle):
        first, second = replayed(prepared), replayed(prepared)
        if not difference(_only_tensors(first), second):
            return outcome_of([Fault(Kind.REPEATS, "each replay gives the same draws", "new ones")])
        return Outcome(Status.PASS, reason="each replay gives new draws")
    replays = 0
    for other in _replay_cases(prepared):
        replay, fresh = replayed(other), other.tensors(gpu.device)
        with attempt(under_test), AllowingGrowth():
            eager = other.results(other.bind(under_test.function, fresh)(), fresh)
        # A replay with the bits of a plain call is as right as that, and needs no oracle.
        differs = difference(_only_tensors(replay), eager)
        faults = unguarded_faults(under_test, other, [replay]) if differs else []
        if not faults:
            replays += 1
        elif not unguarded_faults(under_test, other, [eager]):
            return outcome_of(fault.with_hint(_HINT) for fault in faults)
    if not replays:
        return skipped(Obstacle.HARNESS, "a plain call is wrong on each of the replayed inputs")
    return Outcome(Status.PASS, reason=f"right in {replays} replays on other values")

"""The verdict on one case."""

import dataclasses
from collections.abc import Mapping

import torch

from ...devices.triton_internals.autotuning import watching_configs
from ...devices.triton_internals.interpreting.compiler_log import CompilerLog
from ...devices.triton_internals.interpreting.hints import Hints
from ...devices.triton_internals.precisions import watching_precisions
from ...devices.vendors.adapters import Gpu
from ...model.case import FLOATS, GRADIENT, HUGE, OTHER_DEVICE, STREAMS, Case
from ...model.errors import BrokenReferenceError
from ...model.faults import (
    NO_ROOM,
    CaseEndedError,
    ConfigUse,
    Flag,
    Kind,
    Obstacle,
    Outcome,
    Status,
    failed,
    skipped,
)
from ...model.foreign_messages import refuses_keyword
from ..contract import ResultType
from ..gradient_case import PreparedGradientCase
from ..oracles.bound import RESULT
from ..oracles.oracle import RandomOracle
from ..prepared_case import PreparedCase
from . import gradients, streams
from .calls import FunctionUnderTest, ImplementationError, describe
from .guarded_caller import GuardedCaller
from .guards import NAN
from .sampling import judge_sampling
from .values import judge_values, unguarded_faults

_BOTH_RAISE = Outcome(Status.PASS, flags=(Flag.BOTH_RAISE,))  # the function and its reference


def judge(under_test: FunctionUnderTest, case: Case) -> Outcome:
    """Call the function on one case with guarded memory, and return the verdict.

    Example:
        outcome = judge(FunctionUnderTest(spec, my_softmax, adapter_for("cuda")), case)
        outcome.status, outcome.faults
    """
    with watching_configs(case.config or under_test.default_config) as configs:
        outcome = _judge_with_hints(under_test, case)
    return with_configs(outcome, configs)


def with_configs(outcome: Outcome, configs: Mapping[ConfigUse, str]) -> Outcome:
    """Return the outcome with the autotune configs that ran, as `watching_configs` gives them."""
    if not configs:
        return outcome
    text = "; ".join(f"{use.kernel}({fields})" for use, fields in configs.items())
    faults = tuple(fault.replace(config=text) for fault in outcome.faults)
    return dataclasses.replace(outcome, faults=faults, configs=tuple(configs))


def _judge_with_hints(under_test: FunctionUnderTest, case: Case) -> Outcome:
    """Return the verdict on a case, blaming a false compiler hint if one causes the failure.

    The hints are `tl.multiple_of` and the like, which the interpreter trusts as the compiler does.
    If the case fails and a hint was false, the case is run again with hints ignored.
    """
    with Hints() as hints, CompilerLog() as compiler_log:
        outcome = _judge_once(under_test, case)
    # A pass is flagged if Triton's front end could not be asked whether some launch compiles.
    if compiler_log.missed_a_launch and outcome.status == Status.PASS and not outcome.flags:
        return dataclasses.replace(outcome, flags=(Flag.NOT_COMPILED,))
    if not (outcome.has_failed and hints.false_hint):
        return outcome
    with Hints(are_trusted=False):
        without_hints = _judge_once(under_test, case)
    return without_hints if without_hints.has_failed else failed(Kind.FALSE_HINT, hints.false_hint)


def _judge_once(under_test: FunctionUnderTest, case: Case) -> Outcome:
    """Judge a case once, and turn any exception that ends the call into a verdict.

    An exception from the function is a fault, unless the function only lacks an optional keyword
    of its reference, lacks a backward pass, or refuses a call that the contract lets it refuse.
    """
    prepared = under_test.prepared(case)
    try:
        if reason := too_large(under_test, case):
            return skipped(Obstacle.MEMORY, reason)
        return _judge_prepared(under_test, prepared)
    except ImplementationError as raised:
        for name in under_test.spec.inputs.changed_defaults(case):
            if refuses_keyword(raised.error, name):
                reason = f"the function lacks `{name}`, an optional argument of its reference"
                return Outcome(Status.UNSUPPORTED, reason=reason)
        if isinstance(prepared, PreparedGradientCase):
            return gradients.judge_failed_backward(
                under_test, prepared, raised.outcome, _judge_once, raised.error
            )
        return _BOTH_RAISE if prepared.may_raise(raised.error) else raised.outcome
    except CaseEndedError as ended:
        return ended.outcome
    except BrokenReferenceError as error:
        return Outcome(Status.ERROR, reason=str(error))


def _judge_prepared(under_test: FunctionUnderTest, prepared: PreparedCase) -> Outcome:
    """Return the verdict from the check that suits the case.

    There are checks for a call that the reference refuses, for other streams or devices, for random
    results, and for results with one right value.
    """
    case, adapter = prepared.case, under_test.adapter
    if prepared.contract.raises:
        return _judge_refusal(under_test, prepared)
    if case.scenario in (STREAMS, OTHER_DEVICE):
        assert isinstance(adapter, Gpu)
        check = streams.judge_streams if case.scenario == STREAMS else streams.judge_other_device
        with watching_precisions(under_test.precisions):
            outcome = check(under_test, adapter, prepared)
        if outcome.faults and not outcome.fault(Kind.STREAM):  # it is wrong in a plain call too
            plain = _judge_once(under_test, case.replace(scenario=""))
            return plain if plain.has_failed else outcome
        return outcome
    oracle = prepared.oracle(under_test.tolerance)
    if isinstance(oracle, RandomOracle):
        outcome = judge_sampling(under_test, prepared, oracle)
    else:
        outcome = judge_values(under_test, prepared)
    if isinstance(prepared, PreparedGradientCase) and outcome.has_failed:
        return gradients.judge_failed_backward(under_test, prepared, outcome, _judge_once)
    return outcome


def too_large(under_test: FunctionUnderTest, case: Case) -> str:
    """Return why the case does not fit in the device's free memory, or "" if it fits."""
    inputs = under_test.spec.inputs
    # The span is the size of the largest input, or of its storage if that is larger.
    if (span := inputs.span(case)) < HUGE // 16:  # in elements; so small a case always fits
        return ""
    under_test.adapter.release_memory()
    sizes = [arg.numel * getattr(torch, arg.dtype).itemsize for arg in inputs.call(case).tensors]
    # This allows for each input twice, a result, and a copy that the implementation may make.
    needed = (2 * sum(sizes) + 2 * max(sizes, default=0)) * span // max(inputs.elements(case), 1)
    needed = needed * (2 if case.scenario == GRADIENT else 1) + under_test.spec.oracle_bytes(case)
    free = under_test.adapter.free_bytes()
    reason = f"{NO_ROOM}: needs {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free"
    return reason if needed > free else ""


def _judge_refusal(under_test: FunctionUnderTest, prepared: PreparedCase) -> Outcome:
    """Return the verdict on a call for which the reference raises.

    If the op has `strict_refusals`, the function must raise the same class of exception, unless the
    reference merely lacks a kernel for the dtype. The case is skipped for any other op, and for a
    backward pass.
    """
    contract, case = prepared.contract, prepared.case
    assert contract.raises
    refused = skipped(Obstacle.REFERENCE_REFUSES, f"the reference raises {contract.message}")
    if not under_test.spec.strict_refusals or case.scenario == GRADIENT:
        return refused
    # Without a seed, what a sampler raises would depend on the cases before it.
    under_test.adapter.default_generator().manual_seed(case.seed)
    try:
        # `NAN` is the poison that fills the memory around the tensors.
        result, _ = GuardedCaller(under_test, prepared).run(NAN, prepared.values)
    except ImplementationError as raised:
        if isinstance(raised.error, contract.raises):
            return Outcome(Status.PASS, reason=refused.reason, flags=(Flag.BOTH_RAISE,))
        actual, exception = describe(raised.error), type(raised.error).__name__
        return failed(Kind.WRONG_EXCEPTION, actual, contract.raises.__name__, exception=exception)
    if contract.no_kernel and case.dtype in FLOATS:
        return refused
    # torch has no kernel for these integers, but a result that is right for floats is fine too.
    stand_in = under_test.spec.float_stand_in(case) if contract.no_kernel else None
    if stand_in and torch.is_tensor(result) and result.is_floating_point():
        float_case = PreparedCase(under_test.spec, stand_in, under_test.adapter)
        float_case.values = [tensor.float() for tensor in prepared.values]
        if not float_case.contract.raises:
            float_case.result_types = {
                RESULT: ResultType(float_case.result_types[RESULT].shape, result.dtype)
            }
            if not unguarded_faults(under_test, float_case, [{RESULT: result}]):
                return Outcome(Status.PASS)
    return failed(Kind.NO_EXCEPTION, "a result", contract.raises.__name__)

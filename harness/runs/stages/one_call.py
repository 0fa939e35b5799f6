"""Judging one real call in this process, for `harness.assert_matches`. It starts no worker.

The call becomes the only case of an op that is made for it, and is then judged like any other.
"""

import contextlib
import dataclasses
import functools
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from ...frontends.captured.call import call_in_memory
from ...frontends.captured.function import CapturedFunction
from ...frontends.captured.inputs import CapturedInputs
from ...frontends.user import modules
from ...frontends.user.example import parameters_of
from ...frontends.user.op import Op
from ...inputs.call import tensors_in
from ...judging.checks.calls import FunctionUnderTest
from ...judging.checks.judge import judge
from ...judging.gradient_case import PreparedGradientCase
from ...judging.locating.locate import locate
from ...judging.prepared_case import PreparedCase, prepare_case
from ...model.case import GRADIENT, Case
from ...model.errors import HarnessError
from ...model.faults import JUDGED, Fault, Obstacle, Outcome
from ...model.header import Finding
from ...model.settings import Settings
from ..executing.in_process import Declarations, device_in_process
from ..explaining.findings import find_causes

_SHRINK_S = 3.0


class CallVerdict(NamedTuple):
    """What came of judging a call."""

    call: str  # as text
    outcome: Outcome
    findings: list[Finding]  # of the faults that fail a check
    unchecked_gradients: str = ""  # why they were not checked, if an input requires grad


@contextlib.contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    """Restore the random generators of Python, NumPy and torch when the block ends."""
    states = random.getstate(), np.random.get_state()
    gpus = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _name_of(function: Any) -> str:
    """Return the name under which the settings know the function."""
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        function = owner
    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    return name if name.isidentifier() else "function"


def _spec_of(
    function: Any, reference: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[CapturedFunction, torch.device]:
    """Return an op whose only call is this one, and the device that the call is on."""
    for role, given in (("function", function), ("reference", reference)):
        if not callable(given):
            raise HarnessError(
                f"the {role} must be callable, and not a {type(given).__name__}. Pass the "
                "function, its reference and their arguments, as in assert_matches(f, reference, x)"
            )
    if isinstance(reference, type):
        raise HarnessError(
            f"the reference is the class {reference.__name__}; pass an instance of it"
        )
    state = modules.state_of(reference) if isinstance(reference, torch.nn.Module) else {}
    devices = [tensor.device for tensor in tensors_in((args, kwargs, state))]
    if not devices:
        raise HarnessError("the call has no tensor among its arguments")
    device = next((device for device in devices if device.type != "cpu"), devices[0])
    names = parameters_of(getattr(reference, "forward", reference))[0] or parameters_of(function)[0]
    names = [*names, *(f"arg{n + 1}" for n in range(len(names), len(args)))][: len(args)]
    call = call_in_memory([*args, *state.values()], kwargs, [*names, *state], device)
    op = Op(_name_of(function), reference, example=())
    return CapturedFunction(op, CapturedInputs(op.name, lambda key: call), in_a_test=True), device


def _refuse_results_that_cannot_be_compared(prepared: PreparedCase) -> None:
    """Raise HarnessError if the reference's results are not all real tensors or numbers."""
    forward = prepared.forward if isinstance(prepared, PreparedGradientCase) else prepared
    for name, value in forward.contract.others.items():  # the results of other types
        if isinstance(value, np.ndarray | np.generic | complex):
            kind = type(value).__name__
            raise HarnessError(f"the reference's {name} has the type {kind}; return a tensor")
    if any(each.dtype and each.dtype.is_complex for each in prepared.result_types.values()):
        raise HarnessError("complex results are not judged; return torch.view_as_real of them")
    if not prepared.result_types:
        raise HarnessError("the reference returns no tensor or number, and changes no argument")


def judge_call(
    settings: Settings,
    function: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> CallVerdict:
    """Judge `function(*args, **kwargs)` on guarded copies of its tensors.

    A guarded copy is surrounded by memory that reveals stray reads and writes. If an input requires
    grad, the backward pass is judged too.
    """
    spec, device = _spec_of(function, reference, args, kwargs)
    declarations = Declarations(settings, spec, function)
    case = spec.inputs.case_of()
    is_on_gpu = device.type != "cpu"
    with (
        torch.get_device_module(device).device(device) if is_on_gpu else contextlib.nullcontext(),
        _random_state_kept(device),
        torch.inference_mode(False),  # the guards read version counters
        torch.no_grad(),
        device_in_process(is_on_gpu) as (adapter, watched),
    ):
        if adapter.device.type != device.type:
            raise HarnessError(f"the tensors are on {device}, which the harness does not support")
        tolerance = declarations.tolerance(case)
        # The larger budget lets the interpreter run more of a kernel's programs before it gives up.
        under_test = FunctionUnderTest(
            spec, spec.adapt(function), adapter, tolerance, watched, has_larger_budget=True
        )

        def outcome_of(tried: Case) -> Outcome:
            """Judge the call or a shrunk form of it, and apply the user's declarations."""
            prepared = prepare_case(spec, tried, adapter)
            # `verdict_only` saves time, but may overstate the error ratio of a result that passes.
            quick = dataclasses.replace(tolerance, verdict_only=True)
            outcome = judge(
                dataclasses.replace(under_test, tolerance=quick, shared=prepared), tried
            )
            if outcome.status in JUDGED:
                _refuse_results_that_cannot_be_compared(prepared)
            return declarations.apply(tried, outcome)

        # A gradient case judges the forward pass too. If it cannot run, the forward case does.
        unchecked_gradients, outcome = "", None
        if spec.has_gradient(case):
            outcome = outcome_of(case.replace(scenario=GRADIENT))
            if outcome.obstacle is Obstacle.NO_BACKWARD:
                unchecked_gradients, outcome = outcome.reason, None
            elif outcome.obstacle is Obstacle.REFERENCE_REFUSES:  # it may only lack a gradient
                outcome = None
            else:
                case = case.replace(scenario=GRADIENT)
        outcome = outcome or outcome_of(case)
        if outcome.obstacle is Obstacle.REFERENCE_REFUSES and kwargs.keys() & {"atol", "rtol"}:
            hint = "assert_matches derives the tolerance itself, so leave out atol and rtol"
            outcome = dataclasses.replace(outcome, reason=f"{outcome.reason}; {hint}")

        gating = [f for f in outcome.faults if declarations.policy.gates(case, f)]
        findings = [_finding(under_test, case, f, outcome_of) for f in gating if outcome.has_failed]
    return CallVerdict(spec.inputs.call_text(case), outcome, findings, unchecked_gradients)


def _finding(
    under_test: FunctionUnderTest, case: Case, fault: Fault, outcome_of: Callable[[Case], Outcome]
) -> Finding:
    """Return the finding for a fault.

    Smaller inputs and the source line are looked for only in Triton's interpreter. On a GPU, a size
    that the kernel was not written for could leave the device unusable for the other tests.
    """
    inputs, on_gpu = under_test.spec.inputs, under_test.adapter.on_gpu
    (cause,) = find_causes(inputs, {case: fault}, outcome_of, 0 if on_gpu else _SHRINK_S)
    module = sys.modules.get(getattr(under_test.function, "__module__", None) or "")
    finding = cause.finding(getattr(module, "__name__", under_test.spec.name), inputs, repro="")
    if cause.case != case:  # it was shrunk, so `given` shows the user's original call
        finding = replace(finding, given=inputs.call_text(case))
    if on_gpu:
        note = "not looked for on a GPU; the same test finds it in the interpreter"
        return replace(finding, suggests=fault.hint, where_note=note)
    where, where_note = locate(under_test, cause.case, cause.fault, cause.cases)
    return replace(finding, where=where, where_note=where_note)

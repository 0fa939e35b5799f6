"""The verdict on a failing backward pass. It is not a fault if a function has no backward pass."""

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...devices.triton_internals.hooks import watching_launches
from ...model import foreign_messages
from ...model.case import Case
from ...model.faults import NO_BACKWARD, CaseEndedError, Kind, Obstacle, Outcome, skipped
from ..gradient_case import NoBackwardError, PreparedGradientCase
from .calls import FunctionUnderTest, ImplementationError, attempt, describe
from .guards import NAN, Allocations


@dataclass
class _GraphFacts:
    """What autograd's graph of a forward pass shows."""

    has_custom_backward: bool = False  # it has a node that the user wrote, in Python or C++
    has_untracked_kernel: bool = False  # a kernel ran, and autograd recorded nothing for it


def judge_failed_backward(
    under_test: FunctionUnderTest,
    prepared: PreparedGradientCase,
    outcome: Outcome,
    judge: Callable[[FunctionUnderTest, Case], Outcome],
    error: BaseException | None = None,
) -> Outcome:
    """Return the verdict on a gradient case that has faults.

    If the forward pass alone fails too, that failure is returned. If the faults come only from the
    lack of a backward pass, the case is "not checked". Otherwise `outcome` stands.

    Parameters:
        under_test: The function under test.
        prepared: The forward and backward pass that failed.
        outcome: The faults that were found.
        judge: Judges the forward pass alone.
        error: The exception behind `outcome`, if there is one.
    """

    def not_checked(why: str) -> Outcome:
        return skipped(Obstacle.NO_BACKWARD, f"{NO_BACKWARD}: {why}")

    if isinstance(error, NoBackwardError):
        return not_checked("the function has no backward pass")
    forward = judge(under_test, prepared.forward.case)
    forward_explains_faults = {f.kind for f in forward.faults} >= {f.kind for f in outcome.faults}
    if forward.has_failed and (error or forward_explains_faults):
        return forward
    graph = _inspect_graph(under_test, prepared)
    if error and (_torch_reports_no_backward(error) or not graph.has_custom_backward):
        return not_checked(f"the function has no backward pass ({describe(error)[:80]})")
    if not graph.has_custom_backward:
        if graph.has_untracked_kernel:
            return not_checked("a kernel is launched where autograd does not see it")
        if outcome.fault(Kind.NON_FINITE) and not all(x.isfinite().all() for x in prepared.values):
            return not_checked("the function leaves its backward pass over -inf to autograd")
    return outcome


def _torch_reports_no_backward(error: BaseException) -> bool:
    """Return whether torch raised `error` for a missing backward. From user code it is a fault."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    raised_by_torch = frame.f_globals["__name__"].startswith(("torch.autograd.", "torch._library."))
    return raised_by_torch and foreign_messages.is_missing_backward(error)


def _defines_backward(function: Any) -> bool:
    """Return whether a subclass of `torch.autograd.Function` overrides `backward` or `vjp`."""
    default = torch.autograd.Function
    return function.backward is not default.backward or function.vjp is not default.vjp


def _inspect_graph(under_test: FunctionUnderTest, prepared: PreparedGradientCase) -> _GraphFacts:
    """Run the forward pass once more, and return what its graph shows."""
    graph, nodes = _GraphFacts(), list[Any]()
    grad_modes: list[bool] = []  # whether grad was enabled, at each Triton launch
    # This watches the tensors that the call allocates, and fills them with NaN's byte as poison.
    allocations = Allocations(under_test.adapter.device, NAN.fresh)

    def note_launch() -> None:
        grad_modes.append(torch.is_grad_enabled())

    with contextlib.suppress(CaseEndedError):
        tensors = prepared.forward.tensors(under_test.adapter.device)
        try:
            with attempt(under_test), allocations, watching_launches(note_launch):
                _, results = prepared.forward_pass(
                    under_test.function, tensors, prepared.differentiated_inputs
                )
            nodes = [x.grad_fn for x in results.values() if torch.is_tensor(x) and x.grad_fn]
            # Only for Triton's launches is it known whether they ran under `no_grad`. Any other
            # kernel that ran is taken to be unseen by autograd.
            graph.has_untracked_kernel = (
                any(grad_modes) if grad_modes else allocations.saw_a_kernel(results)
            )
        except ImplementationError as raised:
            # There is no graph, so look in the traceback for an `autograd.Function` that was
            # running.
            graph.has_custom_backward = any(
                _defines_backward(frame.f_locals["cls"])
                for frame, _ in traceback.walk_tb(raised.error.__traceback__)
                if frame.f_code is torch.autograd.Function.apply.__code__
            )
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        in_python = isinstance(node, torch.autograd.function.BackwardCFunction)
        graph.has_custom_backward |= in_python or "CppNode" in node.name()
        unvisited = {earlier for earlier, _ in node.next_functions if earlier} - seen
        seen |= unvisited
        nodes += unvisited
    return graph

"""Whose fault a failed backward pass is. A function with no backward of its own has none."""

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...devices.triton_internals.hooks import watching_launches
from ...model.case import Case
from ...model.faults import NO_BACKWARD, CaseEndedError, Kind, Obstacle, Outcome, skipped
from ..gradient_problem import GradientProblem, NoBackwardError
from .calls import ImplementationError, Subject, attempt, describe

# How torch itself says that nobody wrote a backward pass: for a `torch.autograd.Function`, for an
# op of `torch.library`, and for one of aten's.
_TORCH_HAS_NONE = (
    "You must implement either the backward or vjp method",
    "Trying to backward through",
    "derivative for ",
    "the derivative for ",
)


@dataclass
class _Graph:
    has_own_backward: bool = False
    has_unseen_kernel: bool = False


def reconsider(
    subject: Subject,
    problem: GradientProblem,
    outcome: Outcome,
    judge: Callable[[Subject, Case], Outcome],
    error: BaseException | None = None,
) -> Outcome:
    """`outcome` has faults. `error` is the exception behind it, if there is one."""

    def not_checked(why: str) -> Outcome:
        return skipped(Obstacle.NO_BACKWARD, f"{NO_BACKWARD}: {why}")

    if isinstance(error, NoBackwardError):
        return not_checked("the function has no backward pass")
    plain = judge(subject, problem.forward.case)
    if plain.faults and (
        error or {f.kind for f in plain.faults} >= {f.kind for f in outcome.faults}
    ):
        return plain
    graph = _graph_of(subject, problem)
    if error and (_torch_says_there_is_none(error) or not graph.has_own_backward):
        return not_checked(f"the function has no backward pass ({describe(error)[:80]})")
    if not graph.has_own_backward:
        if graph.has_unseen_kernel:
            return not_checked("a kernel is launched where autograd does not see it")
        if outcome.fault(Kind.NON_FINITE) and not all(x.isfinite().all() for x in problem.values):
            return not_checked("the function leaves its backward pass over -inf to autograd")
    return outcome


def _torch_says_there_is_none(error: BaseException) -> bool:
    """The same words from the user's own backward pass are a fault, so the raiser counts too."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    raised_by_torch = frame.f_globals["__name__"].startswith(("torch.autograd.", "torch._library."))
    said = str(error)
    return raised_by_torch and said.startswith(_TORCH_HAS_NONE) and "a second time" not in said


def _defines_backward(function: Any) -> bool:
    base = torch.autograd.Function
    return function.backward is not base.backward or function.vjp is not base.vjp


def _graph_of(subject: Subject, problem: GradientProblem) -> _Graph:
    graph, nodes = _Graph(), list[Any]()

    def note() -> None:
        graph.has_unseen_kernel |= torch.is_grad_enabled()

    with contextlib.suppress(CaseEndedError):
        tensors = problem.forward.tensors(subject.adapter.device)
        try:
            with attempt(subject), watching_launches(note):
                _, results = problem.forward_pass(subject.function, tensors, problem.takers)
            nodes = [x.grad_fn for x in results.values() if torch.is_tensor(x) and x.grad_fn]
        except ImplementationError as raised:
            graph.has_own_backward = any(
                _defines_backward(frame.f_locals["cls"])
                for frame, _ in traceback.walk_tb(raised.error.__traceback__)
                if frame.f_code is torch.autograd.Function.apply.__code__
            )
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        in_python = isinstance(node, torch.autograd.function.BackwardCFunction)
        graph.has_own_backward |= in_python or "CppNode" in node.name()
        new = {earlier for earlier, _ in node.next_functions if earlier} - seen
        seen |= new
        nodes += new
    return graph

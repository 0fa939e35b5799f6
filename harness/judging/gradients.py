"""Whose fault a failed backward pass is. A function with no backward of its own has none."""

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..model.case import Case
from ..model.faults import NO_BACKWARD, NOT_CHECKED, CaseEndedError, Outcome
from ..specs.gradients import GradientProblem, NoBackwardError
from ..triton_internals.hooks import watching_launches
from .calls import ImplementationError, Subject, attempt, describe

_UNWRITTEN_BACKWARD = ("no autograd formula", "is not implemented")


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
        return Outcome(NOT_CHECKED, reason=f"{NO_BACKWARD}: {why}")

    if isinstance(error, NoBackwardError):
        return not_checked("the function has no backward pass")
    plain = judge(subject, problem.forward.case)
    if plain.faults and (
        error or {f.kind for f in plain.faults} >= {f.kind for f in outcome.faults}
    ):
        return plain
    graph = _graph_of(subject, problem)
    unwritten = isinstance(error, NotImplementedError) or any(
        s in str(error) for s in _UNWRITTEN_BACKWARD
    )
    if error and (unwritten or not graph.has_own_backward):
        return not_checked(f"the function has no backward pass ({describe(error)[:80]})")
    if not graph.has_own_backward:
        if graph.has_unseen_kernel:
            return not_checked("a kernel is launched where autograd does not see it")
        if outcome.fault("non_finite") and not all(x.isfinite().all() for x in problem.values):
            return not_checked("the function leaves its backward pass over -inf to autograd")
    return outcome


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
            files = (frame.filename for frame in traceback.extract_tb(raised.error.__traceback__))
            graph.has_own_backward = any(file.endswith("autograd/function.py") for file in files)
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        graph.has_own_backward |= isinstance(node, torch.autograd.function.BackwardCFunction)
        new = {earlier for earlier, _ in node.next_functions if earlier} - seen
        seen |= new
        nodes += new
    return graph

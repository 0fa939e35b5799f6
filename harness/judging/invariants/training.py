"""Training: the ways in which autograd is used besides one backward pass to all inputs.

Each way must give the gradients of the plain backward pass, so one oracle serves them all.

In this file, `tensors` holds the inputs and the `grad_output` of each result, and `leaves` are the
inputs that require grad. `prepared.reseeded` is the same case with other random values.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...model.faults import Obstacle, Outcome, Status, skipped
from ..checks.calls import FunctionUnderTest, ImplementationError
from ..checks.values import judge_values
from ..gradient_case import PreparedGradientCase
from ..oracles.oracle import SAVED_TENSORS, RandomOracle
from ..prepared_case import Function

# With more differentiable inputs than this, the passes that freeze just one input are left out.
_MAX_INPUTS_TO_FREEZE_SINGLY = 4


def _copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def _second_backward(
    prepared: PreparedGradientCase, function: Function, tensors: Sequence[Any]
) -> Any:
    """Run the backward pass twice on one graph. Return the results and the second gradients."""
    leaves, results = prepared.forward_pass(function, tensors, prepared.differentiated_inputs)
    outputs, grad_outputs = prepared.backward_arguments(results, tensors)
    torch.autograd.grad(
        outputs, leaves, _copies(grad_outputs), retain_graph=True, allow_unused=True
    )
    return prepared.results_and_gradients(
        results, torch.autograd.grad(outputs, leaves, grad_outputs, materialize_grads=True)
    )


def _gradient_accumulation(
    prepared: PreparedGradientCase, function: Function, tensors: Sequence[Any]
) -> Any:
    """Return the results and gradients of a pass that is run as in gradient accumulation.

    Another microbatch runs between the forward and the backward pass. A later pass then accumulates
    zeros into the gradients, which must leave them as they are.
    """
    differentiated, other = prepared.differentiated_inputs, prepared.reseeded
    originals = _copies(tensors)
    leaves, results = prepared.forward_pass(function, tensors, differentiated)
    other.bind(function, other.tensors(tensors[0].device))()
    torch.autograd.backward(*prepared.backward_arguments(results, tensors), inputs=leaves)
    later_leaves, later_results = prepared.forward_pass(function, originals, differentiated)
    for leaf, later_leaf in zip(leaves, later_leaves, strict=True):
        later_leaf.grad = leaf.grad
    outputs, grad_outputs = prepared.backward_arguments(later_results, originals)
    torch.autograd.backward(
        outputs, [torch.zeros_like(x) for x in grad_outputs], inputs=later_leaves
    )
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in later_leaves]
    return prepared.results_and_gradients(results, gradients)


def _partly_frozen(
    freezes_all_others: bool,
    prepared: PreparedGradientCase,
    function: Function,
    tensors: Sequence[Any],
) -> Any:
    """Return the results, and each gradient from a pass in which some inputs are frozen.

    If `freezes_all_others`, only that gradient's input requires grad. Otherwise all inputs do,
    except the one before it.
    """
    differentiated, gradients = prepared.differentiated_inputs, []
    for position, index in enumerate(differentiated):
        subset = (
            [index]
            if freezes_all_others
            else [each for each in differentiated if each != differentiated[position - 1]]
        )
        copies = _copies(tensors)  # an op may change an input in place
        leaves, results = prepared.forward_pass(function, copies, subset)
        outputs, grad_outputs = prepared.backward_arguments(results, copies)
        computed = torch.autograd.grad(outputs, leaves, grad_outputs, materialize_grads=True)
        gradients.append(computed[subset.index(index)].clone())
    return prepared.results_and_gradients(results, gradients)


_HINTS: dict[Callable[..., Any], str] = {
    _second_backward: (
        "only a second backward pass, after `retain_graph=True`, is wrong, so the first may change "
        f'a saved tensor; if that is meant, declare that it overwrites "{SAVED_TENSORS}"'
    ),
    _gradient_accumulation: (
        "only gradient accumulation is wrong, so calls may share a buffer or other state"
    ),
}
_FROZEN_HINT = "it is wrong only if some of the inputs do not require grad"


class PreparedTrainingCase(PreparedGradientCase):
    """A gradient case whose implementation, but not its reference, is run by `run_passes`."""

    run_passes: Callable[..., Any]  # one of the functions above, which runs the passes

    @property
    def is_second_backward(self) -> bool:
        return self.run_passes is _second_backward

    def bind(self, function: Function, tensors: Sequence[Any], generator: Any = None) -> Function:
        # Making these values runs the reference, which must not happen inside the watched call.
        _ = self.reseeded.values
        return functools.partial(self.run_passes, self, function, tensors)


def training_cases(
    under_test: FunctionUnderTest, prepared: PreparedGradientCase
) -> Iterator[PreparedTrainingCase]:
    """Yield a prepared case for each way of training that applies. They share one oracle.

    A random op gets none.
    """
    count = len(prepared.differentiated_inputs)
    ways: dict[Callable[..., Any], bool] = {
        _second_backward: SAVED_TENSORS not in under_test.tolerance.overwrites,
        _gradient_accumulation: True,
        functools.partial(_partly_frozen, True): count > 1,
        functools.partial(_partly_frozen, False): 2 < count <= _MAX_INPUTS_TO_FREEZE_SINGLY,
    }
    template = PreparedTrainingCase(prepared.spec, prepared.case, prepared.adapter, keep=True)
    if not isinstance(under_test.oracle(template), RandomOracle):
        for run_passes in (run_passes for run_passes, applies in ways.items() if applies):
            training = copy.copy(template)
            training.run_passes = run_passes
            yield training


def judge_training(under_test: FunctionUnderTest, prepared: PreparedGradientCase) -> Outcome:
    """Judge a second backward pass, gradient accumulation, and passes with frozen inputs."""
    tried = 0
    for training in training_cases(under_test, prepared):
        try:
            outcome = judge_values(under_test, training)
        except ImplementationError as raised:
            outcome = raised.outcome
            if outcome.faults[0].deliberate:  # its own `raise` or `assert` rules this way out
                continue
        if outcome.has_failed:
            hint = _HINTS.get(training.run_passes, _FROZEN_HINT)
            return dataclasses.replace(
                outcome, faults=tuple(fault.with_hint(hint) for fault in outcome.faults)
            )
        tried += outcome.status is Status.PASS
    if not tried:
        return skipped(Obstacle.NO_SINGLE_ANSWER, "its gradients have no single right value")
    return Outcome(Status.PASS, reason=f"right in {tried} other ways of running its backward pass")

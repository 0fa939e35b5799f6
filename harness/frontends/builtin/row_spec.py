"""An op of the row family: its reference for some whole rows, and the bound round that."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...inputs.pieces import PIECE
from ...judging.gradient_problem import GradientProblem
from ...judging.oracles.oracle import Oracle, Tolerance
from ...judging.problem import Problem
from ...judging.spec import Spec
from ...model.case import FLOATS, GRADIENT, Case
from .calls import RowCalls
from .oracle import RowGradientOracle, RowOracle
from .rounding import finite, gradient_error


@dataclass(frozen=True)
class Bound:
    """Reference values, and what each element may be off by beyond one ulp of the output."""

    values: torch.Tensor  # float64, or int64
    slack: torch.Tensor
    exact: torch.Tensor | None = None  # where not even that ulp is allowed


@dataclass(frozen=True)
class Backward:
    """aten's gradients of `(weights * output).sum()`, one for each input."""

    inputs: Sequence[torch.Tensor]
    output: torch.Tensor
    weights: torch.Tensor
    gradients: Sequence[torch.Tensor]


class RowSpec(RowCalls, Spec):
    """A subclass names the op, and gives `aten` and `expect`. It is its own source of calls."""

    contiguous_results = True
    in_any_pieces = False  # it is judged without holding a whole row

    def __init__(self) -> None:
        self.inputs = self

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        """The reference for some whole rows of the case, with the reduced dims kept."""
        raise NotImplementedError

    def oracle(self, problem: Problem, tolerance: Tolerance) -> Oracle:
        if isinstance(problem, GradientProblem):
            return RowGradientOracle(self, problem, tolerance)
        return RowOracle(self, problem, tolerance)

    def may_change_form(self, problem: Problem) -> bool:
        return False

    def oracle_bytes(self, case: Case) -> int:
        """The reference is worked out in float64, on whole rows."""
        if case.scenario == GRADIENT:
            return 128 * case.numel
        return 128 * min(max(0 if self.in_any_pieces else self.length(case), PIECE), case.numel)

    def float_stand_in(self, case: Case) -> Case | None:
        return None if self.random or case.dtype in FLOATS else case.replace(dtype="float32")

    def has_gradient(self, case: Case) -> bool:
        return not self.random and case.dtype in FLOATS and len(case.dtypes) == 1

    def backward(
        self, case: Case, inputs: Sequence[torch.Tensor], weights: torch.Tensor
    ) -> Backward:
        """`inputs` are float64."""
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        wide = {name: None for name, _ in case.args if name.endswith(("dtype", "half_to_float"))}
        args, kwargs = self.call_args(case.with_args(**wide).replace(dtype="float64"), leaves)
        with torch.enable_grad():
            output = self.reference(*args, **kwargs)
        gradients = torch.autograd.grad(output, leaves, weights.to(output), materialize_grads=True)
        return Backward(inputs, output.detach(), weights.double(), gradients)

    def follows_reference(self, case: Case) -> bool:
        """Whether a result outside the bound passes if it is no worse than the device's aten."""
        return False

    def gradient_slack(self, case: Case, at: Backward, tensor: int) -> torch.Tensor:
        """What a gradient may be off by. `at` has the case's inputs, and the rest in float64."""
        return self.slack_of_difference(case, at, at.weights, at.gradients[tensor])

    def slack_of_difference(
        self, case: Case, at: Backward, terms: torch.Tensor, expected: torch.Tensor
    ) -> torch.Tensor:
        """For `terms` less others that are made from the output, as rounded to the dtype."""
        scale = terms + (terms + finite(expected).abs()) * (1 + finite(at.output).abs())
        return gradient_error(at.inputs[0], self.dims(case), roundings=2) * scale

    def out_shape(self, case: Case) -> tuple[int, ...]:
        dims = self.dims(case) if self.reduces else ()
        kept = (d for d in range(len(case.shape)) if d not in dims or case.arg("keepdim"))
        return tuple(1 if d in dims else case.shape[d] for d in kept)

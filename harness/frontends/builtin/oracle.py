"""The row family's analytic bounds, as oracles."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ...inputs.pieces import whole_rows
from ...judging.gradient_problem import GradientProblem
from ...judging.oracles.bound import RESULT, Expected, allowance
from ...judging.oracles.oracle import Piece, Tolerance
from ...judging.oracles.values import ValueOracle
from ...judging.problem import Problem

if TYPE_CHECKING:
    from .row_spec import RowSpec

# In ulps. Truncation gives 0.5, and a rounded factor that a row shares gives less.
_LEAN_LIMIT = 0.4


class RowOracle(ValueOracle):
    def __init__(self, spec: "RowSpec", problem: Problem, tolerance: Tolerance) -> None:
        super().__init__(problem.own_results, problem.keep)
        self._spec, self._problem, self._scale = spec, problem, tolerance.scale
        self.follows_reference = spec.follows_reference(problem.case)

    def pieces(self) -> Iterator[Piece]:
        spec, case, form = self._spec, self._problem.case, self._problem.forms[RESULT]
        dims = spec.dims(case)
        dropped = dims if len(form.shape) < len(case.shape) else ()
        assert form.dtype
        if not math.prod(form.shape):
            nothing = torch.zeros(form.shape, dtype=torch.float64)
            yield Piece({RESULT: Expected(nothing, nothing)})
            return
        for piece in whole_rows(case.shape, dims):
            bound = spec.expect(case, *(tensor[piece] for tensor in self._problem.values))
            allowed = allowance(bound.values, bound.slack, form.dtype) * self._scale
            if bound.exact is not None and self._scale <= 1:
                allowed = torch.where(bound.exact, bound.slack, allowed)
            part = tuple(each for dim, each in enumerate(piece) if dim not in dropped)
            shape = [len(range(n)[s]) for n, s in zip(form.shape, part, strict=False)]
            shape += form.shape[len(part) :]
            values, allowed = (
                t.expand_as(bound.values).reshape(shape) for t in (bound.values, allowed)
            )
            columns, lean_limit = () if dropped else dims, _LEAN_LIMIT * self._scale
            yield Piece({RESULT: Expected(values, allowed, part, columns, lean_limit=lean_limit)})


class RowGradientOracle(ValueOracle):
    """Against aten's gradients, which autograd works out in float64."""

    def __init__(self, spec: "RowSpec", problem: GradientProblem, tolerance: Tolerance) -> None:
        super().__init__(lambda: None, problem.keep)
        self._spec, self._problem, self._scale = spec, problem, tolerance.scale

    def pieces(self) -> Iterator[Piece]:
        spec, case = self._spec, self._problem.forward.case
        *inputs, weights = self._problem.values
        at = spec.backward(case, [tensor.double() for tensor in inputs], weights)
        at, expected = dataclasses.replace(at, inputs=inputs), {}
        for name, place in self._problem.slopes:
            values, dtype = at.gradients[place], inputs[place].dtype
            slack = spec.gradient_slack(case, at, place) if values.numel() else values
            allowed = allowance(values, slack + torch.finfo(dtype).tiny, dtype) * self._scale
            expected[name] = Expected(values, allowed.expand_as(values), columns=spec.dims(case))
        yield Piece(expected)

"""The oracles of the built-in ops, which judge results by each op's formula for its error.

The bound is the error that an element may have: one ulp, plus the op's `slack`. A `Piece` holds the
right values and the bounds for one slice of the results. `prepared.values` are the input tensors.
`tolerance.scale` is the factor by which the user has widened the bounds, and is usually 1.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ...inputs.pieces import whole_rows
from ...judging.gradient_case import PreparedGradientCase
from ...judging.oracles.bound import RESULT, Expected, allowance
from ...judging.oracles.oracle import Piece, Tolerance
from ...judging.oracles.values import ValueOracle
from ...judging.prepared_case import PreparedCase

if TYPE_CHECKING:
    from .op import BuiltInOp

# The largest mean error that is allowed, in ulps. Truncating in place of rounding gives 0.5, and
# fails. Rounding one factor that a whole row shares is correct, and gives less than this.
_MAX_BIAS = 0.4


class RowOracle(ValueOracle):
    """Judges a result by the op's `expect`, some whole rows at a time."""

    def __init__(self, spec: "BuiltInOp", prepared: PreparedCase, tolerance: Tolerance) -> None:
        # `device_results` runs aten on the device, and `keep` says whether to cache the pieces.
        super().__init__(prepared.device_results, prepared.keep)
        self._spec, self._prepared, self._scale = spec, prepared, tolerance.scale
        self.follows_reference = spec.follows_reference(prepared.case)

    def pieces(self) -> Iterator[Piece]:
        """Yield the right values and their bounds, for one slice of whole rows after another."""
        spec, case = self._spec, self._prepared.case
        result_type = self._prepared.result_types[RESULT]
        dims = spec.row_dims(case)
        reduced_away = dims if len(result_type.shape) < len(case.shape) else ()
        assert result_type.dtype
        if not math.prod(result_type.shape):
            nothing = torch.zeros(result_type.shape, dtype=torch.float64)
            yield Piece({RESULT: Expected(nothing, nothing)})
            return
        for input_slices in whole_rows(case.shape, dims):
            bound = spec.expect(case, *(tensor[input_slices] for tensor in self._prepared.values))
            allowed = allowance(bound.values, bound.slack, result_type.dtype) * self._scale
            if bound.exact is not None and self._scale <= 1:  # those elements do not get the ulp
                allowed = torch.where(bound.exact, bound.slack, allowed)
            result_slices = tuple(
                each for dim, each in enumerate(input_slices) if dim not in reduced_away
            )
            shape = [
                len(range(n)[s]) for n, s in zip(result_type.shape, result_slices, strict=False)
            ]
            shape += result_type.shape[len(result_slices) :]
            values, allowed = (
                t.expand_as(bound.values).reshape(shape) for t in (bound.values, allowed)
            )
            columns = () if reduced_away else dims  # the dims whose indices a message calls columns
            bias_limit = _MAX_BIAS * self._scale
            yield Piece(
                {RESULT: Expected(values, allowed, result_slices, columns, bias_limit=bias_limit)}
            )


class RowGradientOracle(ValueOracle):
    """Judges gradients against those that autograd computes from the reference in float64."""

    def __init__(
        self, spec: "BuiltInOp", prepared: PreparedGradientCase, tolerance: Tolerance
    ) -> None:
        super().__init__(lambda: None, prepared.keep)
        self._spec, self._prepared, self._scale = spec, prepared, tolerance.scale

    def pieces(self) -> Iterator[Piece]:
        """Yield the right gradients and their bounds, all in one piece."""
        spec, case = self._spec, self._prepared.forward.case
        *inputs, grad_output = self._prepared.values
        backward = spec.backward(case, [tensor.double() for tensor in inputs], grad_output)
        backward, expected = dataclasses.replace(backward, inputs=inputs), {}
        # `index` is that of the input whose gradient the result `name` is.
        for name, index in self._prepared.gradient_names:
            values, dtype = backward.gradients[index], inputs[index].dtype
            slack = spec.gradient_slack(case, backward, index) if values.numel() else values
            allowed = allowance(values, slack + torch.finfo(dtype).tiny, dtype) * self._scale
            expected[name] = Expected(
                values, allowed.expand_as(values), columns=spec.row_dims(case)
            )
        yield Piece(expected)

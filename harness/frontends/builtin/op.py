"""What the built-in ops share: how their arguments are passed, and the parts of their bounds.

A bound is the error that each element of a result may have: one ulp, plus a `slack` that each op
derives. A row is the set of elements that the op reduces over.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...inputs.call import Call
from ...inputs.parameters import Choice
from ...inputs.pieces import PIECE
from ...inputs.sizes import Sizes
from ...judging.gradient_case import PreparedGradientCase
from ...judging.oracles.oracle import Oracle, Tolerance
from ...judging.prepared_case import PreparedCase
from ...judging.spec import Spec
from ...model.case import FLOATS, GRADIENT, Case
from ...project.config import dtype_named, one_of
from ..rows.inputs import RowInputs
from . import case_files
from .oracle import RowGradientOracle, RowOracle
from .rounding import finite, gradient_error

# None means that the argument is left out. With `is_option`, a finding says only that the argument
# was given, and not with which value.
KEEPDIM = Choice("keepdim", (None, False, True), is_option=True)
_ORACLE_BYTES_PER_ELEMENT = 128


@dataclass(frozen=True)
class Bound:
    """The right values of a result, and how far each element may be from them.

    Attributes:
        values: The right values, as float64 or int64.
        slack: The error that each element may have beyond one ulp of the result's dtype.
        exact: A mask of the elements that may not even be off by that ulp.
    """

    values: torch.Tensor
    slack: torch.Tensor
    exact: torch.Tensor | None = None


@dataclass(frozen=True)
class Backward:
    """A backward pass of the reference in float64, with a gradient for each input."""

    inputs: Sequence[torch.Tensor]
    output: torch.Tensor
    grad_output: torch.Tensor
    gradients: Sequence[torch.Tensor]


class BuiltInOp(RowInputs, Spec):
    """A built-in op. A subclass names it, and implements `reference` and `expect`.

    Attributes:
        options: Its arguments other than tensors and `dim`.
        positional: The arguments that are passed by position, in order.
        reduces: Whether it gives one value for each row.
        needs_whole_rows: Whether its oracle must hold a whole row in memory.
    """

    dtypes: tuple[str, ...] = FLOATS
    options: tuple[Choice, ...] = ()
    positional: tuple[str, ...] = ("dim",)
    reduces = False
    needs_whole_rows = True
    contiguous_results = True

    def __init__(self) -> None:
        super().__init__(self.name, self.dtypes)
        self.inputs = self

    # Its inputs.

    def choices(self, rank: int) -> Sequence[Choice]:
        """Return the op's non-tensor arguments, each with the values to try at this rank.

        `dim` takes each dim, counted from either end, and each set of dims if the op takes several.
        """
        if "dim" not in self.positional:
            return self.options
        span = max(rank, 1)
        dims: list[Any] = [-1, *range(-span, -1), *range(span)]
        if self.takes_several_dims:
            mixed_signs = [dim if dim % 2 else dim - span for dim in range(span)]
            dims += [d for n in range(span) for d in itertools.combinations(mixed_signs, n + 1)]
        return (Choice("dim", tuple(dims), selects_dims=True), *self.options)

    def argument(self, case: Case, choice: Choice) -> Any:
        """Return the value to pass for an argument, decoded from how the case stores it."""
        value = case.arg(choice.name)
        if value and choice.name.endswith("dtype"):
            return getattr(torch, value)
        if value in ("inf", "nan"):  # JSON has no such numbers
            return float(value)
        return list(value) if isinstance(value, tuple) else value

    def arrange(self, case: Case, leaves: list[Any]) -> Call:
        """Build the call from its flat arguments, passing those in `positional` by position."""
        # `described` gives the arguments with a placeholder for each tensor.
        args, kwargs = super().arrange(case, leaves).described()
        return Call.of([*args, *(kwargs.pop(n) for n in self.positional if n in kwargs)], kwargs)

    def with_keywords(self, case: Case, keywords: Mapping[str, Any]) -> Case:
        """Return the case with the arguments that were passed to `harness.judge` as keywords."""
        # `dtype` is a keyword of `harness.judge` itself, so the op's own is called `out_dtype`.
        names = (choice.name for choice in self.choices(len(case.shape)))
        known = {"out_dtype" if name == "dtype" else name: name for name in names}
        for keyword, value in keywords.items():
            name = known[one_of(f"keyword for {self.name}", keyword, known)]
            is_dtype = value and name.endswith("dtype")
            case = case.with_args(**{name: dtype_named(value) if is_dtype else value})
        # `values` names the input distribution, and the simplest that suits the case comes first.
        return case.replace(values=self.suited_distributions(case)[0])

    def case_of_row(self, shape: Sizes | Sequence[int], dtype: str, row: Mapping[str, str]) -> Case:
        """Return the case for one line of a cases file. `row` has the text of each column."""
        case = self.case_of_shape(shape, dtype)
        case = case.with_args(**case_files.arguments_in(self, case, row))
        return case.replace(values=self.suited_distributions(case)[0])

    def describe(self) -> dict[str, Any]:
        names = [*self.tensors, *(choice.name for choice in self.choices(1))]
        return {"signatures": [f"{self.name}({', '.join(names)})"]}

    # Its oracle.

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        """Return the bound for some whole rows of the case. The reduced dims are kept."""
        raise NotImplementedError

    def oracle(self, prepared: PreparedCase, tolerance: Tolerance) -> Oracle:
        if isinstance(prepared, PreparedGradientCase):
            return RowGradientOracle(self, prepared, tolerance)
        return RowOracle(self, prepared, tolerance)

    def may_change_result_types(self, prepared: PreparedCase) -> bool:
        """Return False, since the shapes of these ops' results never depend on input values."""
        return False

    def oracle_bytes(self, case: Case) -> int:
        """Return the memory that the oracle needs. It judges a forward call a slice at a time."""
        piece = max(self.row_length(case) if self.needs_whole_rows else 0, PIECE)
        elements = case.numel if case.scenario == GRADIENT else min(piece, case.numel)
        return _ORACLE_BYTES_PER_ELEMENT * elements

    def float_stand_in(self, case: Case) -> Case | None:
        """Return a float32 case with the same right answer as an integer case, or else None."""
        if self.overwrites_input or case.dtype in FLOATS:
            return None
        return case.replace(dtype="float32")

    def follows_reference(self, case: Case) -> bool:
        """Return whether a result outside the bound passes if aten's on the device is no better."""
        return False

    # Its gradients.

    def has_gradient(self, case: Case) -> bool:
        return not self.overwrites_input and case.dtype in FLOATS and len(case.dtypes) == 1

    def backward(
        self, case: Case, inputs: Sequence[torch.Tensor], grad_output: torch.Tensor
    ) -> Backward:
        """Return the reference's backward pass. `inputs` must be float64."""
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        casts = {name: None for name, _ in case.args if name.endswith(("dtype", "half_to_float"))}
        args, kwargs = self.call(case.with_args(**casts).replace(dtype="float64")).bind(leaves)
        with torch.enable_grad():
            output = self.reference(*args, **kwargs)
        given = grad_output.to(output)
        gradients = torch.autograd.grad(output, leaves, given, materialize_grads=True)
        return Backward(inputs, output.detach(), given, gradients)

    def gradient_slack(self, case: Case, backward: Backward, index: int) -> torch.Tensor:
        """Return how far the gradient of the input at this index may be off, as for log_softmax.

        `backward.inputs` are in the dtype of the case, and its other tensors in float64.
        """
        terms = backward.grad_output
        return self.softmax_gradient_slack(case, backward, terms, backward.gradients[index])

    def softmax_gradient_slack(
        self, case: Case, backward: Backward, terms: torch.Tensor, gradient: torch.Tensor
    ) -> torch.Tensor:
        """Return the slack of a gradient that is `terms` minus a function of the rounded output.

        The gradients of softmax and log_softmax are both such differences. `terms` may not be
        negative, which holds since a built-in op's `grad_output` is positive.
        """
        # `finite` puts 0 in place of NaN and the infinities, which must match exactly.
        scale = terms + (terms + finite(gradient).abs()) * (1 + finite(backward.output).abs())
        return gradient_error(backward.inputs[0], self.row_dims(case), roundings=2) * scale

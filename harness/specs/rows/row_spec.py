"""What the harness needs to know about an op."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import strategies as st

from ...cases import strategies
from ...cases.layouts import place
from ...cases.values import make_values
from ...model.case import FLOATS, Case
from . import fixed
from .rounding import finite, gradient_error


@dataclass(frozen=True)
class Expected:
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
    gradients: Sequence[torch.Tensor]  # none, if the op is not differentiable


class Spec:
    """An op over rows. A subclass names it, and gives `aten` and `expect`."""

    name: str
    aliases: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ("x",)
    positional: tuple[str, ...] = ("dim",)  # arguments passed by position, in order
    required: tuple[str, ...] = ("dim",)
    dtypes: tuple[str, ...] = FLOATS
    recipes: tuple[str, ...] = ("normal",)  # the plainest first
    min_rank = 0
    random = False  # fills its argument in place, and is judged by statistics
    reduces = False  # gives one value a row
    many_dims = False  # `dim` may be a list
    in_any_pieces = False  # it is judged without holding a whole row
    casts = False  # takes `dtype=`
    contiguous_output = True

    def aten(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The baseline, called as an implementation is."""
        raise NotImplementedError

    def expect(self, case: Case, *inputs: torch.Tensor) -> Expected:
        """The reference for some whole rows of the case, with the reduced dims kept."""
        raise NotImplementedError

    def backward(
        self, case: Case, inputs: Sequence[torch.Tensor], weights: torch.Tensor | None = None
    ) -> Backward:
        """In the dtype of `inputs`. The default weights are positive, and exact in the case's."""
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        dtype = str(leaves[0].dtype).removeprefix("torch.")
        args, kwargs = self.call_args(case.replace(dtype=dtype), leaves)
        output = self.aten(*args, **kwargs)
        if weights is None:
            # With an input's seed they would follow it, and a normalising op would cancel them.
            exact, seed = getattr(torch, case.dtype), case.seed + 500
            weights = make_values("positive", output.shape, (), exact, seed, output.device)
        gradients: Sequence[torch.Tensor] = ()
        if output.requires_grad:
            gradients = torch.autograd.grad(
                output, leaves, weights.to(output), materialize_grads=True
            )
        return Backward(inputs, output.detach(), weights.double(), gradients)

    def gradient_slack(self, case: Case, at: Backward, tensor: int) -> torch.Tensor:
        """What a gradient may be off by. `at` has the case's inputs, and the rest in float64."""
        return self.slack_of_difference(case, at, at.weights, at.gradients[tensor])

    def slack_of_difference(
        self, case: Case, at: Backward, terms: torch.Tensor, due: torch.Tensor
    ) -> torch.Tensor:
        """For `terms` less others that are made from the output, as rounded to the dtype."""
        scale = terms + (terms + finite(due).abs()) * (1 + finite(at.output).abs())
        return gradient_error(at.inputs[0], self.dims(case), roundings=2) * scale

    def dims(self, case: Case) -> tuple[int, ...]:
        """The reduced dims, counted from the front."""
        dim, rank = case.arg("dim", ()), len(case.shape)
        asked = (dim,) if isinstance(dim, int) else dim or range(rank)
        return tuple(sorted({d % rank for d in asked})) if rank else ()

    def length(self, case: Case) -> int:
        return math.prod(case.shape[dim] for dim in self.dims(case))

    def out_shape(self, case: Case) -> tuple[int, ...]:
        dims = self.dims(case) if self.reduces else ()
        kept = (d for d in range(len(case.shape)) if d not in dims or case.arg("keepdim"))
        return tuple(1 if d in dims else case.shape[d] for d in kept)

    def call_args(self, case: Case, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        named = {name: _decode(name, value) for name, value in case.args}
        positional = [named.pop(name) for name in self.positional if name in named]
        return [*tensors, *positional], named

    def input_shapes(self, case: Case) -> list[tuple[int, ...]]:
        return [case.shape] * len(self.tensors)

    def inputs(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        """The values of each tensor, which are then copied into the case's layouts."""
        return [self.values(case, 0, case.values, case.dtype, device)]

    def recipe_of(self, case: Case, tensor: int) -> str:
        return case.values

    def values(
        self, case: Case, tensor: int, recipe: str, dtype: str, device: torch.device
    ) -> torch.Tensor:
        seed = case.seed + 1000 * tensor
        made = make_values(recipe, case.shape, self.dims(case), getattr(torch, dtype), seed, device)
        return place(case.shape, case.layout(tensor)).fitted(made)

    def recipes_for(self, case: Case) -> Sequence[str]:
        return self.recipes if case.dtype in FLOATS else ("integers",)

    def arguments(self, case: Case) -> st.SearchStrategy[Mapping[str, Any]]:
        """Valid arguments for a case that has its shape and dtype."""
        return st.fixed_dictionaries({"dim": strategies.dims(len(case.shape))})

    def case(self, shape: Sequence[int], dim: int = -1, dtype: str = "float32") -> Case:
        """The plainest case of a shape."""
        case = Case(self.name, tuple(shape), dtype)
        case = case.replace(dim=dim) if "dim" in self.positional else case
        return case.replace(values=self.recipes_for(case)[0])

    def is_well_defined(self, case: Case) -> bool:
        """Whether the case has one right answer. Shrinking and drawing keep to such cases."""
        return len(case.shape) >= self.min_rank

    def strategy(self, max_elements: int, dtypes: Sequence[str]) -> st.SearchStrategy[Case]:
        shapes = strategies.shapes(max_elements, self.min_rank)
        return strategies.cases(
            self.name, shapes, dtypes, self.arguments, self.recipes_for, len(self.tensors)
        ).filter(self.is_well_defined)

    def fixed_cases(self) -> Iterator[Case]:
        yield from fixed.row_cases(self)

    def standard_cases(self) -> Iterator[Case]:
        yield from fixed.standard_row_cases(self)

    def gradient_cases(self) -> Iterator[Case]:
        yield from () if self.random else fixed.gradient_cases(self)

    def bytes_moved(self, inputs: Sequence[torch.Tensor], out: torch.Tensor) -> int:
        """Each input read once, and the output written once."""
        return out.nbytes + (0 if self.random else sum(tensor.nbytes for tensor in inputs))


def _decode(name: str, value: Any) -> Any:
    if name.endswith("dtype"):
        return getattr(torch, value)
    if value in ("inf", "nan"):  # JSON has no such numbers
        return float(value)
    return list(value) if isinstance(value, tuple) else value

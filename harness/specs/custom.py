"""`Op`: a spec made from a reference function and a description of the inputs."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from hypothesis import strategies as st

from ..cases.layouts import place
from ..cases.values import RECIPES, make_values
from ..errors import HarnessError
from ..model.case import FLOATS, Case
from .rows.rounding import C, accumulator, finite, sum_error
from .rows.row_spec import Backward, Expected, Spec

_TRIALS = 4
_VALUES = ("normal", "peak", "spike", "positive", "wide", "ramp", "offset", "nan")
_SHAPES: dict[str, Callable[[tuple[int, ...]], tuple[int, ...]]] = {
    "full": lambda shape: shape,
    "last": lambda shape: shape[-1:],
    "rows": lambda shape: shape[:-1],
}


def _relative_sum_error(inputs: Sequence[torch.Tensor], acc: torch.finfo) -> float:
    """The most that a right sum of a row of the largest input, or of its squares, is off by."""
    x = finite(max(inputs, key=lambda tensor: tensor.numel()))
    dims = (x.dim() - 1,)
    shares = (sum_error(t, dims, acc) / t.abs().sum(-1, keepdim=True) for t in (x, x * x))
    return max(float(finite(share).max()) for share in shares) if x.numel() and x.dim() else 0.0


def _worst_in_row(errors: torch.Tensor) -> torch.Tensor:
    sizes = finite(errors).abs()
    return sizes.amax(-1, keepdim=True) if sizes.dim() else sizes


class Op(Spec):
    """An op that works along the last dim, or element by element. See docs/adding-an-op.md."""

    positional = ()
    min_rank = 1
    contiguous_output = False

    def __init__(
        self,
        name: str,
        reference: Callable[..., torch.Tensor],
        inputs: Mapping[str, str] | None = None,
        *,
        arguments: Mapping[str, Sequence[Any]] | None = None,
        dtypes: Sequence[str] = FLOATS,
        values: Sequence[str] = _VALUES,
        scale: Callable[..., torch.Tensor] | None = None,
    ) -> None:
        self.name, self.dtypes, self.recipes = name, tuple(dtypes), tuple(values)
        self._reference, self._scale = reference, scale
        self._inputs, self._arguments = dict(inputs or {"x": "full"}), dict(arguments or {})
        self.tensors = tuple(self._inputs)
        self.required = tuple(name for name, given in self._arguments.items() if None not in given)
        if not name.isidentifier():
            raise HarnessError(f"an op's name must be a function's name, which {name!r} is not")
        for what, given, known in (
            ("input shape", self._inputs.values(), _SHAPES),
            ("dtype", dtypes, FLOATS),
            ("value recipe", values, RECIPES),
        ):
            if unknown := [item for item in given if item not in known]:
                raise HarnessError(
                    f"{name}: no {what} {unknown[0]!r}; there are {', '.join(known)}"
                )

    def aten(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._reference(*args, **kwargs)

    def dims(self, case: Case) -> tuple[int, ...]:
        return (len(case.shape) - 1,)

    def out_shape(self, case: Case) -> None:  # type: ignore[override]
        """Only the reference knows it, so the op is judged whole and not in pieces."""

    def input_shapes(self, case: Case) -> list[tuple[int, ...]]:
        return [_SHAPES[kind](case.shape) for kind in self._inputs.values()]

    def recipe_of(self, case: Case, tensor: int) -> str:
        return "normal" if tensor else case.values

    def inputs(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        tensors = []
        for index, shape in enumerate(self.input_shapes(case)):
            recipe = self.recipe_of(case, index)
            dims, seed = range(len(shape))[-1:], case.seed + 1000 * index
            made = make_values(recipe, shape, dims, getattr(torch, case.dtype), seed, device)
            tensors.append(place(shape, case.layout(index)).fitted(made))
        return tensors

    def expect(self, case: Case, *inputs: torch.Tensor) -> Expected:
        wide, named = self.call_args(case, [tensor.double() for tensor in inputs])
        ref, acc = self._reference(*wide, **named).double(), accumulator(inputs[0].dtype)
        if not ref.numel():
            return Expected(ref, ref)
        if self._scale:
            scale = finite(self._scale(ref, *wide, **named)).abs()
        else:
            size = finite(ref).abs() + self._sensitivity(ref, wide, named)
            rowwise = ref.shape == inputs[0].shape
            scale = size + (size.mean(-1, keepdim=True) if rowwise else size.mean())
        summing = _relative_sum_error(wide, acc) if self._mixes(ref, wide, named) else 0.0
        slack = (C * acc.eps + summing) * scale + acc.tiny
        # Where the formula cancels, its own float32 evaluation shows by how much.
        narrow, _ = self.call_args(case, [tensor.float() for tensor in inputs])
        drift = _worst_in_row(self._reference(*narrow, **named).double() - ref)
        return Expected(ref, slack + 4 * drift * (acc.eps / torch.finfo(torch.float32).eps))

    def gradient_slack(self, case: Case, at: Backward, tensor: int) -> torch.Tensor:
        due, dtype = at.gradients[tensor], at.inputs[0].dtype
        # A gradient is linear in the weights, so weights of mixed signs show its terms' size.
        wide, size = [x.double() for x in at.inputs], finite(due).abs()
        for trial in range(_TRIALS):
            mixed = make_values(
                "normal", at.weights.shape, (), torch.float64, trial + 7, due.device
            )
            size = size.maximum(finite(self.backward(case, wide, mixed).gradients[tensor]).abs())
        scale = size + (size.mean(-1, keepdim=True) if size.dim() else size)
        terms = max(self.length(case), case.numel // due.numel())  # a weight's sums over the rows
        eps = (C + math.sqrt(terms)) * accumulator(dtype).eps + 2 * torch.finfo(dtype).eps
        own = self.backward(case, at.inputs, at.weights).gradients[tensor]
        return eps * scale + 4 * _worst_in_row(own.double() - due)

    def _mixes(self, ref: torch.Tensor, inputs: Any, named: Any) -> bool:
        """Whether a result depends on other columns than its own, and so may hold a sum."""
        length = inputs[0].shape[-1]
        if ref.shape != inputs[0].shape:
            return True
        for side in (0, 1):
            moves = torch.arange(length, device=ref.device) % 2 == side
            moved = [
                x if kind == "rows" else torch.where(moves, 1.5 * x + 0.5, x)
                for x, kind in zip(inputs, self._inputs.values(), strict=True)
            ]
            change = finite(self._reference(*moved, **named).double() - ref)
            if change[..., ~moves].any():
                return True
        return False

    def _sensitivity(self, ref: torch.Tensor, inputs: Any, named: Any) -> torch.Tensor:
        """How far the result moves for a relative change of 1 in each input, to first order."""
        step, most = torch.finfo(torch.float32).eps, torch.zeros_like(ref)
        for trial in range(_TRIALS):
            moved = []
            for index, x in enumerate(inputs):
                noise = make_values(
                    "normal", x.shape, (), x.dtype, 100 * trial + index + 7, x.device
                )
                moved.append(x * (1 + step / 2 * noise))
            most = most.maximum(finite(self._reference(*moved, **named).double() - ref).abs())
        return most / step

    def arguments(self, case: Case) -> st.SearchStrategy[Mapping[str, Any]]:
        choices = {name: st.sampled_from(list(given)) for name, given in self._arguments.items()}
        return st.fixed_dictionaries(choices)

    def case(self, shape: Sequence[int], dim: int = -1, dtype: str = "float32") -> Case:
        first = {name: choices[0] for name, choices in self._arguments.items()}
        return super().case(shape, dim, dtype).with_args(**first)

    def is_well_defined(self, case: Case) -> bool:
        given = dict(case.args).keys() >= set(self.required)
        return (
            super().is_well_defined(case)
            and given
            and case.dtype in self.dtypes
            and case.numel < 2**28
        )

    def fixed_cases(self) -> Iterator[Case]:
        yield from super().fixed_cases()
        if "spike" in self.recipes:  # in a long row, a dropped peak hides in the sum's error
            yield from (self.case((1, n)).replace(values="spike") for n in (131072, 2**20 + 1))
        for choice in itertools.product(*self._arguments.values()):
            named = dict(zip(self._arguments, choice, strict=True))
            yield from (self.case((5, 37), -1, dtype).with_args(**named) for dtype in self.dtypes)

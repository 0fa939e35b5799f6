"""The calls of an op whose inputs are `full`, `last` or `rows`: those of an op over rows."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from hypothesis import strategies as st

from ...inputs.distributions import make_values
from ...inputs.layouts import place
from ...model.case import Case
from ..builtin.calls import RowCalls

VALUES = ("normal", "peak", "spike", "positive", "wide", "ramp", "offset", "nan")
_MORE_VALUES = ("ties", "zero_rows", "tiny", "halves", "negative", "thousands", "whole", "constant")
SHAPES: dict[str, Callable[[tuple[int, ...]], tuple[int, ...]]] = {
    "full": lambda shape: shape,
    "last": lambda shape: shape[-1:],
    "rows": lambda shape: shape[:-1],
}


class LastDimCalls(RowCalls):
    positional = ()
    min_rank = 1

    def __init__(
        self,
        name: str,
        inputs: Mapping[str, str],
        arguments: Mapping[str, Sequence[Any]],
        dtypes: Sequence[str],
        recipes: Sequence[str] | None,
    ) -> None:
        self.name, self.dtypes, self.recipes = name, tuple(dtypes), tuple(recipes or VALUES)
        self._inputs, self._arguments, self.tensors = inputs, arguments, tuple(inputs)
        self._more = () if recipes else _MORE_VALUES
        self.required = tuple(name for name, given in arguments.items() if None not in given)

    def dims(self, case: Case) -> tuple[int, ...]:
        return (len(case.shape) - 1,)

    def input_shapes(self, case: Case) -> list[tuple[int, ...]]:
        return [SHAPES[kind](case.shape) for kind in self._inputs.values()]

    def recipe_of(self, case: Case, tensor: int) -> str:
        return "normal" if tensor and case.values != "whole" else case.values

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        tensors = []
        for index, shape in enumerate(self.input_shapes(case)):
            recipe = self.recipe_of(case, index)
            dims, seed = range(len(shape))[-1:], case.seed + 1000 * index
            made = make_values(recipe, shape, dims, getattr(torch, case.dtype), seed, device)
            tensors.append(place(shape, case.layout(index)).fitted(made))
        return tensors

    def arguments(self, case: Case) -> st.SearchStrategy[Mapping[str, Any]]:
        choices = {name: st.sampled_from(list(given)) for name, given in self._arguments.items()}
        return st.fixed_dictionaries(choices)

    def keywords(self) -> Sequence[str]:
        return list(self._arguments)

    def case(self, shape: Sequence[int], dim: int = -1, dtype: str = "float32") -> Case:
        first = {name: choices[0] for name, choices in self._arguments.items()}
        return super().case(shape, dim, dtype).with_args(**first)

    def is_valid(self, case: Case) -> bool:
        given = dict(case.args).keys() >= set(self.required)
        fits = case.dtype in self.dtypes and case.numel < 2**28
        return super().is_valid(case) and given and fits

    def is_quick(self, case: Case) -> bool:
        return super().is_quick(case.replace(args={}))

    def fixed_cases(self) -> Iterator[Case]:
        yield from super().fixed_cases()
        if "spike" in self.recipes:  # in a long row, a dropped peak hides in the sum's error
            yield from (self.case((1, n)).replace(values="spike") for n in (131072, 2**20 + 1))
        for choice in itertools.product(*self._arguments.values()):
            named = dict(zip(self._arguments, choice, strict=True))
            yield from (self.case((5, 37), -1, dtype).with_args(**named) for dtype in self.dtypes)
        for recipe, dtype in itertools.product(self._more, self.dtypes):
            yield self.case((5, 37), -1, dtype).replace(values=recipe)
            if recipe in ("ties", "whole"):
                yield self.case((2, 4097), -1, dtype).replace(values=recipe)

    def describe(self) -> dict[str, Any]:
        parts = [f"{name}: {kind}" for name, kind in self._inputs.items()]
        parts += [f"{n}={' or '.join(map(repr, given))}" for n, given in self._arguments.items()]
        return {"signatures": [f"{self.name}({', '.join(parts)})"]}

    def gradient_cases(self) -> Iterator[Case]:
        yield from super().gradient_cases()
        yield from (self.case(shape) for shape in ((1, 6145), (3, 70001), (1025, 3)))

    def outer_dims(self, case: Case) -> list[dict[int, int]]:
        """For each dim of the case but the last, the tensors that have it."""
        kinds = list(enumerate(self._inputs.values()))
        return [
            {at: dim for at, kind in kinds if kind != "last"} for dim in range(len(case.shape) - 1)
        ]

    def miniature(self, case: Case) -> Case:
        return case.replace(
            shape=[*(min(n, 3) for n in case.shape[:-1]), min(case.shape[-1], 64)], layouts=()
        )

"""Calls whose tensors all follow one shape, and are seen as rows."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from hypothesis import strategies as st

from ...inputs import random_cases as strategies
from ...inputs.call import Call, TensorArg
from ...inputs.distributions import DISTRIBUTIONS, make_values
from ...inputs.layouts import place
from ...judging.spec import Calls
from ...model.case import FLOATS, LAYOUTS, STREAMS, Case
from ...model.errors import HarnessError
from ...project.config import dtype_named, one_of
from . import fixed, shrinking

_QUICK_ELEMENTS = 2**13
_INTERPRETER_SWEEP = 2**15
_KEYWORDS = ("dtype", "layout", "values", "seed", "gradient", "store")


class RowCalls(Calls):
    name: str
    tensors: tuple[str, ...] = ("x",)
    positional: tuple[str, ...] = ("dim",)  # arguments passed by position, in order
    required: tuple[str, ...] = ("dim",)
    dtypes: tuple[str, ...] = FLOATS
    recipes: tuple[str, ...] = ("normal",)  # the plainest first
    min_rank = 0
    random = False  # fills its argument with draws
    reduces = False  # gives one value a row
    many_dims = False  # `dim` may be a list
    casts = False  # takes `dtype=`

    def dims(self, case: Case) -> tuple[int, ...]:
        """The reduced dims, counted from the front."""
        dim, rank = case.arg("dim", ()), len(case.shape)
        asked = (dim,) if isinstance(dim, int) else dim or range(rank)
        return tuple(sorted({d % rank for d in asked})) if rank else ()

    def length(self, case: Case) -> int:
        return math.prod(case.shape[dim] for dim in self.dims(case))

    def elements(self, case: Case) -> int:
        return case.numel

    def call_args(self, case: Case, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        named = {name: _decode(name, value) for name, value in case.args}
        positional = [named.pop(name) for name in self.positional if name in named]
        return [*tensors, *positional], named

    def call(self, case: Case) -> Call:
        tensors = [
            TensorArg(name, shape, case.dtype, case.layout(at), self.recipe_of(case, at))
            for at, (name, shape) in enumerate(
                zip(self.tensors, self.input_shapes(case), strict=True)
            )
        ]
        args, kwargs = self.call_args(case, tensors)
        return Call(case.op, tuple(args), kwargs, case.seed, case.scenario)

    def input_shapes(self, case: Case) -> list[tuple[int, ...]]:
        return [case.shape] * len(self.tensors)

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        return [self.values(case, 0, case.values, case.dtype, device)]

    def recipe_of(self, case: Case, tensor: int) -> str:
        return "" if self.random else case.values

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

    def is_valid(self, case: Case) -> bool:
        return len(case.shape) >= self.min_rank and not case.names

    def strategy(self, max_elements: int, dtypes: Sequence[str]) -> st.SearchStrategy[Case]:
        shapes = strategies.shapes(max_elements, self.min_rank)
        return strategies.cases(
            self.name, shapes, dtypes, self.arguments, self.recipes_for, len(self.tensors)
        ).filter(self.is_valid)

    def fixed_cases(self) -> Iterator[Case]:
        yield from fixed.row_cases(self)

    def is_quick(self, case: Case) -> bool:
        if case.numel <= _QUICK_ELEMENTS or case.scenario == STREAMS:
            return True
        plain = case.dtype == "float32" and case.values in self.recipes[:2] and not case.layouts
        return plain and case.shape in fixed.QUICK_SHAPES and len(case.args) <= 1

    def standard_cases(self) -> Iterator[Case]:
        yield from fixed.standard_row_cases(self)

    def gradient_cases(self) -> Iterator[Case]:
        if not self.random:
            yield from (c for c in fixed.gradient_cases(self) if len(c.shape) >= self.min_rank)

    def timed_cases(self, seed: int, small: bool) -> Iterator[Case]:
        for case in (*self.standard_cases(), *self._generated_sweep(seed)):
            yield _cut(case) if small else case

    def _generated_sweep(self, seed: int) -> Iterator[Case]:
        """Shapes outside the standard list, half of them masked where the op takes -inf.

        They come from `random.random`, whose stream Python keeps: hypothesis's changes with its
        version, and a series of timings would lose its cases.
        """
        draw = random.Random(seed).random
        for turn in range(6):
            length, size = int(2 ** (2 + 2.6 * (turn + draw()))), 2 ** (22 + 4 * draw())
            shape = [max(1, int(size / length)), length]
            dim = 0 if draw() < 0.25 else 1
            dtype = ("float16", "float32", "bfloat16")[turn % 3]
            case = self.case(shape if dim else shape[::-1], dim, dtype)
            yield case.replace(values="masked") if turn % 2 and "masked" in self.recipes else case

    def from_keywords(self, shape: Any, dtype: str, keywords: Mapping[str, Any]) -> Case:
        if not isinstance(shape, Sequence) or not all(type(n) is int and n >= 0 for n in shape):
            raise HarnessError(f"a shape is a sequence of sizes, such as (4, 33), not {shape!r}")
        named = dict(keywords)
        layout = one_of("layout", named.pop("layout", "contiguous"), LAYOUTS)
        values = named.pop("values", "")
        known = [*self.positional, *self.keywords(), *_KEYWORDS]
        if self.random:
            known.append("generator")
        if self.casts:
            known.append("out_dtype")
        for name in named:
            one_of(f"keyword for {self.name}", name, known)
        named["dtype"] = named.pop("out_dtype", None)
        named = {k: dtype_named(v) if v and k.endswith("dtype") else v for k, v in named.items()}
        case = self.case(shape, -1, dtype).with_args(**named)
        values = one_of(
            "value recipe", values or self.recipes_for(case)[0], {*DISTRIBUTIONS, *self.recipes}
        )
        return case.replace(layouts=[layout] * len(self.tensors), values=values)

    def keywords(self) -> Sequence[str]:
        """The arguments that are passed by name."""
        return ()

    def resize_order(self, case: Case) -> list[int]:
        return sorted(range(len(case.shape)), key=lambda dim: dim in self.dims(case))

    def simpler(self, case: Case) -> Iterator[Case]:
        return shrinking.simpler(self, case)

    def traits(self, case: Case) -> list[str]:
        return shrinking.traits(self, case)

    def extents(self, case: Case) -> dict[str, int]:
        length, along = self.length(case), "dim" in self.positional or self.min_rank
        row = "a row of at least {:,} elements" if along else "at least {:,} elements"
        return {row: length, "at least {:,} rows": case.numel // max(length, 1)}

    def describe(self) -> dict[str, Any]:
        names = [*self.tensors, *self.positional, *self.keywords()]
        if self.casts:
            names.append("dtype")
        return {"signatures": [f"{self.name}({', '.join(names)})"]}


def _cut(case: Case) -> Case:
    """The case with its sizes halved in turn until the interpreter can bear it."""
    shape = list(case.shape)
    target = min(_INTERPRETER_SWEEP, max(case.numel >> 12, 256))
    while math.prod(shape) > target:
        axis = 0 if shape[0] > 8 else shape.index(max(shape))
        shape[axis] = shape[axis] // 2 | shape[axis] % 2
    return case.replace(shape=shape)


def _decode(name: str, value: Any) -> Any:
    if name.endswith("dtype"):
        return getattr(torch, value)
    if value in ("inf", "nan"):  # JSON has no such numbers
        return float(value)
    return list(value) if isinstance(value, tuple) else value

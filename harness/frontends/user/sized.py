"""The calls of an op whose tensors have named sizes."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from hypothesis import strategies as st

from ...inputs.call import Call, TensorArg, map_leaves
from ...inputs.distributions import DISTRIBUTIONS, make_values
from ...inputs.layouts import place
from ...inputs.traits import common_traits
from ...judging.spec import Calls
from ...model.case import FLOATS, LAYOUTS, Case, shares_memory
from ...model.errors import HarnessError
from ...project.config import one_of
from . import domains, sized_cases, sized_sweep
from . import signature as kinds
from .domains import PLAIN
from .signature import ABSENT, CaseDtype, Choice, Dim, Given, Signature, Sizes, TensorSpec, label_of


@dataclass(frozen=True)
class Definition:
    """What a signature leaves to the spec's own file."""

    name: str
    reference: Callable[..., Any]
    arguments: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the reference's parameters
    makers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    recipes: Sequence[str] | None = None
    example_leaves: Callable[[int], Sequence[Any]] = lambda example: ()


class SizedCalls(Calls):
    def __init__(self, definition: Definition, signatures: Sequence[Signature]) -> None:
        self.definition, self.signatures, self.name = definition, signatures, definition.name
        self.dtypes = tuple(dict.fromkeys(d for each in signatures for d in each.dtypes))

    def signature(self, case: Case) -> Signature:
        return self.signatures[case.example]

    def case(self, example: int = 0, dtype: str = "", sizes: Sizes | None = None) -> Case:
        """The plainest case with these sizes, or the nearest that the op takes."""
        signature = self.signatures[example]
        firsts = {name: label_of(choices[0]) for name, choices in self.definition.arguments.items()}
        case = Case(self.name, (), dtype or signature.dtypes[0], example=example)
        small = {size.name: size.small or size.example for size in signature.sizes}
        return self.with_sizes(case.with_args(**firsts), {**small, **(sizes or {})})

    def with_sizes(self, case: Case, sizes: Sizes) -> Case:
        signature, wanted = self.signature(case), {**case.sizes, **sizes}
        fitted = signature.related({s.name: s.nearest(wanted[s.name]) for s in signature.sizes})
        return case.replace(names=list(fitted), shape=list(fitted.values()))

    def resized(self, case: Case, axis: int, size: int) -> Case:
        return self.with_sizes(case, {case.names[axis]: size})

    def tensors(self, case: Case) -> list[TensorSpec]:
        return [t for t in self.signature(case).tensors if case.arg(t.name) != ABSENT]

    def special_recipes(self, case: Case, tensor: TensorSpec) -> Sequence[str]:
        if self.definition.recipes is not None and tensor.domain == kinds.ANY:
            return self.definition.recipes
        floats = (t for t in self.signature(case).tensors if t.domain == kinds.ANY)
        return domains.special_recipes(tensor, next(floats, None) == tensor)

    def _recipe(self, case: Case, tensor: TensorSpec) -> str:
        """`case.values` is a recipe for every tensor that has it, or `name:recipe` for one."""
        target, _, recipe = case.values.rpartition(":")
        if target == tensor.name or (not target and recipe in self.special_recipes(case, tensor)):
            return recipe
        recipes = self.definition.recipes if tensor.domain == kinds.ANY else None
        return recipes[0] if recipes else PLAIN

    def _argument(self, case: Case, name: str) -> Any:
        label, choices = case.arg(name), self.definition.arguments[name]
        same = (c for c in choices if label_of(c) == label and type(label_of(c)) is type(label))
        return next(same, label)

    def call(self, case: Case) -> Call:
        sizes, places = case.sizes, {t.name: at for at, t in enumerate(self.tensors(case))}

        def made(leaf: Any) -> Any:
            if isinstance(leaf, TensorSpec) and leaf.name in places:
                recipe, layout = self._recipe(case, leaf), case.layout(places[leaf.name])
                values = leaf.domain if recipe == PLAIN and leaf.domain != kinds.ANY else recipe
                described = (leaf.shape(sizes), leaf.dtype or case.dtype, layout, values)
                return TensorArg(leaf.name, *described, leaf.gradient)
            if isinstance(leaf, Choice):
                return self._argument(case, leaf.name)
            if isinstance(leaf, Given):
                return self.definition.example_leaves(case.example)[leaf.source]
            if isinstance(leaf, CaseDtype):
                return getattr(torch, case.dtype)
            if isinstance(leaf, Dim):
                return leaf.at(sizes)
            return None if isinstance(leaf, TensorSpec) else leaf

        signature = self.signature(case)
        args, kwargs = map_leaves(made, (signature.args, dict(signature.kwargs)))
        return Call(case.op, args, kwargs, case.seed, case.scenario)

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        made = []
        for at, tensor in enumerate(self.tensors(case)):
            values = self._values(case, tensor, case.seed + 1000 * at, device)
            made.append(place(values.shape, case.layout(at)).fitted(values))
        return made

    def _values(self, case: Case, tensor: TensorSpec, seed: int, device: torch.device) -> Any:
        dtype, shape = getattr(torch, tensor.dtype or case.dtype), tensor.shape(case.sizes)
        if tensor.domain == kinds.MADE:
            return self._made_by_user(case, tensor, dtype, seed).to(device, dtype)
        if tensor.domain in (kinds.EXAMPLE, kinds.STATE):
            values = self.definition.example_leaves(case.example)[tensor.source].detach().to(device)
            fresh = tensor.domain == kinds.STATE and values.is_floating_point() and values.numel()
            if fresh and values.min() == values.max():  # a weight of 1 hides whether it is used
                values = values + make_values("unit", shape, (), torch.float32, seed, device) - 0.5
            return values.to(dtype)
        ignored = [
            self.scalar(case, each) if isinstance(each, str) else each for each in tensor.ignored
        ]
        ignored = [each for each in ignored if type(each) is int]
        return domains.make(
            tensor, self._recipe(case, tensor), case.sizes, dtype, seed, device, ignored
        )

    def scalar(self, case: Case, name: str) -> Any:
        if name in self.definition.arguments:
            return self._argument(case, name)
        return {**self.definition.defaults, **self.signature(case).scalars}.get(name)

    def _made_by_user(self, case: Case, tensor: TensorSpec, dtype: torch.dtype, seed: int) -> Any:
        maker, shape = self.definition.makers[tensor.name], tensor.shape(case.sizes)
        offered = {"shape": shape, "dtype": dtype, **case.sizes}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                wanted = inspect.signature(maker).parameters
            except ValueError:  # such as `torch.rand`
                values = maker(shape)
            else:
                values = maker(**{name: offered[name] for name in wanted if name in offered})
        if not isinstance(values, torch.Tensor) or values.shape != shape:
            found = getattr(values, "shape", values)
            raise ValueError(f"`make=` of {tensor.name} gives {found}, not a tensor of {shape}")
        return values.detach()

    def is_valid(self, case: Case) -> bool:
        if case.example >= len(self.signatures):
            return False
        signature, sizes = self.signature(case), case.sizes
        if case.names != tuple(signature.by_name) or case.dtype not in signature.dtypes:
            return False
        if (
            not all(s.takes(sizes[s.name]) for s in signature.sizes)
            or signature.related(sizes) != sizes
        ):
            return False
        for at, tensor in enumerate(self.tensors(case)):
            shape = tensor.shape(sizes)
            no_index = tensor.below and tensor.below.at(sizes) <= 0 and math.prod(shape)
            keeps_values = tensor.domain in (
                kinds.EXAMPLE,
                kinds.MADE,
                kinds.SORTED,
                kinds.PROBABILITIES,
            )
            if no_index or min(shape, default=0) < 0:
                return False
            if (tensor.changed or keeps_values) and shares_memory(case.layout(at)):
                return False
        return all(
            name in dict(case.args) or None in c for name, c in self.definition.arguments.items()
        )

    @functools.cached_property
    def _fixed(self) -> dict[Case, bool]:
        """With whether each is quick."""
        return sized_cases.merged(sized_cases.fixed_cases(self))

    @functools.cached_property
    def _gradient(self) -> dict[Case, bool]:
        return sized_cases.merged(sized_cases.gradient_cases(self))

    def fixed_cases(self) -> Iterator[Case]:
        return iter(self._fixed)

    def gradient_cases(self) -> Iterator[Case]:
        return iter(self._gradient)

    def is_quick(self, case: Case) -> bool:
        return self._fixed.get(case, False) or self._gradient.get(case, False)

    def in_dtypes(self, cases: Sequence[Case], dtypes: Sequence[str]) -> Sequence[Case]:
        """Most cases are in one dtype, so they move to a chosen one if that is left out."""
        if not (chosen := [dtype for dtype in self.dtypes if dtype in dtypes]):
            return cases
        moved = (case if case.dtype in chosen else case.replace(dtype=chosen[0]) for case in cases)
        return list(filter(self.is_valid, moved))

    def strategy(self, max_elements: int, dtypes: Sequence[str]) -> st.SearchStrategy[Case]:
        return sized_cases.drawn_cases(self, max_elements, dtypes).filter(self.is_valid)

    def timed_cases(self, seed: int, small: bool) -> Iterator[Case]:
        return sized_sweep.timed_cases(self, small)

    def typed_case(self, shape: Sizes | Sequence[int], dtype: str) -> Case:
        """With these named sizes, or this shape of the first tensor; others are the example's."""
        errors = []
        for example, signature in enumerate(self.signatures):
            try:
                given = shape if isinstance(shape, Mapping) else _solved(signature, shape)
                for name, value in given.items():
                    size = signature.by_name[
                        one_of(f"size of {self.name}", name, signature.by_name)
                    ]
                    if type(value) is not int or not size.takes(value):
                        raise HarnessError(f"{self.name} does not take {name}={value} ({size})")
                sizes = {**{s.name: s.example for s in signature.sizes}, **given}
                own = dtype if signature.dtypes[0] in FLOATS else signature.dtypes[0]
                case = self.case(example, own, sizes)
                if changed := [name for name in given if case.sizes[name] != given[name]]:
                    raise HarnessError(f"{self.name} needs {signature.by_name[changed[0]]}")
                return case
            except HarnessError as error:
                errors.append(error)
        raise errors[0]

    def from_keywords(self, shape: Any, dtype: str, keywords: Mapping[str, Any]) -> Case:
        named = dict(keywords)
        layout = one_of("layout", named.pop("layout", "contiguous"), LAYOUTS)
        values = named.pop("values", PLAIN)
        sizes = {n: named.pop(n) for s in self.signatures for n in s.by_name if n in named}
        case = self.typed_case(sizes if shape is None else shape, dtype)
        optional = [tensor.name for tensor in self.tensors(case) if tensor.optional]
        for name in named:
            one_of(
                f"keyword for {self.name}",
                name,
                [*self.definition.arguments, *optional, *case.names],
            )
        special = {r for tensor in self.tensors(case) for r in self.special_recipes(case, tensor)}
        if values != PLAIN and values not in special:
            values = one_of("value recipe", values, {*DISTRIBUTIONS, *special})
            values = f"{self.tensors(case)[0].name}:{values}"
        labels = {n: ABSENT if n in optional else label_of(v) for n, v in named.items()}
        case = case.with_args(**labels).replace(values=values)
        return case.replace(layouts=[layout] * len(self.tensors(case)))

    def resize_order(self, case: Case) -> list[int]:
        leading = self.signature(case).is_leading
        return sorted(range(len(case.names)), key=lambda axis: not leading(case.names[axis]))

    def smaller_sizes(self, case: Case, axis: int) -> Sequence[int]:
        size = self.signature(case).sizes[axis]
        if size.allowed:
            return [value for value in size.allowed if value < case.shape[axis]]
        return range(size.nearest(1), case.shape[axis], size.step)

    def simpler(self, case: Case) -> Iterator[Case]:
        plain = self.case(case.example)
        yield from (case.with_args(**{name: plain.arg(name)}) for name in self.definition.arguments)
        yield case.replace(dtype=plain.dtype)
        yield case.replace(values=PLAIN)

    def traits(self, case: Case) -> list[str]:
        signature, plain, call = self.signature(case), self.case(case.example), self.call(case)
        names = dict.fromkeys(name for name, _ in (*plain.args, *case.args))
        found = [
            f"`{name}={case.arg(name)}`" for name in names if case.arg(name) != plain.arg(name)
        ]
        found += [
            f"{s.name} above 1" for s in signature.sizes if s.either and case.sizes[s.name] > 1
        ]
        if case.example:
            found.append(f"the form of example {case.example + 1}")
        return found + common_traits(case, call, (tensor.values for tensor in call.tensors))

    def extents(self, case: Case) -> dict[str, int]:
        sizes = zip(self.signature(case).sizes, case.shape, strict=True)
        return {f"{s.name} of at least {{:,}}": n * (n > s.nearest(1)) for s, n in sizes}

    def length(self, case: Case) -> int:
        return math.prod(self.call(case).tensors[0].shape[-1:])

    def describe(self) -> dict[str, Any]:
        return {
            "signatures": [s.text(self.name, self.definition.arguments) for s in self.signatures],
            "sizes": [[str(size) for size in s.sizes] for s in self.signatures],
            "notes": list(dict.fromkeys(note for s in self.signatures for note in s.notes)),
        }

    def outer_dims(self, case: Case) -> list[dict[int, int]]:
        """For each size, the dim of each tensor that it alone is the outermost factor of."""
        found = []
        for name in case.names:
            places = [
                (at, dim, each)
                for at, tensor in enumerate(self.tensors(case))
                for dim, each in enumerate(tensor.dims)
                if name in each.names
            ]
            outermost = all(each.names[0] == name and not each.plus for _, _, each in places)
            outermost &= not any(t.below and name in t.below.names for t in self.tensors(case))
            dims = {at: dim for at, dim, _ in places}
            found.append(dims if outermost and len(dims) == len(places) else {})
        return found

    def miniature(self, case: Case) -> Case:
        sizes = self.signature(case).sizes
        return self.with_sizes(
            case, {s.name: min(case.sizes[s.name], max(s.small, 2 * s.step)) for s in sizes}
        )


def _solved(signature: Signature, shape: Any) -> dict[str, int]:
    first = signature.tensors[0]
    if isinstance(shape, Sequence) and len(shape) == len(first.dims):
        sizes = {size.name: size.example for size in signature.sizes}
        solved = {}
        for dim, value in zip(first.dims, shape, strict=True):
            if dim.names and type(value) is int:
                unit = dim.at({**sizes, dim.names[0]: 1}) - dim.plus
                solved[dim.names[0]] = (value - dim.plus) // max(unit, 1)
        if first.shape(sizes | solved) == tuple(shape):
            return solved
    names = ",".join(f"{size.name}={size.example}" for size in signature.sizes)
    raise HarnessError(f"the shape {shape} does not fit {first}; name the sizes, as in {names}")

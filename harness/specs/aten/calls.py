"""The calls of an aten overload, and how one of them shrinks."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from hypothesis import strategies as st

from ...errors import HarnessError
from ...model.call import Call, TensorArg, map_leaves
from ...model.case import FLOATS, FOLLOWS, INTEGERS, LAYOUTS, Case, shares_memory
from ..spec import Calls
from ..traits import common_traits
from . import arguments, catalogue, schemas
from .families import NO_ENDS, family_of
from .operands import BACKWARD_OF, Operand, leaves_of, operand, operands, substituted, with_operands

_DRAWN_SIZES = (2, 3, 7, 8, 15, 16, 31, 33, 63, 64, 65, 127, 129, 255, 257, 509, 1023, 2053)


@functools.lru_cache(maxsize=2048)
def _call(case: Case, _: str) -> Call:
    """The case's id is part of the key, since 1, 1.0 and True are equal."""
    turns = itertools.count()

    def laid_out(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, TensorArg)
        return dataclasses.replace(leaf, layout=case.layout(next(turns))) if is_tensor else leaf

    given = schemas.as_dispatched(schemas.overload(case.op), arguments.described(case))
    args, kwargs = map_leaves(laid_out, given)
    return Call(case.op, args, kwargs, case.seed, case.scenario)


class AtenCalls(Calls):
    dtypes = (*FLOATS, *INTEGERS)
    share_drawn = 0.2

    def __init__(self, name: str) -> None:
        self.name, self._op = name, schemas.overload(name)

    def call(self, case: Case) -> Call:
        plain = case.replace(seed=0) if case.seed else case
        return dataclasses.replace(_call(plain, plain.id), seed=case.seed)

    def inputs(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        """On the CPU, where the reference is run: the device's own aten may be the one on trial."""
        return arguments.inputs(case)

    def is_well_defined(self, case: Case) -> bool:
        if case.values == "ends" and NO_ENDS.search(schemas.stem(self.name)):
            return False
        if any(each.below == 0 and each.numel for each in operands(case).values()):
            return False
        if not arguments.is_derived(case) and not case.layouts:
            return True
        try:
            tensors = self.call(case).tensors
        except Exception:  # the forward op, or the functional one, refuses it
            return False
        written = {
            a.name for a in self._op._schema.arguments if a.alias_info and a.alias_info.is_write
        }
        for at, tensor in enumerate(tensors):
            keeps_values = tensor.values != case.values or (at and case.arg(BACKWARD_OF))
            if shares_memory(tensor.layout) and (keeps_values or tensor.name in written):
                return False
        return True

    def fixed_cases(self) -> Iterator[Case]:
        return iter(catalogue.cases_of(self.name).fixed)

    def is_quick(self, case: Case) -> bool:
        return catalogue.cases_of(self.name).fixed.get(case, False)

    def gradient_cases(self) -> Iterator[Case]:
        """A backward op is an overload of its own."""
        return iter(())

    def timed_cases(self, seed: int, small: bool) -> Iterator[Case]:
        own = catalogue.cases_of(self.name)
        return iter(own.timed_small if small else own.timed)

    def in_dtypes(self, cases: Sequence[Case], dtypes: Sequence[str]) -> Sequence[Case]:
        """Most cases are in one dtype, so they move to a chosen one if that is left out."""
        taken = {case.dtype for case in catalogue.cases_of(self.name).fixed}
        chosen = [dtype for dtype in dtypes if dtype in taken]

        def moved(case: Case) -> Case:
            alike = (dtype for dtype in chosen if (dtype in FLOATS) == (case.dtype in FLOATS))
            return case if case.dtype in chosen else case.replace(dtype=next(alike, case.dtype))

        return list(filter(self.is_well_defined, map(moved, cases))) if chosen else cases

    def strategy(self, max_elements: int, dtypes: Sequence[str]) -> st.SearchStrategy[Case]:
        bases = catalogue.cases_of(self.name).resizable
        if not (bases := [base for base in bases if base[0].dtype in dtypes]):
            return st.nothing()

        @st.composite
        def drawn(draw: st.DrawFn) -> Case:
            plain, free = draw(st.sampled_from(bases))
            case, sizes = plain, draw(st.permutations(_DRAWN_SIZES))
            for old, new in zip(free, (size for size in sizes if size not in free), strict=False):
                larger = substituted(case, old, new)
                fits = self.work(larger) <= max_elements and not self._holds_size(case, new)
                case = larger if fits and new > old else case
            layouts = st.sampled_from(("contiguous", "contiguous", *LAYOUTS))
            count = len(self.call(plain).tensors)
            case = case.replace(
                layouts=[draw(layouts) for _ in range(count)], seed=draw(st.integers(0, 999))
            )
            return case if self.is_well_defined(case) else plain

        return drawn()

    def from_keywords(self, shape: Any, dtype: str, keywords: Mapping[str, Any]) -> Case:
        """The plainest case whose first tensor can have this shape."""
        named = dict(keywords)
        layout, recipe = named.pop("layout", "contiguous"), named.pop("values", None)
        if unknown := set(named) - set(schemas.parameters(self._op)):
            raise HarnessError(f"{self.name} has no argument {min(unknown)}")
        for case, free in catalogue.cases_of(self.name).resizable:
            wanted = dict(zip(case.shape, shape or case.shape, strict=False))
            for old in (old for old in free if old in wanted):  # by way of sizes that no case has
                case = substituted(case, old, 2**40 + old)
            for old, new in wanted.items():
                case = substituted(case, 2**40 + old, new)
            if shape is None or case.shape == tuple(shape):
                case = case.with_args(**named).replace(dtype=dtype, values=recipe or case.values)
                return case.replace(layouts=[layout] * len(operands(case)))
        raise HarnessError(f"no call of {self.name} in the catalogue takes the shape {shape}")

    def _sizes(self, case: Case) -> list[int]:
        held = (size for each in operands(case).values() for size in each.shape)
        return list(dict.fromkeys([*case.shape, *held]))

    def _holds_size(self, case: Case, size: int) -> bool:
        return size in self._sizes(case)

    def work(self, case: Case) -> int:
        largest = max((each.numel for each in operands(case).values()), default=0)
        return max(largest, math.prod(self._sizes(case)))

    def elements(self, case: Case) -> int:
        return max([case.numel, *(each.numel for each in operands(case).values())])

    def resize_order(self, case: Case) -> list[int]:
        return list(range(len(case.shape)))

    def resized(self, case: Case, axis: int, size: int) -> Case:
        return substituted(case, case.shape[axis], size)

    def simpler(self, case: Case) -> Iterator[Case]:
        for size in (size for size in self._sizes(case) if size not in case.shape):
            yield from (substituted(case, size, n) for n in (1, 2, size // 2 + 1) if n < size)
        if case.dtype != "float32":
            yield case.replace(
                dtype="float32", values="normal" if case.values == "ends" else case.values
            )
        yield case.replace(values="normal")
        mixed = {name: own._replace(dtype=FOLLOWS) for name, own in self._mixed(case).items()}
        yield with_operands(case, mixed)
        yield from (case.with_args(**{name: None}) for name in self._options(case))

    def _mixed(self, case: Case) -> dict[str, Operand]:
        return {n: x for n, x in operands(case).items() if x.is_data and x.dtype != FOLLOWS}

    def _options(self, case: Case) -> list[str]:
        """The arguments that are given, and need not be."""
        known = schemas.parameters(schemas.overload(case.arg(BACKWARD_OF) or case.op))
        given = dict.fromkeys(name for name, _, value in leaves_of(case) if value != FOLLOWS)
        return [name for name in given if schemas.is_optional(known[name])]

    def traits(self, case: Case) -> list[str]:
        held = operands(case).values()
        numbers = (
            not operand(value) and value != "None"
            for name, _, value in leaves_of(case)
            if name in (own := schemas.parameters(self._op))
            and schemas.kind_of(own[name]) == "Tensor"
        )
        conditions = {
            "integers": case.dtype in INTEGERS and case.dtype != "bool",
            "bools": case.dtype == "bool",
            "integers at their ends": case.values == "ends",
            "special values": case.values == "specials",
            "mixed dtypes": bool(self._mixed(case)),
            "a number for a tensor": any(numbers),
            "a 0-d tensor": any(not each.shape for each in held),
        }
        return [
            *common_traits(case, self.call(case), [case.values]),
            *(trait for trait, holds in conditions.items() if holds),
            *(f"`{name}`" for name in self._options(case)),
        ]

    def extents(self, case: Case) -> dict[str, int]:
        return {"a size of at least {:,}": max(self._sizes(case), default=0)}

    def length(self, case: Case) -> int:
        return math.prod(case.shape[-1:])

    def call_text(self, case: Case) -> str:
        def shown(tree: Any) -> str:
            return f"[{', '.join(map(shown, tree))}]" if isinstance(tree, list) else str(tree)

        call = self.call(case)
        named = schemas.by_name(self._op, call.args, call.kwargs).items()
        parts = (
            shown(x) if isinstance(x, TensorArg) else f"{name}={shown(x)}" for name, x in named
        )
        forward = f", after {case.arg(BACKWARD_OF)}" if case.arg(BACKWARD_OF) else ""
        return f"{self.name}({', '.join(parts)}){forward}"

    def describe(self) -> dict[str, Any]:
        return {"signatures": [str(self._op._schema)], "family": family_of(self.name)}

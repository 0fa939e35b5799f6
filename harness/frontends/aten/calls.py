"""The calls of an aten overload, and how one of them shrinks."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from hypothesis import strategies as st

from ...inputs.call import Call, TensorArg, map_leaves
from ...inputs.traits import common_traits
from ...judging.spec import Calls
from ...model.case import FLOATS, FOLLOWS, INTEGERS, LAYOUTS, Case, shares_memory
from ...model.errors import HarnessError
from ...model.faults import Obstacle, not_checked
from . import arguments, catalogue, schemas
from .families import POINTWISE, family_of, is_undefined
from .operands import BACKWARD_OF, Operand, leaves_of, operand, operands, substituted, with_operands

_DRAWN_SIZES = (2, 3, 7, 8, 15, 16, 31, 33, 63, 64, 65, 127, 129, 255, 257, 509, 1023, 2053)
_DRAWN_LAYOUTS = st.sampled_from(("contiguous", "contiguous", *LAYOUTS))


def _is_saved(case: Case, tensor: TensorArg) -> bool:
    """Whether the forward op made it. Only a pointwise one can make it strided."""
    if not (forward := case.arg(BACKWARD_OF)) or family_of(forward) == POINTWISE:
        return False
    given = {"self", "input", *schemas.parameters(schemas.overload(forward))}
    return tensor.name.partition("[")[0] not in {*given, *schemas.outs(schemas.overload(case.op))}


def _size_made(case: Case) -> int:
    """About that of a result whose sizes are arguments."""
    stated = [x for name, _, x in leaves_of(case) if name in schemas.SIZE_NAMES and type(x) is int]
    return math.prod([*case.shape[: max(len(case.shape) - len(stated), 0)], *map(abs, stated)])


def _scales_agree(case: Case) -> bool:
    """An interpolation's scales, where it is given both, are those that gave its sizes."""
    scales = [value for name, _, value in leaves_of(case) if name.startswith("scales")]
    pairs = zip(scales, case.shape[2:], case.arg("output_size", ()), strict=False)
    return all(int(size * scale) == result for scale, size, result in pairs)


def _picks_at_a_tie(case: Case) -> bool:
    """The nearest element is the floor of a rounded quotient, which may be whole."""
    scales = [x for name, _, x in leaves_of(case) if name.startswith("scale") and type(x) is float]
    return "nearest" in case.op and any(
        ratio.denominator.bit_count() > 1 and size >= ratio.denominator / 2
        for scale, size in zip(scales, case.shape[2:], strict=False)
        for ratio in [Fraction(str(scale))]
    )


@contextlib.contextmanager
def _deriving() -> Iterator[None]:
    """The forward op, or the functional one, may refuse the case."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        reason = f"the reference raises {error}".partition("\n")[0]
        raise not_checked(reason, Obstacle.REFERENCE_REFUSES) from error


@functools.lru_cache(maxsize=2048)
def _call(case: Case, _: str) -> Call:
    """The case's id is part of the key, since 1, 1.0 and True are equal."""
    turns = itertools.count()

    def laid_out(leaf: Any) -> Any:
        if not isinstance(leaf, TensorArg):
            return leaf
        layout = case.layout(turn := next(turns))
        return leaf if turn and _is_saved(case, leaf) else dataclasses.replace(leaf, layout=layout)

    with _deriving():
        named = arguments.described(case)
    args, kwargs = map_leaves(laid_out, schemas.as_dispatched(schemas.overload(case.op), named))
    return Call(case.op, args, kwargs, case.seed, case.scenario)


class AtenCalls(Calls):
    dtypes = (*FLOATS, *INTEGERS)
    share_drawn = 0.2

    def __init__(self, name: str) -> None:
        self.name, self._op = name, schemas.overload(name)
        self._taken: Collection[Case] = ()  # by the reference, when the catalogue was built

    def call(self, case: Case) -> Call:
        plain = case.replace(seed=0) if case.seed else case
        return dataclasses.replace(_call(plain, plain.id), seed=case.seed)

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        """On the CPU, where the reference is run: the device's own aten may be the one on trial."""
        with _deriving():
            return arguments.inputs(case)

    def is_valid(self, case: Case) -> bool:
        if case in self._taken:
            return True
        if is_undefined(case) or not _scales_agree(case) or _picks_at_a_tie(case):
            return False
        if any(each.below == 0 and each.numel for each in operands(case).values()):
            return False
        if not arguments.is_derived(case) and not case.layouts:
            return True
        try:
            return self._suits(case, self.call(case).tensors)
        except Exception:
            return False

    def _suits(self, case: Case, tensors: Sequence[TensorArg]) -> bool:
        """Elements may share memory only where nothing is written, and any values will do."""
        written = {
            a.name for a in self._op._schema.arguments if a.alias_info and a.alias_info.is_write
        }
        for at, tensor in enumerate(tensors):
            keeps_values = tensor.values != case.values or (at and case.arg(BACKWARD_OF))
            if shares_memory(case.layout(at)) and (keeps_values or tensor.name in written):
                return False
        return True

    def fixed_cases(self) -> Iterator[Case]:
        self._taken = catalogue.cases_of(self.name).fixed
        return iter(self._taken)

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

        return list(filter(self.is_valid, map(moved, cases))) if chosen else cases

    def strategy(self, max_elements: int, dtypes: Sequence[str]) -> st.SearchStrategy[Case]:
        bases = catalogue.cases_of(self.name).resizable
        if not (bases := [base for base in bases if base[0].dtype in dtypes]):
            return st.nothing()

        @st.composite
        def drawn(draw: st.DrawFn) -> Case:
            plain, free = draw(st.sampled_from(bases))
            case, tensors = plain, self.call(plain).tensors
            for old in free:
                new = draw(st.sampled_from(_DRAWN_SIZES))
                if new > old and new not in free and new not in self._sizes(case):
                    larger = substituted(case, old, new)
                    fits = max(self.work(larger), _size_made(larger)) <= max_elements
                    case = larger if fits and _scales_agree(larger) else case
            layouts = [draw(_DRAWN_LAYOUTS) for _ in tensors]
            case = case.replace(layouts=layouts, seed=draw(st.integers(0, 999)))
            return case if self._suits(case, tensors) else case.replace(layouts=())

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

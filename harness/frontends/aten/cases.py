"""An overload's cases, grown from its forms. The reference has taken each of them."""

import contextlib
import itertools
import math
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...judging.oracles.trace import outputs_of
from ...model.case import FLOATS, FOLLOWS, INTEGERS, Case
from . import arguments, families, schemas, values
from .calls import AtenCalls
from .catalogue import Cases
from .operands import BACKWARD_OF, DIFFERENTIATE, edited, operands, stated_op, with_operands
from .sampling import has_known_distribution
from .sizes import Form

Tagged = Iterator[tuple[Case, bool]]  # with whether the `quick` profile has it
_ODD, _TILED = (37, 5, 3, 2, 2, 2, 2, 2), (131, 67, 2, 2, 1, 1, 1, 1)
_MOST_ELEMENTS, _MOST_WORK = 2**18, 2**24
_CPU, _META = torch.device("cpu"), torch.device("meta")
_SPECIAL = {
    families.POINTWISE: ("specials", "wide", "tiny", "halves"),
    families.INDEX: ("repeated", "nan"),
    families.RANDOM: (),
    families.CREATION: (),
    families.PRODUCT: ("whole", "positive"),
    families.NORM: ("negative", "constant", "nan"),
}
_USUAL = ("nan", "masked", "ties", "negative")
# Elements of a timed case's tensors: a medium and a large one.
_TIMED = {families.PRODUCT: (2**18, 2**22), families.SORT: (2**18, 2**22)}
_TIMED_USUALLY = (2**20, 2**24)


def _extents(tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [(x.shape, x.untyped_storage().nbytes()) for x in tensors]


class Reference:
    """`guard(function)` calls it where a crash, or a hang, is taken for a refusal."""

    def __init__(self, guard: Callable[[Callable[[], Any]], Any]) -> None:
        self._guard = guard

    def results(self, case: Case, device: torch.device = _CPU) -> list[Any] | None:
        def run() -> Any:
            signal.alarm(4)
            try:
                named = arguments.made(case, device)
                held = arguments.tensors_in(op := schemas.overload(case.op), named)
                before = _extents(held)
                result = arguments.call(op, named, device)
                # Some resize an argument, which between guard bands has no room for that.
                return result if before == _extents(held) else None
            finally:
                signal.alarm(0)

        with contextlib.suppress(Exception):
            found = [x for x in outputs_of(self._guard(run)) if x is not None]
            tensors = list(filter(torch.is_tensor, found))
            plain = all(
                x.layout == torch.strided and str(x.dtype)[6:] in FLOATS + INTEGERS for x in tensors
            )
            if found and plain and all(isinstance(x, torch.Tensor | int | float) for x in found):
                return tensors
        return None

    def works(self, case: Case) -> bool:
        sizes = [case.numel, *(each.numel for each in operands(case).values())]
        return max(sizes) <= 2**22 and self.results(case) is not None

    def gives_numbers(self, case: Case) -> bool:
        found = self.results(case)
        return found is not None and not any(
            x.isnan().double().mean() > 0.2 for x in found if x.numel()
        )


class _Grower:
    def __init__(self, name: str, examples: Sequence[Case], reference: Reference) -> None:
        self._reference, self._calls, self._family = (
            reference,
            AtenCalls(name),
            families.family_of(name),
        )
        self._stem = schemas.stem(name)
        self._op, self.forms = schemas.overload(name), []
        # If all values differ, any of them is a right mode, and so nothing would be compared.
        plain = ("ties",) if self._stem == "mode" else values.PLAIN
        for example in examples:
            candidates = (example.replace(values=distribution) for distribution in plain)
            self.forms.append(
                Form(next(filter(reference.gives_numbers, candidates), example), reference.works)
            )
        self.main = next((form for form in self.forms if form.sizes), self.forms[0])
        self.odd = self.sized(self.main, _ODD)

    @property
    def _is_dear(self) -> bool:
        """To judge: its reference is drawn from hundreds of times, or has many dims."""
        drawn = self._family == families.RANDOM and not has_known_distribution(self._stem)
        return drawn or self._family == families.POOLING

    def takes(self, case: Case, most: int = _MOST_ELEMENTS) -> bool:
        small = self._calls.elements(case) <= most and self._calls.work(case) <= max(
            most, _MOST_WORK
        )
        if not (small and self._calls.is_valid(case)):
            return False
        found = self._reference.results(case)
        return found is not None and all(x.numel() <= 4 * most for x in found)

    def _values(self, form: Form, wanted: Sequence[int]) -> list[int]:
        """`wanted` runs from the first tensor's last dim outwards, and then over the others."""
        first = next(iter(operands(form.example)), None)
        own = [
            at
            for at, size in enumerate(form.sizes)
            if first is None or any(leaf == first for leaf, _ in size.places)
        ]
        others = [at for at in range(len(form.sizes)) if at not in own]
        chosen = dict(zip(own[::-1], wanted, strict=False))
        chosen |= {at: wanted[1] + 4 * turn + 2 for turn, at in enumerate(others[:2])}
        return [chosen.get(at, size.example) for at, size in enumerate(form.sizes)]

    def sized(self, form: Form, wanted: Sequence[int]) -> Case:
        """Some sizes may not go below the example's, and a kernel's window may not grow."""
        first = self._values(form, wanted)
        least = [max(n, size.example) for n, size in zip(first, form.sizes, strict=True)]
        tries = [first, least, *(least[:count] for count in reversed(range(len(least))))]
        return next(filter(self.takes, map(form.at, tries)), form.example)

    def varied(self, form: Form, at: int, value: int) -> Iterator[Case]:
        for others in (
            [2 + n for n in range(len(form.sizes))],
            [2] * len(form.sizes),
            [size.example for size in form.sizes],
        ):
            yield form.at([*others[:at], value, *others[at + 1 :]])

    def dtypes(self) -> list[str]:
        floats = self._family in families.FLOATS_ONLY or self._stem in families.NO_INTEGERS
        listed = FLOATS if floats else FLOATS + INTEGERS
        follows = FOLLOWS in str(self.odd.args) or self._family == families.CREATION
        return [dtype for dtype in listed if follows and self.takes(self.in_dtype(self.odd, dtype))]

    def in_dtype(self, case: Case, dtype: str) -> Case:
        """Scalars become whole beside integers, which PyTorch would cast to or refuse."""
        if dtype in FLOATS or case.dtype not in FLOATS:
            return case.replace(dtype=dtype)
        known = schemas.parameters(stated_op(case))

        def whole(name: str, _: str, value: Any) -> Any:
            return (
                math.ceil(abs(value))
                if type(value) is float and schemas.kind_of(known[name]) == "number"
                else value
            )

        unsigned = dtype in ("uint8", "bool")
        case = edited(case, whole).replace(dtype=dtype)
        return edited(
            case,
            lambda n, _, x: (
                abs(x)
                if unsigned and type(x) is int and schemas.kind_of(known[n]) == "number"
                else x
            ),
        )

    def fixed(self) -> Tagged:
        """The likeliest to show a fault come first."""
        dtypes, tiled = self.dtypes(), self.sized(self.main, _TILED)
        yield self.odd, True
        yield tiled, True
        yield from self._layouts()
        given: set[str] = set()
        for turn, form in enumerate(self.forms):
            names = {name for name, _ in form.example.args}
            yield self.sized(form, _ODD), turn < 4 or not names <= given
            given |= names
        for dtype in dtypes:
            yield self.in_dtype(self.odd, dtype), dtype in ("bfloat16", "int32")
            if (
                dtype in ("int64", "int32", "int8", "uint8", "bool")
                and self._family != families.RANDOM
            ):
                yield self.in_dtype(self.odd, dtype).replace(values="ends"), False
        if self.odd.dtype in FLOATS:
            for turn, recipe in enumerate(_SPECIAL.get(self._family, _USUAL)):
                # Which way NaN takes a gradient differs even within one of aten's kernels.
                if not (self.odd.arg(BACKWARD_OF) and recipe in ("nan", "specials", "masked")):
                    yield self.odd.replace(values=recipe), turn == 0
        yield from self._mixed()
        yield from self._sizes("float16" in dtypes)
        for form in self.forms[1:]:
            yield self.sized(form, _TILED), False
            yield (
                self.sized(form, _ODD).replace(
                    layouts=["transposed"] * len(operands(form.example))
                ),
                False,
            )
        if (
            "generator" in schemas.parameters(self._op)
            and schemas.parameters(self._op)["generator"].kwarg_only
        ):
            yield tiled.with_args(generator=True), True
        if (takers := self.odd.arg(DIFFERENTIATE)) and len(takers) > 1:
            yield from ((self.odd.with_args(**{DIFFERENTIATE: [name]}), False) for name in takers)

    def _layouts(self) -> Tagged:
        tensors = self._calls.call(self.odd).tensors
        yield self.odd.replace(layouts=["stepped"] * len(tensors)), True
        yield (
            self.odd.replace(layouts=["transposed"] * len(tensors)),
            any(len(x.shape) > 1 for x in tensors),
        )
        yield self.odd.replace(layouts=["offset"] * len(tensors)), False
        for at, tensor in enumerate(tensors[:5]):
            layouts = ("stepped", "expanded", "transposed", "padded", "permuted")
            for layout in layouts[: (0, 2, 4, 5)[min(len(tensor.shape), 3)]]:
                yield self.odd.replace(layouts=[*["contiguous"] * at, layout]), False

    def _mixed(self) -> Tagged:
        """Broadcasting, other dtypes and numbers, wherever the reference takes them."""
        data = {name: own for name, own in operands(self.odd).items() if own.dtype == FOLLOWS}
        if self._family not in (families.POINTWISE, families.OTHER) or self.odd.arg(BACKWARD_OF):
            return
        yield (
            with_operands(
                self.odd,
                {
                    n: own._replace(shape=())
                    for n, own in operands(self.odd).items()
                    if own.listed is None
                },
            ),
            False,
        )
        for turn, (name, own) in enumerate(list(data.items())[:3] if len(data) > 1 else ()):
            for shape in (own.shape[-1:], (*own.shape[:-1], 1), ()):
                yield (
                    with_operands(self.odd, {name: own._replace(shape=shape)}),
                    turn == 1 and len(shape) > 1,
                )
            for dtype in ("float16", "int32") if self.odd.dtype in FLOATS else ("int8",):
                if all(
                    each.shape for each in data.values()
                ):  # else it may be rounded first, or not
                    yield with_operands(self.odd, {name: own._replace(dtype=dtype)}), False
            if turn:
                yield with_operands(self.odd, {name: 2.5 if self.odd.dtype in FLOATS else 3}), False
        for name, argument in schemas.parameters(self._op).items():
            if schemas.kind_of(argument) == "number" and self._family == families.POINTWISE:
                yield from ((self.odd.with_args(**{name: value}), False) for value in (3, -1.5))

    def _sizes(self, has_half: bool) -> Tagged:
        form = self.main
        few = self._family in (families.POINTWISE, families.CREATION, families.RANDOM)
        for at in list(range(len(form.sizes)))[-1 if few else 0 :][:5]:
            for value in (4099, 1, 0, 64, 1025, 70001)[: 5 if self._is_dear else 6]:
                if case := next(filter(self.takes, self.varied(form, at, value)), None):
                    last = case.shape[-1:] == (value,)
                    yield case, value == 4099 and last
                    if value == 4099 and has_half and not few:
                        yield case.replace(dtype="float16", values="positive"), False

    def timed(self, elements: int, dtypes: Sequence[str]) -> Iterator[Case]:
        """Square, as far as the op allows; or rows of 4,096."""
        form = self.main
        rank = sum(
            any(leaf == next(iter(operands(form.example)), leaf) for leaf, _ in s.places)
            for s in form.sizes
        )
        side = 2 ** (elements.bit_length() // 2)
        wanted: Sequence[int] = {0: (1, 1), 1: (elements, 64), 2: (side, elements // side)}.get(
            rank
        ) or (
            64,
            64,
            max(1, elements >> 15),
            8,
            1,
            1,
        )
        if self._family == families.PRODUCT and rank == 3:
            wanted = (side // 2, side // 2, 4)
        sizes = [2 ** (n.bit_length() - 1) for n in self._values(form, wanted)]
        tries = (form.at(sizes[:count]) for count in range(len(sizes), 0, -1))
        for case in (case for case in tries if self._calls.elements(case) <= 4 * elements):
            found = self._reference.results(case, _CPU if elements <= 2**16 else _META)
            if found is not None and all(x.numel() <= 4 * elements for x in found):
                usual = [dtype for dtype in ("bfloat16", "float32") if dtype in dtypes]
                yield from (case.replace(dtype=dtype) for dtype in usual or [case.dtype])
                return


def grown(name: str, examples: Sequence[Case], reference: Reference) -> Cases:
    grower, fixed = _Grower(name, examples, reference), dict[Case, bool]()
    for case, quick in grower.fixed():
        if case in fixed or grower.takes(case):
            fixed[case] = quick or fixed.get(case, False)
    dtypes, family = grower.dtypes(), families.family_of(name)
    timed = [case for n in _TIMED.get(family, _TIMED_USUALLY) for case in grower.timed(n, dtypes)]
    if family == families.RANDOM and has_known_distribution(
        schemas.stem(name)
    ):  # enough draws to show a small bias
        fixed |= dict.fromkeys(list(grower.timed(2**22, dtypes))[-1:], False)
    resizable = []
    for form, dtype in itertools.product(
        grower.forms,
        [d for d in dtypes if d in ("float32", "float16", "int64")] or [examples[0].dtype],
    ):
        least = max(
            (n for size in form.sizes for n in size.places.values() if size.step == 1), default=0
        )
        sizes = [min(least, 9) + 1 + at for at in range(len(form.sizes))]
        case = grower.in_dtype(form.at(sizes), dtype)
        if grower.takes(case):
            resizable.append(
                (case, [n for n, size in zip(sizes, form.sizes, strict=True) if size.step == 1])
            )
    return Cases(
        fixed or {examples[0]: True}, resizable, timed, list(grower.timed(2**12, dtypes))[-1:]
    )

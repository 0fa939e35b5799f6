"""The fixed and generated cases of an op with named sizes. Each group says what it is there for."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from hypothesis import strategies as st

from ...inputs.random_cases import SIZES
from ...model.case import LAYOUTS, ORDER, OTHER_DEVICE, STREAMS, Case
from . import domains
from .signature import ABSENT, Size, label_of

if TYPE_CHECKING:
    from .sized import SizedCalls

Tagged = Iterator[tuple[Case, bool]]  # with whether the `quick` profile has it

_INNER = (0, 1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 1023, 1025)
_LONG, _VERY_LONG = 4097, 70001
_LEADING = (0, 1, 2, 7, 9, 16, 17, 33)  # a batch costs a program each, which is dear with no card
_QUICK = (0, 1, 17, 65)
_ODD, _PAST_A_TILE = (37, 21, 19, 23), (131, 67, 75, 69)
_MOST_COMBINATIONS = 32
_EXAMPLE_WORK = 2**36


def merged(tagged: Iterable[tuple[Case, bool]]) -> dict[Case, bool]:
    cases: dict[Case, bool] = {}
    for case, quick in tagged:
        cases[case] = quick or cases.get(case, False)
    return cases


class _Form:
    """The plain cases of one signature, from which the others depart."""

    def __init__(self, calls: "SizedCalls", example: int) -> None:
        self.calls, self.signature, self.plain = (
            calls,
            calls.signatures[example],
            calls.case(example),
        )
        own = [size for size in self.signature.sizes if not size.either]
        self.leading = [size for size in own if self.signature.is_leading(size.name)]
        self.inner = [size for size in own if size not in self.leading]
        self.halves = [dtype for dtype in self.signature.dtypes if dtype.endswith("16")]
        self.halves = self.halves or [self.plain.dtype]
        self.tensors = calls.tensors(self.plain)
        self.odd, self.tiled = self.with_inner(_ODD), self.with_inner(_PAST_A_TILE)
        self.aligned = self.with_inner([64])

    def with_inner(self, values: Sequence[int]) -> Case:
        """The last dim first, since that is where a row lies."""
        inner = zip(reversed(self.inner), itertools.cycle(values))
        sizes = {size.name: 2 for size in self.leading} | {size.name: n for size, n in inner}
        for size in self.leading[2:]:
            sizes[size.name] = 1
        return self.calls.with_sizes(self.plain, sizes)

    def varied(self, size: Size, value: int) -> Case:
        """While one size is large, the batches are 1; while it is very large, all are smaller."""
        sizes = {other.name: 1 for other in self.leading if value > 2}
        sizes |= {other.name: min(other.small, 3) for other in self.inner if value > 1000}
        return self.calls.with_sizes(self.plain, sizes | {size.name: value})

    def as_in_the_example(self, case: Case) -> Case:
        """With the sizes equal that it has equal, as a square matrix or self-attention does."""
        firsts = {size.example: case.sizes[size.name] for size in self.inner}
        return self.calls.with_sizes(case, {size.name: firsts[size.example] for size in self.inner})

    def choices(self, case: Case) -> Iterator[Case]:
        """With each other value of one argument, and without each optional tensor."""
        for name, values in self.calls.definition.arguments.items():
            yield from (case.with_args(**{name: label_of(value)}) for value in values[1:])
        yield from (case.with_args(**{t.name: ABSENT}) for t in self.tensors if t.optional)

    def recipes(self) -> Iterator[str]:
        for tensor in self.tensors:
            for recipe in self.calls.special_recipes(self.plain, tensor):
                if recipe in domains.TOGETHER:
                    yield recipe
                if recipe not in domains.TOGETHER[:5] and len(self.tensors) > 1:
                    yield f"{tensor.name}:{recipe}"
                elif len(self.tensors) == 1:
                    yield recipe


def fixed_cases(calls: "SizedCalls") -> Tagged:
    for example in range(len(calls.signatures)):
        form = _Form(calls, example)
        for group in (_dtypes, _sizes, _arguments, _layouts, _values, _on_a_card):
            yield from group(form)


def _dtypes(form: _Form) -> Tagged:
    """Every dtype: with masks, with none, and over several tiles along every dim at once."""
    own = {size.name: size.example for size in form.signature.sizes}
    example = form.calls.with_sizes(form.plain, own)
    for dtype in form.signature.dtypes:
        yield from ((case.replace(dtype=dtype), True) for case in (form.plain, form.odd))
        yield from ((case.replace(dtype=dtype), False) for case in (form.aligned, form.tiled))
    yield form.tiled, True
    yield form.as_in_the_example(form.odd), True
    yield form.as_in_the_example(form.tiled).replace(dtype=form.halves[0]), False
    if form.calls.work(example) <= _EXAMPLE_WORK:
        yield example, form.calls.work(example) <= 2**18


def _sizes(form: _Form) -> Tagged:
    """Each size in turn: ends that are dropped, masks that are missing, sizes that are mixed up."""
    for size in form.signature.sizes:
        if size.either:
            yield form.calls.with_sizes(form.odd, {size.name: 2}), True
            continue
        values = size.allowed or (_LEADING if size in form.leading else _INNER)
        for value in values:
            yield form.varied(size, value), value in _QUICK or bool(size.allowed)
            if size.step > 1 and value > size.step:
                yield form.varied(size, value - size.step + 1), False
        for value in size.allowed:
            yield (
                form.calls.with_sizes(form.odd, {size.name: value}).replace(dtype=form.halves[0]),
                False,
            )
        if size in form.inner and not size.allowed:
            yield form.varied(size, _LONG), True
            yield form.varied(size, _VERY_LONG), False
            # An argument, such as a causal mask, may hide all but the start of a long size.
            for value in (129, _LONG * 3 // 2):
                yield from ((c, value > _LONG) for c in form.choices(form.varied(size, value)))
            # A narrow accumulator shows in a long sum, and a dropped term in an exact one.
            for recipe in ("positive", "whole"):
                yield (
                    form.varied(size, _LONG).replace(dtype=form.halves[-1], values=recipe),
                    recipe == "positive",
                )


def _arguments(form: _Form) -> Tagged:
    arguments = form.calls.definition.arguments
    combinations = list(itertools.product(*arguments.values()))
    for values in combinations[:: math.ceil(len(combinations) / _MOST_COMBINATIONS)]:
        yield form.odd.with_args(**dict(zip(arguments, map(label_of, values), strict=True))), True
    swapped = form.with_inner(_PAST_A_TILE[1::-1])
    for case in (form.plain, form.odd.replace(dtype=form.halves[0]), form.tiled, swapped):
        yield from ((chosen, case == form.plain) for chosen in form.choices(case))
    yield from ((chosen, False) for chosen in form.choices(form.as_in_the_example(form.tiled)))


def _layouts(form: _Form) -> Tagged:
    """Ignored strides and assumed alignment: each tensor in each layout, then all at once."""
    count, small = (
        len(form.tensors),
        form.with_inner([size.small for size in form.inner[::-1]] or [1]),
    )
    for at, tensor in enumerate(form.tensors):
        rank = len(tensor.dims)
        orders = [(*range(dim), dim + 1, dim, *range(dim + 2, rank)) for dim in range(rank - 1)]
        swaps = [ORDER + ":".join(map(str, order)) for order in orders[-2:] if rank > 2]
        layouts = LAYOUTS[1:] if rank > 2 else [name for name in LAYOUTS[1:] if name != "permuted"]
        for layout in (*layouts, *swaps, tensor.layout) if rank else ("offset",):
            if layout and (rank > 1 or layout not in ("transposed", "padded")):
                quick = layout in ("transposed", "stepped", tensor.layout)
                yield small.replace(layouts=[*["contiguous"] * at, layout]), quick
    for layout in LAYOUTS[1:]:
        case = form.aligned.replace(dtype=form.halves[0]) if layout != "stepped" else form.odd
        yield case.replace(layouts=[layout] * count), layout == "offset"
    mixed = itertools.cycle(("padded", "transposed", "stepped"))
    yield small.replace(layouts=itertools.islice(mixed, count)), False
    yield form.odd.replace(layouts=[tensor.layout or "contiguous" for tensor in form.tensors]), True


def _values(form: _Form) -> Tagged:
    """Each recipe; and masks over several tiles, where the first may hide all that it holds."""
    case = form.calls.with_sizes(form.odd, {size.name: 1 for size in form.leading})
    for turn, recipe in enumerate(dict.fromkeys(form.recipes())):
        yield case.replace(values=recipe), True
        yield case.replace(values=recipe, dtype=form.halves[turn % len(form.halves)]), False
        if recipe.endswith(("ignored", "repeated", "ties")):
            yield from ((chosen, True) for chosen in form.choices(case.replace(values=recipe)))
        if recipe.endswith(("masked_start", "masked_end", "ties", "repeated")):
            for size in form.inner:
                yield (
                    form.varied(size, _LONG if size == form.inner[-1] else 257).replace(
                        values=recipe
                    ),
                    True,
                )


def _on_a_card(form: _Form) -> Tagged:
    """Grids past 65,535, offsets past 32 bits, streams and other devices."""
    half, first = form.halves[-1], form.tensors[0]
    for size in form.leading:
        if not size.allowed:
            yield form.varied(size, _VERY_LONG), False
    outer = (
        form.signature.by_name[first.dims[0].names[0]]
        if first.dims and first.dims[0].names
        else None
    )
    if outer and not (outer.allowed or outer.either):
        last = {name: 4096 for name in first.dims[-1].names if len(first.dims) == 2}
        case = form.calls.with_sizes(form.aligned, {**last, outer.name: 1})
        rest = math.prod(first.shape(case.sizes)) // case.sizes[outer.name]
        huge = form.calls.with_sizes(case, {outer.name: 2**31 // max(rest, 1) + 8})
        if form.calls.work(huge) <= 2**40:
            yield huge.replace(dtype=half), False
    yield form.tiled.replace(scenario=STREAMS), True
    yield form.tiled.replace(scenario=OTHER_DEVICE), False


def gradient_cases(calls: "SizedCalls") -> Tagged:
    """Each dtype, argument and size; values that have a rule of their own; strided gradients."""
    for example in range(len(calls.signatures)):
        form = _Form(calls, example)
        small = calls.with_sizes(form.odd, {size.name: 1 for size in form.leading})
        for dtype in form.signature.dtypes:
            yield from ((case.replace(dtype=dtype), case == small) for case in (form.plain, small))
        yield form.plain, True
        for case in (form.tiled, form.aligned.replace(dtype=form.halves[-1])):
            yield from ((chosen, chosen == form.tiled) for chosen in (case, *form.choices(case)))
        yield from ((chosen, True) for chosen in form.choices(small))
        for size in form.signature.sizes:
            values = (
                (2,) if size.either else (0, 1, 5) if size in form.leading else (0, 1, 257, 1025)
            )
            yield from ((form.varied(size, value), False) for value in size.allowed or values)
            if size in form.inner and not size.allowed:
                long = form.varied(size, _LONG * 3 // 2)
                yield from ((case, case == long) for case in (long, *form.choices(long)))
        for recipe in dict.fromkeys(form.recipes()):
            if recipe.endswith(("ignored", "repeated", "from_the_end", "masked", "masked_start")):
                case = small.replace(values=recipe)
                yield from ((chosen, True) for chosen in (case, *form.choices(case)))
        count = len(form.tensors)
        for layout in ("transposed", "stepped", "expanded"):
            yield (
                form.plain.replace(layouts=[*["contiguous"] * count, layout]),
                layout == "transposed",
            )
        yield form.plain.replace(layouts=["transposed"] * count), False


@st.composite
def drawn_cases(draw: st.DrawFn, calls: "SizedCalls", most: int, dtypes: Sequence[str]) -> Case:
    """The sizes' product is at most `most`, as far as the op allows."""
    form = _Form(calls, draw(st.integers(0, len(calls.signatures) - 1)))
    sizes, room, batches = {}, most, 12 * max(1, most >> 18)
    for size in draw(st.permutations(form.signature.sizes)):
        limit = min(room, batches) if form.signature.is_leading(size.name) else min(room, most >> 5)
        edges = [n for n in SIZES if n <= max(limit, 1)]
        value = draw(st.sampled_from(size.allowed or edges) | st.integers(1, max(limit, 1)))
        sizes[size.name] = size.nearest(value)
        room //= max(sizes[size.name], 1)
        batches //= max(sizes[size.name], 1) if size in form.leading else 1
    arguments = calls.definition.arguments.items()
    chosen = {name: label_of(draw(st.sampled_from(list(values)))) for name, values in arguments}
    chosen |= {t.name: ABSENT for t in form.tensors if t.optional and draw(st.booleans())}
    case = calls.with_sizes(form.plain, sizes).with_args(**chosen)
    layouts = st.sampled_from(("contiguous", "contiguous", *LAYOUTS))
    return case.replace(
        dtype=draw(st.sampled_from(dtypes)),
        layouts=[draw(layouts) for _ in calls.tensors(case)],
        values=draw(st.just(domains.PLAIN) | st.sampled_from([domains.PLAIN, *form.recipes()])),
        seed=draw(st.integers(0, 999)),
    )

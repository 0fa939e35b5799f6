"""Randomly drawn cases. Hypothesis draws whole cases and never elements, so a long row is cheap."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeVar
from unittest import mock

import hypothesis
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from ...model.case import LAYOUTS, Case
from ..op_inputs import OpInputs
from ..parameters import ABSENT
from ..signature import Signature

T = TypeVar("T")

_PRIMES = (2, 3, 5, 7, 13, 31, 61, 127, 251, 509, 1021, 2053, 4099, 8191, 50257)
_BESIDE_POWERS_OF_TWO = tuple(2**power + step for power in range(1, 21) for step in (-1, 0, 1))
_EDGES = (*sorted({*_PRIMES, *_BESIDE_POWERS_OF_TWO}), 0)
_LAYOUTS = ("contiguous", "contiguous", *LAYOUTS)


def drawn_cases(
    inputs: OpInputs, count: int, max_elements: int, dtypes: Sequence[str], seed: int
) -> list[Case]:
    """Return up to `count` distinct valid cases. They depend on the seed and Hypothesis's version.

    Parameters:
        max_elements: The limit on the product of a case's sizes, as far as the op allows.
        dtypes: The dtypes to draw from. One that is listed twice is drawn twice as often.
    """
    signatures = [each for each in inputs.signatures if not set(each.dtypes).isdisjoint(dtypes)]
    if not signatures:
        return []
    drawn: dict[Case, None] = {}

    @st.composite
    def cases(draw: st.DrawFn) -> Case:
        return _draw_case(draw, inputs, _pick(draw, signatures), max_elements, dtypes)

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=4 * count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases())
    def collect(case: Case) -> None:
        case = inputs.with_short_loops(case)
        # If the drawn layouts make the case invalid, it is tried with contiguous tensors.
        valid = filter(inputs.is_valid, (case, case.replace(layouts=())))
        drawn.update(dict.fromkeys(itertools.islice(valid, 1)))

    # Hypothesis mixes in the numbers that it finds in the source of imported local modules, and
    # caches them in the working folder. One seed would then give other cases in another project.
    with mock.patch.object(providers, "_get_local_constants", _no_constants, create=True):
        collect()
    # Hypothesis starts simple and varies what it has just drawn, so an even spread is more diverse.
    return list(drawn)[:: max(1, len(drawn) // count)][:count]


def _no_constants() -> object:
    return providers.Constants()


@functools.cache
def _indices_below(count: int) -> st.SearchStrategy[int]:
    return st.sampled_from(range(count))


def _pick(draw: st.DrawFn, choices: Sequence[T]) -> T:
    """Draw one of the choices. Making a new strategy for them would cost more than the draw."""
    return choices[draw(_indices_below(len(choices)))]


def _draw_case(
    draw: st.DrawFn,
    inputs: OpInputs,
    signature: Signature,
    max_elements: int,
    dtypes: Sequence[str],
) -> Case:
    """Draw a case's sizes, arguments, dtype, layouts, values and seed with Hypothesis."""
    case = signature.case(sizes=_draw_sizes(draw, inputs, signature, max_elements))
    for choice in signature.choices:
        case = case.with_args(**{choice.name: _pick(draw, choice.labels)})
    for tensor in signature.tensors:
        if tensor.is_optional and draw(st.booleans()):
            case = case.with_args(**{tensor.name: ABSENT})
    dtype = _pick(draw, [dtype for dtype in dtypes if dtype in signature.dtypes])
    case = inputs.with_dtype(case, dtype)
    distributions = [case.values, *inputs.drawn_distributions(case)]
    return case.replace(
        layouts=[_pick(draw, _LAYOUTS) for _ in signature.tensors_of(case)],
        values=_pick(draw, distributions) if draw(st.booleans()) else case.values,
        seed=draw(st.integers(0, 999)),
    )


def _draw_sizes(
    draw: st.DrawFn, inputs: OpInputs, signature: Signature, max_elements: int
) -> dict[str, int]:
    """Draw each size. Most are 0, 1, a prime, or beside a power of two."""
    sizes = {size.name: max(size.minimum_drawn, 1) for size in signature.sizes}
    # An op that `gets_many_cases` is usually a user's. Its kernel may take a program for each batch
    # and row, which the interpreter runs slowly.
    max_size = max_elements >> 5 if inputs.gets_many_cases else max_elements
    max_batches = 12 * max(1, max_elements >> 18) if inputs.gets_many_cases else max_elements
    order = draw(st.permutations(signature.sizes))
    for number, size in enumerate(order):
        others = {name: max(value, 1) for name, value in sizes.items() if name != size.name}
        # Leave a factor of 2 for each size that is still to be drawn.
        still_to_draw = len(order) - number - 1
        limit = min((max_elements // math.prod(others.values())) >> still_to_draw, max_size)
        if signature.is_batch(size.name):
            batches = math.prod(n for name, n in others.items() if signature.is_batch(name))
            limit = min(limit, max_batches // batches)
        limit = max(limit, size.minimum_drawn, 1)
        # `few_values` has a size's only allowed values if they are few, and is otherwise empty.
        edges = size.few_values or [edge for edge in _EDGES if size.minimum_drawn <= edge <= limit]
        if edges and _pick(draw, (True, True, True, False)):
            value = _pick(draw, edges)
        else:
            value = draw(st.integers(max(size.minimum_drawn, 1), limit))
        sizes[size.name] = size.nearest(value)
    return sizes

"""Randomly drawn cases. Hypothesis draws whole cases and never elements, so a long row is cheap.

A case describes one call: its sizes, dtype, layouts, input distribution and seed. It belongs to a
signature, which names the op's parameters and sizes.
"""

import itertools
import math
from collections.abc import Sequence

import hypothesis
from hypothesis import strategies as st

from ...model.case import LAYOUTS, Case
from ..op_inputs import OpInputs
from ..parameters import ABSENT
from ..signature import Signature

_PRIMES = (2, 3, 5, 7, 13, 31, 61, 127, 251, 509, 1021, 2053, 4099, 8191, 50257)
_BESIDE_POWERS_OF_TWO = tuple(2**power + step for power in range(1, 21) for step in (-1, 0, 1))
_EDGES = (*sorted({*_PRIMES, *_BESIDE_POWERS_OF_TWO}), 0)
_LAYOUTS = st.sampled_from(("contiguous", "contiguous", *LAYOUTS))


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

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=4 * count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def collect(data: st.DataObject) -> None:
        signature = data.draw(st.sampled_from(signatures))
        case = inputs.with_short_loops(_draw_case(data, inputs, signature, max_elements, dtypes))
        valid = filter(inputs.is_valid, (case, case.replace(layouts=())))
        drawn.update(dict.fromkeys(itertools.islice(valid, 1)))

    collect()
    # Hypothesis starts simple and varies what it has just drawn, so an even spread is more diverse.
    return list(drawn)[:: max(1, len(drawn) // count)][:count]


def _draw_case(
    data: st.DataObject,
    inputs: OpInputs,
    signature: Signature,
    max_elements: int,
    dtypes: Sequence[str],
) -> Case:
    """Draw a case's sizes, arguments, dtype, layouts, values and seed with Hypothesis."""
    case = signature.case(sizes=_draw_sizes(data, inputs, signature, max_elements))
    for choice in signature.choices:
        case = case.with_args(**{choice.name: data.draw(st.sampled_from(choice.labels))})
    for tensor in signature.tensors:
        if tensor.is_optional and data.draw(st.booleans()):
            case = case.with_args(**{tensor.name: ABSENT})
    dtype = data.draw(st.sampled_from([dtype for dtype in dtypes if dtype in signature.dtypes]))
    case = inputs.with_dtype(case, dtype)
    distributions = st.sampled_from([case.values, *inputs.drawn_distributions(case)])
    return case.replace(
        layouts=[data.draw(_LAYOUTS) for _ in signature.tensors_of(case)],
        values=data.draw(st.just(case.values) | distributions | distributions),
        seed=data.draw(st.integers(0, 999)),
    )


def _draw_sizes(
    data: st.DataObject, inputs: OpInputs, signature: Signature, max_elements: int
) -> dict[str, int]:
    """Draw each size. Most are 0, 1, a prime, or beside a power of two."""
    sizes = {size.name: max(size.minimum_drawn, 1) for size in signature.sizes}
    # A user's kernel may take a program for each batch and row, which the interpreter runs slowly.
    max_size = max_elements >> 5 if inputs.gets_many_cases else max_elements
    max_batches = 12 * max(1, max_elements >> 18) if inputs.gets_many_cases else max_elements
    order = data.draw(st.permutations(signature.sizes))
    for number, size in enumerate(order):
        others = {name: max(value, 1) for name, value in sizes.items() if name != size.name}
        # Leave a factor of 2 for each size that is still to be drawn.
        still_to_draw = len(order) - number - 1
        limit = min((max_elements // math.prod(others.values())) >> still_to_draw, max_size)
        if signature.is_batch(size.name):
            batches = math.prod(n for name, n in others.items() if signature.is_batch(name))
            limit = min(limit, max_batches // batches)
        limit = max(limit, size.minimum_drawn, 1)
        edges = size.allowed or [edge for edge in _EDGES if size.minimum_drawn <= edge <= limit]
        anywhere = st.integers(max(size.minimum_drawn, 1), limit)
        is_edge = edges and data.draw(st.integers(0, 3)) < 3
        sizes[size.name] = size.nearest(data.draw(st.sampled_from(edges) if is_edge else anywhere))
    return sizes

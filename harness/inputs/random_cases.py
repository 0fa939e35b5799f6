"""Hypothesis strategies. They draw whole cases, never elements, so a long row costs nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import hypothesis
from hypothesis import strategies as st

from ..model.case import LAYOUTS, Case

_PRIMES = (2, 3, 5, 7, 13, 31, 61, 127, 251, 509, 1021, 2053, 4099, 8191, 50257)
_BESIDE_POWERS = tuple(2**power + step for power in range(1, 21) for step in (-1, 0, 1))
SIZES = (*sorted({*_PRIMES, *_BESIDE_POWERS}), 0)


@st.composite
def shapes(draw: st.DrawFn, max_elements: int, min_rank: int = 0) -> tuple[int, ...]:
    """Ranks up to 5. Most sizes are 0, 1, primes, or to a side of a power of two."""
    sizes: list[int] = []
    room = max_elements
    rank = draw(st.sampled_from([r for r in (2, 1, 3, 2, 4, 3, 5, 0) if r >= min_rank]))
    for left in reversed(range(rank)):
        most = max(room >> left, 1)
        edges = st.sampled_from([n for n in SIZES if n <= most])
        sizes.append(draw(edges if draw(st.integers(0, 3)) < 3 else st.integers(1, most)))
        room //= max(sizes[-1], 1)
    return tuple(draw(st.permutations(sizes)))


def dims(rank: int) -> st.SearchStrategy[int]:
    return st.integers(-max(rank, 1), max(rank, 1) - 1)


@st.composite
def cases(
    draw: st.DrawFn,
    op: str,
    shape: st.SearchStrategy[tuple[int, ...]],
    dtypes: Sequence[str],
    arguments: Callable[[Case], st.SearchStrategy[Mapping[str, Any]]],
    recipes: Callable[[Case], Sequence[str]],
    tensors: int = 1,
) -> Case:
    """Each tensor's layout is drawn by itself."""
    case = Case(op, draw(shape), draw(st.sampled_from(dtypes)))
    case = case.with_args(**draw(arguments(case)))
    layout = st.sampled_from(("contiguous", *LAYOUTS))
    return case.replace(
        layouts=[draw(layout) for _ in range(tensors)],
        values=draw(st.sampled_from(recipes(case))),
        seed=draw(st.integers(0, 999)),
    )


def draw_cases(strategy: st.SearchStrategy[Case], count: int, seed: int) -> list[Case]:
    """Up to `count` distinct cases; the same ones for the same seed and hypothesis version."""
    if not count:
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
    @hypothesis.given(strategy)
    def collect(case: Case) -> None:
        drawn[case] = None

    collect()
    # Hypothesis starts simple and varies what it has just drawn; an even spread is more diverse.
    return list(drawn)[:: max(1, len(drawn) // count)][:count]

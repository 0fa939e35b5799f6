"""Counting the torch ops that a reference with a Python loop runs, as a function of its sizes."""

import itertools
import math
from typing import Any

from ....inputs.sizes import Dim, Sizes
from ....judging.oracles.trace import QuietMode
from .draft import SignatureDraft

_GROWTH = 8  # each size is raised by this many times its `step`, to see how many ops that adds


class _OpCounter(QuietMode):
    ops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops += 1
        return func(*args, **(kwargs or {}))


def loop_steps(draft: SignatureDraft) -> tuple[Dim, ...]:
    """Return terms whose sum is about the number of ops in the reference's loops.

    For example, a loop of 9 ops over T inside one of 4 ops over B gives `(4*B, 9*B*T)`.
    """
    small = draft.case().sizes
    # A size is free unless it has one value only, or is tied to another by broadcasting. If it
    # allows only a few values, it grows to the largest.
    free = [s for s in draft.signature.sizes if len(s.allowed) != 1 and not s.broadcasts_to]
    grown = {
        s.name: max(s.few_values, default=s.nearest(small[s.name] + _GROWTH * s.step)) for s in free
    }

    def ops_when_grown(names: tuple[str, ...]) -> int | None:
        """Return the number of ops with these sizes grown, or None if the reference raises."""
        sizes: Sizes = {name: grown[name] for name in names}
        counter = _OpCounter()
        return counter.ops if isinstance(draft.run_reference(sizes, mode=counter), list) else None

    def growth(*names: str) -> int:
        """Return the product of the amounts by which these sizes are grown."""
        return math.prod(max(grown[name] - small[name], 1) for name in names)

    at_small_sizes = ops_when_grown(()) or 0
    added = {name: (ops_when_grown((name,)) or at_small_sizes) - at_small_sizes for name in grown}
    added = {name: ops for name, ops in added.items() if ops >= growth(name)}
    terms = []
    # Ops that appear only when two sizes grow together come from one loop inside another.
    for one, other in itertools.combinations(added, 2):
        together = (
            (ops_when_grown((one, other)) or at_small_sizes)
            - at_small_sizes
            - added[one]
            - added[other]
        )
        if together >= growth(one, other):
            terms.append(Dim((one, other), together // growth(one, other)))
    for name, ops in added.items():
        nested = (t.evaluate(small) // max(small[name], 1) for t in terms if name in t.names)
        if (per_element := ops // growth(name) - sum(nested)) > 0:
            terms.append(Dim((name,), per_element))
    return tuple(terms)

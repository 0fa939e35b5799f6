"""From what a user has written about an op to its signatures.

A signature describes the calls that an op takes. A `Guess` is a first one, not yet fully tested on
the reference. There is one for each example. It comes with `uses`, which says what the reference
does with each integer tensor.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ....inputs.signature import Signature
from ....inputs.traits import Trait
from ....model.case import FLOATS
from ....model.errors import HarnessError
from ....project.config import one_of
from ..inputs import Definition
from ..named import with_allowed_sizes
from .guess import Guess
from .refine import refine, refusal_note


def refined_signatures(
    definition: Definition,
    guesses: Sequence[Guess],
    sizes: Mapping[str, Any],
    dtypes: Collection[str] | None,
) -> list[Signature]:
    """Return each guess, limited to the op's `sizes=` and `dtypes=` and refined by the reference.

    Raises HarnessError if the user has listed a dtype that the reference never takes.
    """
    for name in sizes:
        one_of("size", name, dict.fromkeys(n for guess, _ in guesses for n in guess.size_named))
    signatures, refused = [], dict[str, str]()
    for number, (guess, uses) in enumerate(guesses):
        wanted = tuple(d for d in guess.dtypes if d in (dtypes or FLOATS) or d not in FLOATS)
        # A trait is a phrase by which a finding can say what its failing cases have in common.
        traits = (Trait(f"the form of example {number + 1}"),) if number else ()
        guess = dataclasses.replace(guess, dtypes=wanted, number=number, traits=traits)
        signature, refused_here = refine(definition, Guess(with_allowed_sizes(guess, sizes), uses))
        signatures.append(signature)
        refused = refused_here | refused
    for dtype in sorted(set(dtypes or ()) & set(refused)):
        if not any(dtype in signature.dtypes for signature in signatures):
            raise HarnessError(
                f"{refusal_note(dtype, refused[dtype])}. Make the reference take it, or remove it "
                "from `dtypes`"
            )
    return signatures

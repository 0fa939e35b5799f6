"""Refining a signature by asking the reference about its sizes, its effects and its dtypes.

A signature lists an op's parameters, its named sizes, and each tensor's domain (the values that it
may hold). Each step here calls the reference on trial inputs, and changes a draft of the signature.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ....inputs.parameters import Domain
from ....inputs.signature import Signature
from ....inputs.sizes import Dim, Size
from ....judging.contract import observe
from ....model.case import FLOATS
from ....model.errors import HarnessError
from ....model.foreign_messages import lacks_kernel
from .. import unused
from ..inputs import Definition
from .draft import SignatureDraft
from .floats import find_special_values, refine_floats
from .guess import Guess
from .integer_rules import (
    allow_empty_parts,
    keep_top_k_small,
    relate_lengths,
    tie_derived_values,
    widen_constant_integers,
)
from .integers import IntegerDomainFinder
from .loops import loop_steps
from .scalars import vary_scalars
from .unexplained import keep_example_values

# The small values that the sizes get in turn, and those to try for a size that refuses its own.
_SMALL_SIZES = (3, 5, 7, 6, 4)
_SMALL_BATCHES = (2, 3)
_LESS_SMALL_SIZES = (8, 9, 12, 16, 17, 32, 33, 64)
_LARGE_SIZE = 67  # a size is raised to at least this, to see which others must grow with it
_USUAL_FACTORS = (2, 4)  # another size may have to be this many times as large


def refine(definition: Definition, guess: Guess) -> tuple[Signature, dict[str, str]]:
    """Return the refined signature, and the reference's message for each dtype that it refuses."""
    draft = SignatureDraft(definition, *guess)
    # `below` is the end of an integer tensor's range. Indices that have none get 1 to start with.
    unbounded = [
        t.name for t in draft.signature.tensors if t.domain == Domain.INDICES and not t.below
    ]
    for name in unbounded:
        draft.change_tensor(name, below=Dim())
    _find_a_working_call(draft)
    _find_size_limits(draft)
    unexplained = []
    for tensor in draft.signature.tensors:
        if tensor.below and tensor.domain != Domain.EXAMPLE:
            if IntegerDomainFinder(draft, tensor).refine(must_be_indices=tensor.name in unbounded):
                draft.placeholders.pop(tensor.name, None)
            else:
                unexplained.append(tensor.name)
    widen_constant_integers(draft)
    tie_derived_values(draft)
    allow_empty_parts(draft)
    relate_lengths(draft)
    keep_top_k_small(draft)
    if definition.example:
        refine_floats(draft)
    if unexplained or not draft.reference_accepts():  # no domain describes its integers
        keep_example_values(draft, unexplained)
    _drop_rules_that_example_breaks(draft)
    _record_effects(draft)
    if definition.example or definition.make:
        vary_scalars(draft)
    find_special_values(draft)
    if _may_have_unused_elements(draft):
        draft.add_distributions(*unused.DISTRIBUTIONS)
    draft.signature = dataclasses.replace(draft.signature, loop_steps=loop_steps(draft))
    refused = _refused_dtypes(draft)
    refined = dataclasses.replace(
        draft.signature,
        dtypes=tuple(dtype for dtype in draft.signature.dtypes if dtype not in refused),
        notes=tuple(refusal_note(dtype, error) for dtype, error in refused.items()),
    )
    return refined, refused


def refusal_note(dtype: str, error: str) -> str:
    return f"{dtype} is left out, since the reference refuses it: {error}"


def _find_a_working_call(draft: SignatureDraft) -> None:
    """Find a dtype and values that the reference takes, and a small value for each size.

    Each dtype is tried with and without the placeholders, which are constants that fill integer
    tensors of unknown domain, and with any floats or only those from 0 to 1. If the reference takes
    none of these, the tensors keep the example's values.
    """
    signature, placeholders = draft.signature, dict(draft.placeholders)
    batches, others = itertools.cycle(_SMALL_BATCHES), itertools.cycle(_SMALL_SIZES)
    wanted = {size.name: 1 for size in signature.sizes}
    for size in signature.sizes:
        if not size.broadcasts_to:
            wanted[size.name] = size.nearest(
                next(batches if signature.is_batch(size.name) else others)
            )
    floats = [
        t
        for t in signature.tensors
        if t.domain == Domain.ANY and draft.stored_values(t) is not None
    ]
    attempts = itertools.product(signature.dtypes, (placeholders, {}), (Domain.ANY, Domain.UNIT))
    for dtype, fill_values, domain in attempts:
        draft.signature, draft.dtype, draft.placeholders = signature, dtype, fill_values
        for tensor in floats:
            draft.change_tensor(tensor.name, domain=domain)
        all_may_be_small = draft.reference_accepts(wanted)
        if all_may_be_small or draft.reference_accepts():
            for size in signature.sizes:
                small = wanted[size.name]
                if not all_may_be_small:
                    smaller = (n for n in (small, *_LESS_SMALL_SIZES) if n < size.example)
                    small = next(
                        (n for n in smaller if draft.reference_accepts({size.name: n})),
                        size.example,
                    )
                draft.change_size(size.name, small=size.nearest(small))
            return
    draft.signature, draft.dtype = signature, signature.dtypes[0]
    keep_example_values(draft)


def _drop_rules_that_example_breaks(draft: SignatureDraft) -> None:
    """Drop each inferred relation between two sizes that the example itself does not keep to."""
    sizes = draft.example_sizes
    for size in draft.signature.sizes if draft.definition.example else ():
        at_least = tuple(name for name in size.at_least if sizes[name] <= size.example)
        draft.change_size(size.name, at_least=at_least, minimum=min(size.minimum, size.example))


def _may_have_unused_elements(draft: SignatureDraft) -> bool:
    """Return whether the op has floats, and integers that may leave some of those unread."""
    tensors = draft.signature.tensors
    selecting = (Domain.INDICES, Domain.MASK, Domain.EXAMPLE, Domain.MADE, Domain.SORTED)
    # A tensor has a `total` if it holds offsets, counts or lengths. Its `dtype` is empty if it
    # takes the dtype of the case.
    selects = any(t.total or (t.dtype and t.domain in selecting) for t in tensors)
    return selects and any(not t.dtype or t.dtype in FLOATS for t in tensors)


def _find_size_limits(draft: SignatureDraft) -> None:
    """Find each size's minimum, and the sizes that must grow whenever another does."""
    # A size is free unless it has a list of allowed values, or must be 1 or equal to another size.
    free = [size for size in draft.signature.sizes if not (size.allowed or size.broadcasts_to)]
    for size in free:
        values = range(size.step, size.small + 1, size.step)[:64]
        minimum = next((n for n in values if draft.reference_accepts({size.name: n})), size.small)
        draft.change_size(
            size.name, minimum=minimum, takes_zero=draft.reference_accepts({size.name: 0})
        )
    for size in free:
        large, others = max(_LARGE_SIZE, 2 * size.small), [s for s in free if s != size]
        companions = (c for count in range(3) for c in itertools.combinations(others, count))
        working = (
            c for c in companions if draft.reference_accepts({s.name: large for s in (size, *c)})
        )
        if (growing := next(working, None)) is None:
            _find_multiple_needed(draft, size.name, large, others)
        for other in growing or ():
            at_least = (*draft.signature.size_named[other.name].at_least, size.name)
            draft.change_size(other.name, at_least=at_least, minimum=1)


def _find_multiple_needed(
    draft: SignatureDraft, name: str, value: int, others: Sequence[Size]
) -> None:
    """If the size `name` reaches `value` only once another is 2 or 4 times that, record it."""
    examples = draft.example_sizes
    for other, factor in itertools.product(others, _USUAL_FACTORS):
        least = factor * value
        if (
            examples[other.name] >= factor * examples[name]
            and draft.reference_accepts({name: value, other.name: least})
            and not draft.reference_accepts({name: value, other.name: least - other.step})
        ):
            known = draft.signature.size_named[other.name].at_least_multiples
            multiples = (*known, Dim((name,), factor))
            draft.change_size(other.name, at_least_multiples=multiples, minimum=1)
            return


def _record_effects(draft: SignatureDraft) -> None:
    """Record which inputs the reference changes in place, and whether it returns bools.

    Raise HarnessError if a result is complex, or if there is no result and no changed input.
    """
    inputs, case = draft.inputs, draft.case()
    call = inputs.call(case)

    def run(tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = call.bind(tensors)
        return draft.definition.reference(*args, **kwargs)

    contract, _ = observe(run, [x.clone() for x in inputs.make_tensors(case, torch.device("cpu"))])
    if any(
        result_type.dtype and result_type.dtype.is_complex
        for result_type in contract.result_types.values()
    ):
        raise HarnessError("its reference gives a complex result; return `view_as_real` of it")
    if not (contract.result_types or contract.effects.changes):
        raise HarnessError(
            "its reference gives no tensor and changes none: there is nothing to judge"
        )
    # A dtype of None marks a Python number, which may be a bool.
    gives_bools = any(
        result_type.dtype in (torch.bool, None) for result_type in contract.result_types.values()
    )
    draft.signature = dataclasses.replace(
        draft.signature, is_predicate=gives_bools and not draft.definition.make
    )
    for index in contract.effects.changes:
        draft.change_tensor(call.tensors[index].name, is_mutated=True)


def _refused_dtypes(draft: SignatureDraft) -> dict[str, str]:
    """Return the reference's error message for each dtype that it refuses."""
    refused = {}
    for dtype in draft.signature.dtypes:
        draft.dtype = dtype
        results = draft.run_reference()
        # A GPU may have a kernel that the CPU lacks.
        if isinstance(results, Exception) and not lacks_kernel(results):
            refused[draft.dtype] = str(results)[:120]
    return refused

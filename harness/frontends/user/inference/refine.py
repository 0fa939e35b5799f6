"""Refining a signature by asking the reference about its sizes, its effects and its dtypes.

A signature lists an op's parameters, its named sizes, and each tensor's domain (the values that it
may hold). A `Probe` holds the signature as it changes, and calls the reference on trial inputs.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ....inputs.parameters import Domain
from ....inputs.signature import Signature
from ....inputs.sizes import Dim
from ....judging.contract import observe
from ....model.case import FLOATS
from ....model.errors import HarnessError
from ....model.foreign_messages import lacks_kernel
from .. import unused
from ..inputs import Definition
from .floats import find_special_values, refine_floats
from .guess import Guess
from .integers import IntegerProbe, allow_empty_parts, relate_lengths, tie_derived_values
from .loops import loop_steps
from .probe import Probe
from .scalars import vary_scalars
from .unexplained import keep_example_values

# The small values that the sizes get in turn, and those to try for a size that refuses its own.
_SMALL_SIZES = (3, 5, 7, 6, 4)
_SMALL_BATCHES = (2, 3)
_LESS_SMALL_SIZES = (8, 9, 12, 16, 17, 32, 33, 64)
_LARGE_SIZE = 67  # a size is raised to at least this, to see which others must grow with it


def refine(definition: Definition, guess: Guess) -> tuple[Signature, dict[str, str]]:
    """Return the refined signature, and the reference's message for each dtype that it refuses."""
    probe = Probe(definition, *guess)
    unbounded = [
        t.name for t in probe.signature.tensors if t.domain == Domain.INDICES and not t.below
    ]
    for name in unbounded:
        probe.change_tensor(name, below=Dim())
    _find_a_working_call(probe)
    _find_size_limits(probe)
    unexplained = []
    for tensor in probe.signature.tensors:
        if tensor.below and tensor.domain != Domain.EXAMPLE:
            if IntegerProbe(probe, tensor).refine(must_be_indices=tensor.name in unbounded):
                probe.placeholders.pop(tensor.name, None)
            else:
                unexplained.append(tensor.name)
    tie_derived_values(probe)
    allow_empty_parts(probe)
    relate_lengths(probe)
    if definition.example:
        refine_floats(probe)
    if unexplained or not probe.works():  # no domain describes its integers
        keep_example_values(probe, unexplained)
    _admit_the_example(probe)
    _study_results(probe)
    if definition.example or definition.make:
        vary_scalars(probe)
    find_special_values(probe)
    if _may_have_unused_elements(probe):
        probe.add_values(*unused.DISTRIBUTIONS)
    probe.signature = dataclasses.replace(probe.signature, loop_steps=loop_steps(probe))
    refused = _refused_dtypes(probe)
    refined = dataclasses.replace(
        probe.signature,
        dtypes=tuple(dtype for dtype in probe.signature.dtypes if dtype not in refused),
        notes=tuple(refusal_note(dtype, error) for dtype, error in refused.items()),
    )
    return refined, refused


def refusal_note(dtype: str, error: str) -> str:
    return f"{dtype} is left out, since the reference refuses it: {error}"


def _find_a_working_call(probe: Probe) -> None:
    """Find a dtype and values that the reference takes, and a small value for each size."""
    signature, placeholders = probe.signature, dict(probe.placeholders)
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
        if t.domain == Domain.ANY and probe.stored_values(t) is not None
    ]
    for way in itertools.product(signature.dtypes, (placeholders, {}), (Domain.ANY, Domain.UNIT)):
        probe.signature, (probe.dtype, probe.placeholders, domain) = signature, way
        for tensor in floats:
            probe.change_tensor(tensor.name, domain=domain)
        all_may_be_small = probe.works(wanted)
        if all_may_be_small or probe.works():
            for size in signature.sizes:
                small = wanted[size.name]
                if not all_may_be_small:
                    smaller = (n for n in (small, *_LESS_SMALL_SIZES) if n < size.example)
                    small = next((n for n in smaller if probe.works({size.name: n})), size.example)
                probe.change_size(size.name, small=size.nearest(small))
            return
    probe.signature, probe.dtype = signature, signature.dtypes[0]
    keep_example_values(probe)


def _admit_the_example(probe: Probe) -> None:
    """Drop each inferred relation between two sizes that the example itself does not keep to."""
    sizes = probe.example_sizes
    for size in probe.signature.sizes if probe.definition.example else ():
        at_least = tuple(name for name in size.at_least if sizes[name] <= size.example)
        probe.change_size(size.name, at_least=at_least, minimum=min(size.minimum, size.example))


def _may_have_unused_elements(probe: Probe) -> bool:
    """Return whether the op has floats, and integers that may leave some of those unread."""
    tensors = probe.signature.tensors
    selecting = (Domain.INDICES, Domain.MASK, Domain.EXAMPLE, Domain.MADE, Domain.SORTED)
    selects = any(t.total or (t.dtype and t.domain in selecting) for t in tensors)
    return selects and any(not t.dtype or t.dtype in FLOATS for t in tensors)


def _find_size_limits(probe: Probe) -> None:
    """Find each size's minimum, and the sizes that must grow whenever another does."""
    free = [size for size in probe.signature.sizes if not (size.allowed or size.broadcasts_to)]
    for size in free:
        values = range(size.step, size.small + 1, size.step)[:64]
        minimum = next((n for n in values if probe.works({size.name: n})), size.small)
        probe.change_size(size.name, minimum=minimum, takes_zero=probe.works({size.name: 0}))
    for size in free:
        large, others = max(_LARGE_SIZE, 2 * size.small), [s for s in free if s != size]
        companions = (c for count in range(3) for c in itertools.combinations(others, count))
        working = (c for c in companions if probe.works({s.name: large for s in (size, *c)}))
        for other in next(working, ()):
            at_least = (*probe.signature.size_named[other.name].at_least, size.name)
            probe.change_size(other.name, at_least=at_least, minimum=1)


def _study_results(probe: Probe) -> None:
    """Record which inputs the reference changes in place, and whether it returns bools.

    Raise HarnessError if a result is complex, or if there is no result and no changed input.
    """
    inputs, case = probe.inputs, probe.case()
    call = inputs.call(case)

    def run(tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = call.bind(tensors)
        return probe.definition.reference(*args, **kwargs)

    # `effects.changes` lists the inputs that the reference changes in place.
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
    gives_bools = any(
        result_type.dtype in (torch.bool, None) for result_type in contract.result_types.values()
    )
    probe.signature = dataclasses.replace(
        probe.signature, is_predicate=gives_bools and not probe.definition.make
    )
    for index in contract.effects.changes:
        probe.change_tensor(call.tensors[index].name, is_mutated=True)


def _refused_dtypes(probe: Probe) -> dict[str, str]:
    """Return the reference's error message for each dtype that it refuses."""
    refused = {}
    for dtype in probe.signature.dtypes:
        probe.dtype = dtype
        results = probe.results()
        # A GPU may have a kernel that the CPU lacks.
        if isinstance(results, Exception) and not lacks_kernel(results):
            refused[probe.dtype] = str(results)[:120]
    return refused

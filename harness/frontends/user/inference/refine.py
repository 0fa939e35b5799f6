"""Refining a signature by asking the reference about its sizes, its effects and its dtypes."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ....inputs.parameters import Domain
from ....inputs.signature import Signature
from ....inputs.sizes import Dim
from ....judging.contract import observe
from ....model.errors import HarnessError
from ....model.foreign_messages import lacks_kernel
from ..inputs import Definition
from .domains import refine_floats, refine_integers
from .probe import Probe

_SMALL_SIZES = (3, 5, 7, 6, 4)
_SMALL_BATCHES = (2, 3)
_LESS_SMALL_SIZES = (8, 9, 12, 16, 17, 32, 33, 64)
_LARGE_SIZE = 67


def refine(definition: Definition, signature: Signature) -> tuple[Signature, dict[str, str]]:
    """Return the refined signature, and the reference's message for each dtype that it refuses."""
    probe = Probe(definition, signature)
    unbounded = [t.name for t in signature.tensors if t.domain == Domain.INDICES and not t.below]
    for name in unbounded:
        probe.change_tensor(name, below=Dim())
    _find_a_working_call(probe)
    _find_size_limits(probe)
    for tensor in probe.signature.tensors:
        if tensor.below and tensor.domain != Domain.EXAMPLE:
            refine_integers(probe, tensor, must_be_indices=tensor.name in unbounded)
            probe.zeroed.discard(tensor.name)
    refine_floats(probe)
    if not probe.works():  # its integers follow a rule that no domain has
        _keep_example_values(probe)
    _find_mutated_tensors(probe)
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
    signature, zeroed = probe.signature, set(probe.zeroed)
    batches, others = itertools.cycle(_SMALL_BATCHES), itertools.cycle(_SMALL_SIZES)
    wanted = {size.name: 1 for size in signature.sizes}
    for size in signature.sizes:
        if not size.broadcasts_to:
            wanted[size.name] = size.nearest(
                next(batches if signature.is_batch(size.name) else others)
            )
    floats = [t for t in signature.tensors if t.domain == Domain.ANY and t.stored_at is not None]
    for way in itertools.product(signature.dtypes, (zeroed, set()), (Domain.ANY, Domain.UNIT)):
        probe.signature, (probe.dtype, probe.zeroed, domain) = signature, way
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
    _keep_example_values(probe)


def _keep_example_values(probe: Probe) -> None:
    """Give the example's values to as few tensors as the reference needs, and fix their sizes."""
    before, refusal = probe.signature, probe.results()
    call_text = probe.inputs.call_text(probe.case())
    inputs = [t for t in before.tensors if t.stored_at is not None and t.domain != Domain.STATE]
    for count in range(1, len(inputs) + 1):
        for kept, dtype in itertools.product(itertools.combinations(inputs, count), before.dtypes):
            probe.signature, probe.dtype = before, dtype
            for tensor in kept:
                probe.change_tensor(tensor.name, domain=Domain.EXAMPLE, below=None)
            may_index_any_size = any(tensor.below for tensor in kept)
            kept_sizes = {name for tensor in kept for dim in tensor.dims for name in dim.names}
            for size in before.sizes:
                probe.change_size(size.name, small=size.example)
                if may_index_any_size or size.name in kept_sizes:
                    probe.change_size(size.name, allowed=(size.example,))
            if probe.works():
                return
    cause = refusal if isinstance(refusal, Exception) else None
    raise HarnessError(f"on {call_text}, its reference raises") from cause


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


def _find_mutated_tensors(probe: Probe) -> None:
    """Mark the tensors that the reference changes, and refuse one that leaves nothing to judge."""
    inputs, case = probe.inputs, probe.case()
    call = inputs.call(case)

    def run(tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = call.bind(tensors)
        return probe.definition.reference(*args, **kwargs)

    contract, _ = observe(run, [x.clone() for x in inputs.make_tensors(case, torch.device("cpu"))])
    if any(form.dtype and form.dtype.is_complex for form in contract.forms.values()):
        raise HarnessError("its reference gives a complex result; return `view_as_real` of it")
    if not (contract.forms or contract.effects.changes):
        raise HarnessError(
            "its reference gives no tensor and changes none: there is nothing to judge"
        )
    for index in contract.effects.changes:
        probe.change_tensor(call.tensors[index].name, is_mutated=True)


def _refused_dtypes(probe: Probe) -> dict[str, str]:
    refused = {}
    for dtype in probe.signature.dtypes:
        probe.dtype = dtype
        results = probe.results()
        # A GPU may have a kernel that the CPU lacks.
        if isinstance(results, Exception) and not lacks_kernel(results):
            refused[probe.dtype] = str(results)[:120]
    return refused

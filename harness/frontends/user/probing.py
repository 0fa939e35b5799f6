"""Settling a signature by asking the reference: its sizes' limits, its effects and its dtypes."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ...judging.contract import observe
from ...model.errors import HarnessError
from . import signature as kinds
from .infer_domains import settle_floats, settle_integers
from .probe import Probe
from .signature import Dim, Signature
from .sized import Definition

_SMALL, _SMALL_BATCHES = (3, 5, 7, 6, 4), (2, 3)
_LESS_SMALL = (8, 9, 12, 16, 17, 32, 33, 64)
_LARGE = 67


def settle(definition: Definition, signature: Signature) -> Signature:
    probe = Probe(definition, signature)
    unranged = [t.name for t in signature.tensors if t.domain == kinds.INDICES and not t.below]
    for name in unranged:
        probe.change_tensor(name, below=Dim())
    _find_a_call(probe)
    _find_limits(probe)
    for tensor in probe.signature.tensors:
        if tensor.below and tensor.domain != kinds.EXAMPLE:
            settle_integers(probe, tensor, tensor.name in unranged)
            probe.zeroed.discard(tensor.name)
    settle_floats(probe)
    if not probe.works():  # its integers follow a rule that no domain has
        _keep_example_values(probe)
    _find_effects(probe)
    return _with_working_dtypes(probe)


def _find_a_call(probe: Probe) -> None:
    """One that works, at small sizes if it can be."""
    signature, zeroed = probe.signature, set(probe.zeroed)
    smalls = {False: itertools.cycle(_SMALL), True: itertools.cycle(_SMALL_BATCHES)}
    wanted = {
        size.name: 1 if size.either else size.nearest(next(smalls[signature.is_leading(size.name)]))
        for size in signature.sizes
    }
    floats = [t.name for t in signature.tensors if t.domain == kinds.ANY and t.source >= 0]
    for way in itertools.product(signature.dtypes, (zeroed, set()), (kinds.ANY, kinds.UNIT)):
        probe.signature, (probe.dtype, probe.zeroed, domain) = signature, way
        for name in floats:
            probe.change_tensor(name, domain=domain)
        if (together := probe.works(wanted)) or probe.works():
            for name, value in wanted.items():
                example = signature.by_name[name].example
                tried = (n for n in (value, *_LESS_SMALL) if n < example and probe.works({name: n}))
                small = value if together else next(tried, example)
                probe.change_size(name, small=signature.by_name[name].nearest(small))
            return
    probe.signature, probe.dtype = signature, signature.dtypes[0]
    _keep_example_values(probe)


def _keep_example_values(probe: Probe) -> None:
    """Of those tensors that must, which then keep the example's sizes too."""
    before, refusal = probe.signature, probe.results()
    called = probe.calls.call_text(probe.case())
    own = [t for t in before.tensors if t.source >= 0 and t.domain != kinds.STATE]
    for count in range(1, len(own) + 1):
        for kept, dtype in itertools.product(itertools.combinations(own, count), before.dtypes):
            probe.signature, probe.dtype = before, dtype
            for tensor in kept:
                probe.change_tensor(tensor.name, domain=kinds.EXAMPLE, below=None)
            for size in before.sizes:
                probe.change_size(size.name, small=size.example)
                if any(size.name in d.names for t in kept for d in t.dims) or any(
                    t.below for t in kept
                ):
                    probe.change_size(size.name, allowed=(size.example,))
            if probe.works():
                return
    raise HarnessError(f"on {called}, its reference raises") from refusal


def _find_limits(probe: Probe) -> None:
    free = [size for size in probe.signature.sizes if not (size.allowed or size.either)]
    for size in free:
        values = range(size.step, size.small + 1, size.step)[:64]
        least = next((n for n in values if probe.works({size.name: n})), size.small)
        probe.change_size(size.name, least=least, takes_zero=probe.works({size.name: 0}))
    for size in free:
        large, others = max(_LARGE, 2 * size.small), [other for other in free if other != size]
        tries = [(), *([other] for other in others), *itertools.combinations(others, 2)]
        works = (t for t in tries if probe.works({each.name: large for each in (size, *t)}))
        for other in next(works, ()):
            floors = (*probe.signature.by_name[other.name].at_least, size.name)
            probe.change_size(other.name, at_least=floors, least=1)


def _find_effects(probe: Probe) -> None:
    calls, case = probe.calls, probe.case()
    call = calls.call(case)

    def run(tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = call.bind(tensors)
        return probe.definition.reference(*args, **kwargs)

    contract, _ = observe(run, [x.clone() for x in calls.make_tensors(case, torch.device("cpu"))])
    if any(form.dtype and form.dtype.is_complex for form in contract.forms.values()):
        raise HarnessError("its reference gives a complex result; return `view_as_real` of it")
    if not (contract.forms or contract.effects.changes):
        raise HarnessError(
            "its reference gives no tensor and changes none: there is nothing to judge"
        )
    for at in contract.effects.changes:
        probe.change_tensor(call.tensors[at].name, changed=True)


def _with_working_dtypes(probe: Probe) -> Signature:
    dtypes, notes = [], []
    for dtype in probe.signature.dtypes:
        probe.dtype = dtype
        found = probe.results()
        # A card may have the kernel that the CPU lacks.
        if isinstance(found, list) or "not implemented for" in str(found):
            dtypes.append(dtype)
        else:
            notes.append(f"{dtype} is left out, since the reference refuses it: {str(found)[:120]}")
    return dataclasses.replace(probe.signature, dtypes=tuple(dtypes), notes=tuple(notes))


def require_dtypes(signatures: Sequence[Signature], listed: Collection[str]) -> None:
    """Raise HarnessError if a dtype that the user has asked for would never be tried."""
    for dtype in sorted(listed):
        if not any(dtype in signature.dtypes for signature in signatures):
            notes = (note for each in signatures for note in each.notes if note.startswith(dtype))
            raise HarnessError(
                f"{next(notes, f'the reference refuses {dtype}')}. Make the reference take it, or "
                "remove it from `dtypes`"
            )

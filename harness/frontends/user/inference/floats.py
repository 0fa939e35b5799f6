"""Finding the values that the reference takes in each float tensor.

A `Probe` holds the signature (the description of the op's inputs) that is being inferred, and calls
the reference on trial inputs. A tensor's domain is the set of values that it may hold: `UNIT` is
from 0 to 1, and so is `GATE`, for factors that a recurrence multiplies by at each step.
"""

import functools
import itertools

import torch

from ....inputs.parameters import Domain, TensorParameter
from .probe import Probe

_LONG_RECURRENCE = 96  # the length at which factors above 1 would make a recurrence blow up
_BLOW_UP = 1e12  # far more than any sum or low power of the inputs grows when they are doubled


def refine_floats(probe: Probe) -> None:
    """Give each float tensor of an example the widest domain in which the results have no NaN."""
    before = probe.signature
    guessed = [
        tensor.name
        for tensor in before.tensors
        if tensor.stored_at is not None and tensor.domain in (Domain.ANY, Domain.UNIT)
    ]
    for name in guessed:
        probe.change_tensor(name, domain=Domain.UNIT)
    if not probe.gives_numbers():
        probe.signature, guessed = before, []
    gates = [name for name in guessed if _is_a_gate(probe, probe.tensor(name))]
    for name in guessed:
        if name in gates:
            probe.change_tensor(name, domain=Domain.GATE)
        elif probe.gives_numbers({name: functools.partial(_scaled, 16)}):
            takes_negative = probe.gives_numbers({name: functools.partial(_scaled, -16)})
            probe.change_tensor(name, domain=Domain.ANY if takes_negative else Domain.POSITIVE)


def _scaled(factor: float, values: torch.Tensor) -> torch.Tensor:
    return (values.float() * factor).to(values.dtype)


def _is_a_gate(probe: Probe, tensor: TensorParameter) -> bool:
    """Return whether the example has the tensor in [0, 1], and larger values make results blow up.

    The test fills it with 2.5 and then with 0.5, with each size made long in turn.
    """
    stored = probe.stored_values(tensor)
    if stored is None or stored.itemsize == 1 or not ((stored >= 0) & (stored <= 1)).all():
        return False

    def largest_result(size: str, value: float) -> float:
        changes = {tensor.name: lambda values: values.fill_(value)}
        results = probe.results({size: _LONG_RECURRENCE}, changes)
        if isinstance(results, Exception):
            return 1.0
        magnitudes = (x.double().abs().nan_to_num(torch.inf) for x in results if x.numel())
        return max((float(magnitude.max()) for magnitude in magnitudes), default=1.0)

    sizes = (size.name for size in probe.signature.sizes if not size.broadcasts_to)
    return any(largest_result(n, 2.5) > _BLOW_UP * max(largest_result(n, 0.5), 1) for n in sizes)


def find_special_values(probe: Probe) -> None:
    """Find the tensors that can be tested with -inf as a mask, alone or in pairs, or with NaN."""
    floats = [
        t for t in probe.signature.tensors if t.domain == Domain.ANY and "float8" not in t.dtype
    ]
    for tensor in floats:
        if tensor.dims and not tensor.takes_neg_inf:
            probe.change_tensor(tensor.name, takes_neg_inf=_is_masked_by_neg_inf(probe, tensor))
    for tensor in floats[1:]:
        probe.change_tensor(tensor.name, takes_nan=_spreads_nan_only_by_use(probe, tensor))
    masks = [t for t in probe.signature.tensors if t.takes_neg_inf]
    for one, other in itertools.combinations(masks, 2):
        distribution = f"{one.name}+{other.name}:masked_together"
        if one.dims == other.dims and probe.gives_numbers(values=distribution):
            probe.add_values(distribution)


def _is_masked_by_neg_inf(probe: Probe, tensor: TensorParameter) -> bool:
    """Return whether -inf in half of each row changes finite results, and makes no NaN."""

    def masked(values: torch.Tensor) -> torch.Tensor:
        length = values.shape[-1]
        return values.index_fill(-1, torch.arange((length + 1) // 2, length), -torch.inf)

    sizes = {name: 8 for dim in tensor.dims[-2:] for name in dim.names[:1]}
    # No index may pick a masked element.
    zeros = {
        t.name: torch.zeros_like for t in probe.signature.tensors if t.domain == Domain.INDICES
    }
    plain, changed = (
        probe.results(sizes, zeros),
        probe.results(sizes, {**zeros, tensor.name: masked}),
    )
    if isinstance(plain, Exception) or isinstance(changed, Exception):
        return False
    pairs = [
        (a.double(), b.double()) for a, b in zip(plain, changed, strict=False) if a.shape == b.shape
    ]
    matters = any((b.isfinite() & (a != b)).any() for a, b in pairs)
    return matters and not any(b.isnan().any() for _, b in pairs)


def _spreads_nan_only_by_use(probe: Probe, tensor: TensorParameter) -> bool:
    """Return whether NaN in a first or last element reaches just the results that depend on it.

    A reference that multiplies masked values by 0 spreads NaN further, and a kernel that skips
    those values is right not to.
    """

    def with_value(place: slice, value: float, values: torch.Tensor) -> torch.Tensor:
        values.view(-1)[place] = value
        return values

    choices = [{}, *({c.name: label} for c in probe.signature.choices for label in c.labels[1:])]
    for arguments, place in itertools.product(choices, (slice(1), slice(-1, None))):
        calls = [
            probe.results(
                None, {tensor.name: functools.partial(with_value, place, value)}, arguments
            )
            for value in (torch.nan, 0.25, -3.0, 3.0)
        ]
        taken = [results for results in calls if isinstance(results, list)]
        if len(taken) < len(calls):
            return False
        for with_nan, first, *rest in zip(*taken, strict=True):
            if any(result.shape != with_nan.shape for result in (first, *rest)):
                return False
            depends = torch.stack([result.double() != first.double() for result in rest]).any(0)
            if (with_nan.double().isnan() != depends).any():
                return False
    return True

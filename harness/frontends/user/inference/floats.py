"""Finding the values that the reference takes in each float tensor.

The answers are recorded in a draft of the op's signature, which describes its inputs. A tensor's
domain is the set of values that it may hold: `UNIT` is from 0 to 1, and so is `GATE`, for factors
that a recurrence multiplies by at each step.
"""

import functools
import itertools

import torch

from ....inputs.parameters import Domain, TensorParameter
from .draft import SignatureDraft

_LONG_RECURRENCE = 96  # the length at which factors above 1 would make a recurrence blow up
_BLOW_UP = 1e12  # far more than any sum or low power of the inputs grows when they are doubled


def refine_floats(draft: SignatureDraft) -> None:
    """Give each float tensor of an example the widest domain in which the results have no NaN.

    A tensor that multiplies a recurrence gets `GATE`, and the logarithm of such a one, which is at
    most 0, gets `LOG_DECAY`. If the results have NaN even with the others in [0, 1], those keep
    their domains.
    """
    before = draft.signature
    # `stored_at` is None for a tensor that has no values in the example.
    guessed = [
        tensor.name
        for tensor in before.tensors
        if tensor.stored_at is not None and tensor.domain in (Domain.ANY, Domain.UNIT)
    ]
    for name in guessed:
        draft.change_tensor(name, domain=Domain.UNIT)  # the safest, from which each is widened
    for name in [name for name in guessed if _is_a_log_decay(draft, draft.tensor(name))]:
        draft.change_tensor(name, domain=Domain.LOG_DECAY)
        before = before.replace_tensor(name, domain=Domain.LOG_DECAY)
        guessed.remove(name)
    if not draft.gives_no_nan():
        draft.signature, guessed = before, []
    gates = [name for name in guessed if _is_a_gate(draft, draft.tensor(name))]
    for name in guessed:
        if name in gates:
            draft.change_tensor(name, domain=Domain.GATE)
        elif draft.gives_no_nan({name: functools.partial(_scaled, 16)}):
            takes_negative = draft.gives_no_nan({name: functools.partial(_scaled, -16)})
            draft.change_tensor(name, domain=Domain.ANY if takes_negative else Domain.POSITIVE)


def _scaled(factor: float, values: torch.Tensor) -> torch.Tensor:
    return (values.float() * factor).to(values.dtype)


def _is_a_gate(draft: SignatureDraft, tensor: TensorParameter) -> bool:
    """Return whether the example has the tensor in [0, 1], and larger values blow results up."""
    return _lies_in(draft, tensor, 0, 1) and _blows_up(draft, tensor, safe_value=0.5)


def _is_a_log_decay(draft: SignatureDraft, tensor: TensorParameter) -> bool:
    """Return whether the example has the tensor at most 0, and positive values blow results up.

    A factor of -2.5 would blow them up as well, whereas a log decay of -2.5 does not.
    """
    return _lies_in(draft, tensor, -torch.inf, 0) and _blows_up(draft, tensor, safe_value=-2.5)


def _lies_in(draft: SignatureDraft, tensor: TensorParameter, low: float, high: float) -> bool:
    stored = draft.stored_values(tensor)
    if stored is None or stored.itemsize == 1:
        return False
    return bool(((stored >= low) & (stored <= high)).all())


def _blows_up(draft: SignatureDraft, tensor: TensorParameter, safe_value: float) -> bool:
    """Return whether filling the tensor with 2.5 gives vastly larger results than `safe_value`.

    Each size is made long in turn, since any may be the length of a recurrence.
    """

    def largest_result(size: str, value: float) -> float:
        changes = {tensor.name: lambda values: values.fill_(value)}
        results = draft.run_reference({size: _LONG_RECURRENCE}, changes)
        if isinstance(results, Exception):
            return 1.0
        magnitudes = (x.double().abs().nan_to_num(torch.inf) for x in results if x.numel())
        return max((float(magnitude.max()) for magnitude in magnitudes), default=1.0)

    sizes = (size.name for size in draft.signature.sizes if not size.broadcasts_to)
    return any(
        largest_result(n, 2.5) > _BLOW_UP * max(largest_result(n, safe_value), 1) for n in sizes
    )


def find_special_values(draft: SignatureDraft) -> None:
    """Find the tensors that can be tested with -inf as a mask, alone or in pairs, or with NaN."""
    floats = [
        t for t in draft.signature.tensors if t.domain == Domain.ANY and "float8" not in t.dtype
    ]
    for tensor in floats:
        if tensor.dims and not tensor.takes_neg_inf:
            draft.change_tensor(tensor.name, takes_neg_inf=_is_masked_by_neg_inf(draft, tensor))
    # NaN is always tried in the first float tensor.
    for tensor in floats[1:]:
        draft.change_tensor(tensor.name, takes_nan=_nan_reaches_only_dependents(draft, tensor))
    masks = [t for t in draft.signature.tensors if t.takes_neg_inf]
    for one, other in itertools.combinations(masks, 2):
        distribution = f"{one.name}+{other.name}:masked_together"
        if one.dims == other.dims and draft.gives_no_nan(values=distribution):
            draft.add_distributions(distribution)


def _is_masked_by_neg_inf(draft: SignatureDraft, tensor: TensorParameter) -> bool:
    """Return whether -inf in half of each row changes finite results, and makes no NaN."""

    def masked(values: torch.Tensor) -> torch.Tensor:
        length = values.shape[-1]
        return values.index_fill(-1, torch.arange((length + 1) // 2, length), -torch.inf)

    sizes = {name: 8 for dim in tensor.dims[-2:] for name in dim.names[:1]}
    # No index may pick a masked element.
    zeros = {
        t.name: torch.zeros_like for t in draft.signature.tensors if t.domain == Domain.INDICES
    }
    plain, changed = (
        draft.run_reference(sizes, zeros),
        draft.run_reference(sizes, {**zeros, tensor.name: masked}),
    )
    if isinstance(plain, Exception) or isinstance(changed, Exception):
        return False
    pairs = [
        (a.double(), b.double()) for a, b in zip(plain, changed, strict=False) if a.shape == b.shape
    ]
    matters = any((b.isfinite() & (a != b)).any() for a, b in pairs)
    return matters and not any(b.isnan().any() for _, b in pairs)


def _nan_reaches_only_dependents(draft: SignatureDraft, tensor: TensorParameter) -> bool:
    """Return whether NaN in a first or last element reaches just the results that depend on it.

    A reference that multiplies masked values by 0 spreads NaN further, and a kernel that skips
    those values is right not to.
    """

    def with_value(elements: slice, value: float, values: torch.Tensor) -> torch.Tensor:
        values.view(-1)[elements] = value
        return values

    choices = [{}, *({c.name: label} for c in draft.signature.choices for label in c.labels[1:])]
    for arguments, elements in itertools.product(choices, (slice(1), slice(-1, None))):
        calls = [
            draft.run_reference(
                None, {tensor.name: functools.partial(with_value, elements, value)}, arguments
            )
            for value in (torch.nan, 0.25, -3.0, 3.0)
        ]
        accepted_calls = [results for results in calls if isinstance(results, list)]
        if len(accepted_calls) < len(calls):
            return False
        for with_nan, first, *rest in zip(*accepted_calls, strict=True):
            if any(result.shape != with_nan.shape for result in (first, *rest)):
                return False
            depends = torch.stack([result.double() != first.double() for result in rest]).any(0)
            if (with_nan.double().isnan() != depends).any():
                return False
    return True

"""Finding the values that the reference takes in a tensor: an index's range, or a float's sign."""

import functools
from collections.abc import Callable

import torch

from ....inputs.parameters import Domain, TensorParameter
from ....inputs.sizes import Dim, Size, Sizes
from ....model.errors import HarnessError
from .probe import Changes, Probe

_FAR_INDEX = 2**20  # past the end of any tensor of a probe
_USUAL_IGNORED_INDICES = (-100, -1)
_IGNORED_INDEX_NAMES = ("ignore", "padding_idx")

# Returns whether the reference takes a tensor that is filled with a value, at optional sizes.
Takes = Callable[..., bool]


def _filled(tensor: TensorParameter, value: int) -> Changes:
    return {tensor.name: lambda values: values.fill_(value)}


def refine_integers(probe: Probe, tensor: TensorParameter, must_be_indices: bool) -> None:
    """Find whether an integer tensor holds indices or lengths, and if so their range."""
    info = torch.iinfo(getattr(torch, tensor.dtype))

    def takes(value: int, sizes: Sizes | None = None) -> bool:
        return info.min <= value <= info.max and probe.works(sizes, _filled(tensor, value))

    if tensor.stored_at is not None or must_be_indices:
        far = min(info.max, _FAR_INDEX)
        if takes(0) and not takes(far):
            domain = Domain.SORTED if tensor.domain == Domain.SORTED else Domain.INDICES
            below = _end_of_range(probe, takes, far)
            probe.change_tensor(tensor.name, domain=domain, low=0, below=below)
        elif must_be_indices:
            raise HarnessError(f"the reference sets no end to {tensor.name}; give it `below=`")
        elif size := _size_of_lengths(probe, tensor):
            probe.change_tensor(tensor.name, low=min(tensor.low, 1), below=Dim((size.name,), 1, 1))
    refined = probe.tensor(tensor.name)
    if refined.domain == Domain.INDICES and refined.below:
        _find_special_indices(probe, tensor.name, refined.below.evaluate(probe.case().sizes), takes)


def _find_special_indices(probe: Probe, tensor_name: str, end: int, takes: Takes) -> None:
    """Find whether negative indices wrap round, and which indices the reference ignores."""
    scalars = probe.inputs.scalars(probe.case())
    checks_range = not (takes(-end - 7) and takes(end + 7))  # otherwise its answers tell nothing
    wraps = checks_range and takes(-1) and takes(-end)

    def is_taken_out_of_range(value: object) -> bool:
        is_outside = isinstance(value, int) and not (-end if wraps else 0) <= value < end
        return checks_range and is_outside and takes(value)

    by_argument = [
        name
        for name, value in scalars.items()
        if is_taken_out_of_range(value) or any(word in name for word in _IGNORED_INDEX_NAMES)
    ]
    given = [scalars[name] for name in by_argument]
    usual = [n for n in _USUAL_IGNORED_INDICES if is_taken_out_of_range(n) and n not in given]
    probe.change_tensor(tensor_name, takes_negative_indices=wraps, ignored=(*by_argument, *usual))


def _end_of_range(probe: Probe, takes: Takes, far: int) -> Dim:
    """Return the end of an index's range, in terms of the sizes that move it."""

    def end_at(sizes: Sizes) -> int:
        low, high = 0, far
        while high - low > 1:
            middle = min(2 * low + 1, (low + high) // 2)
            low, high = (middle, high) if takes(middle, sizes) else (low, middle)
        return high

    end, sizes, names = end_at({}), probe.case().sizes, []
    for size in probe.signature.sizes:
        others = [value for value in size.allowed if value != sizes[size.name]]
        if size.broadcasts_to or (size.allowed and not others):
            continue
        change = {size.name: others[0] if others else sizes[size.name] + 2 * size.step}
        changes_alone = probe.case(change).sizes == {**sizes, **change}
        if changes_alone and takes(0, change) and end_at(change) != end:
            names.append(size.name)
    if not names:  # the end is a size that has only one value, or a constant
        fixed = [size.name for size in probe.signature.sizes if size.allowed == (end,)]
        return Dim((fixed[0],)) if fixed else Dim((), end)
    product = Dim(tuple(names)).evaluate(sizes)
    if end % product:
        return Dim(tuple(names), 1, end - product)
    return Dim(tuple(names), end // product)


def _size_of_lengths(probe: Probe, tensor: TensorParameter) -> Size | None:
    """Return the size along which the tensor's values are lengths: past it, they stop mattering."""

    def give_same_results(one: int, other: int) -> bool:
        first, second = (probe.results(None, _filled(tensor, value)) for value in (one, other))
        if isinstance(first, Exception) or isinstance(second, Exception):
            return False
        return all(
            a.shape == b.shape and a.double().allclose(b.double(), 0, 0, equal_nan=True)
            for a, b in zip(first, second, strict=True)
        )

    sizes, largest = probe.case().sizes, tensor.below.factor - 1 if tensor.below else 0
    for size in probe.signature.sizes:
        value = sizes[size.name]
        may_be = tensor.low >= 0 and largest <= size.example and 1 < value < 100
        stops_mattering = may_be and give_same_results(value, value + 3)
        if stops_mattering and not give_same_results(value - 1, value):
            return size
    return None


def refine_floats(probe: Probe) -> None:
    """Give each float tensor of an example the widest domain in which there is no NaN result."""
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
    for name in guessed:
        if probe.gives_numbers({name: functools.partial(_scaled, 16)}):
            takes_negative = probe.gives_numbers({name: functools.partial(_scaled, -16)})
            probe.change_tensor(name, domain=Domain.ANY if takes_negative else Domain.POSITIVE)
    for tensor in probe.signature.tensors:
        is_plain_float = tensor.domain == Domain.ANY and "float8" not in tensor.dtype
        if is_plain_float and tensor.dims and not tensor.takes_neg_inf:
            probe.change_tensor(tensor.name, takes_neg_inf=_is_masked_by_neg_inf(probe, tensor))


def _scaled(factor: float, values: torch.Tensor) -> torch.Tensor:
    return (values.float() * factor).to(values.dtype)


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

"""The values that the reference takes in each tensor: an index's range, a float's sign."""

from collections.abc import Callable, Sequence

import torch

from ...model.errors import HarnessError
from . import signature as kinds
from .probe import Changes, Probe
from .signature import Dim, Size, Sizes, TensorSpec

_FAR = 2**20  # past any index of a probe
_USUAL_IGNORED = (-100, -1)
_TELLING_NAMES = ("ignore", "padding_idx")


def _filled(tensor: TensorSpec, value: int) -> Changes:
    return {tensor.name: lambda values: values.fill_(value)}


def settle_integers(probe: Probe, tensor: TensorSpec, must_be_indices: bool) -> None:
    info = torch.iinfo(getattr(torch, tensor.dtype))

    def takes(value: int, sizes: Sizes | None = None) -> bool:
        return info.min <= value <= info.max and probe.works(sizes, _filled(tensor, value))

    if tensor.source >= 0 or must_be_indices:
        far = min(info.max, _FAR)
        if takes(0) and not takes(far):
            domain = kinds.SORTED if tensor.domain == kinds.SORTED else kinds.INDICES
            probe.change_tensor(tensor.name, domain=domain, low=0, below=_end(probe, takes, far))
        elif must_be_indices:
            raise HarnessError(f"the reference sets no end to {tensor.name}; give it `below=`")
        elif length := _length_of(probe, tensor):
            probe.change_tensor(
                tensor.name, low=min(tensor.low, 1), below=Dim((length.name,), 1, 1)
            )
    if (settled := probe.tensor(tensor.name)).domain == kinds.INDICES and settled.below:
        _find_special_indices(probe, tensor.name, settled.below.at(probe.case().sizes), takes)


def _find_special_indices(probe: Probe, tensor: str, end: int, takes: Callable[..., bool]) -> None:
    names = [*probe.definition.arguments, *probe.signature.scalars, *probe.definition.defaults]
    scalars = {name: probe.calls.scalar(probe.case(), name) for name in names}
    refuses = not (takes(-end - 7) and takes(end + 7))  # or its answers tell nothing
    wraps = refuses and takes(-1) and takes(-end)

    def is_special(value: object) -> bool:
        """Out of range, and yet taken."""
        outside = isinstance(value, int) and not (-end if wraps else 0) <= value < end
        return refuses and outside and takes(value)

    given = [n for n, v in scalars.items() if is_special(v) or any(w in n for w in _TELLING_NAMES)]
    usual = [v for v in _USUAL_IGNORED if is_special(v) and v not in map(scalars.get, given)]
    probe.change_tensor(tensor, from_the_end=wraps, ignored=(*given, *usual))


def _end(probe: Probe, takes: Callable[..., bool], far: int) -> Dim:
    """Of an index's range, in terms of the sizes that move it."""

    def end(sizes: Sizes) -> int:
        low, high = 0, far
        while high - low > 1:
            middle = min(2 * low + 1, (low + high) // 2)
            low, high = (middle, high) if takes(middle, sizes) else (low, middle)
        return high

    first, sizes = end({}), probe.case().sizes
    names = []
    for size in (size for size in probe.signature.sizes if not size.either):
        others = (
            [n for n in size.allowed if n != sizes[size.name]]
            if size.allowed
            else [sizes[size.name] + 2 * size.step]
        )
        changed = {size.name: others[0]} if others else {}
        alone = probe.case(changed).sizes == {**sizes, **changed}
        if changed and alone and takes(0, changed) and end(changed) != first:
            names.append(size.name)
    if not names:  # a size with one allowed value, or a fixed one
        fixed = [s.name for s in probe.signature.sizes if s.allowed == (first,)]
        return Dim(tuple(fixed[:1])) if fixed else Dim((), first)
    product = Dim(tuple(names)).at(sizes)
    return (
        Dim(tuple(names), 1, first - product)
        if first % product
        else Dim(tuple(names), first // product)
    )


def _length_of(probe: Probe, tensor: TensorSpec) -> Size | None:
    """The size past which its values stop mattering, if they are lengths along one."""

    def same(a: int, b: int) -> bool:
        first, second = (probe.results(None, _filled(tensor, value)) for value in (a, b))
        return isinstance(first, list) and isinstance(second, list) and _equal(first, second)

    sizes, top = probe.case().sizes, tensor.below.times - 1 if tensor.below else 0
    for size in probe.signature.sizes:
        value = sizes[size.name]
        could_be = tensor.low >= 0 and top <= size.example and 1 < value < 100
        if could_be and same(value, value + 3) and not same(value - 1, value):
            return size
    return None


def _equal(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and a.double().allclose(b.double(), 0, 0, True) for a, b in pairs)


def settle_floats(probe: Probe) -> None:
    """Each of an example's takes the widest domain in which the reference still gives numbers."""
    before = probe.signature
    guessed = [
        t.name for t in before.tensors if t.source >= 0 and t.domain in (kinds.ANY, kinds.UNIT)
    ]
    for name in guessed:
        probe.change_tensor(name, domain=kinds.UNIT)
    if not probe.gives_numbers():
        probe.signature, guessed = before, []
    for name in guessed:
        large, negative = (
            probe.gives_numbers({name: lambda x, f=factor: (x.float() * f).to(x.dtype)})  # type: ignore[misc]
            for factor in (16, -16)
        )
        probe.change_tensor(
            name, domain=kinds.UNIT if not large else kinds.ANY if negative else kinds.POSITIVE
        )
    for tensor in probe.signature.tensors:
        if tensor.domain == kinds.ANY and tensor.dims and "float8" not in tensor.dtype:
            probe.change_tensor(
                tensor.name, takes_masks=tensor.takes_masks or _takes_masks(probe, tensor)
            )


def _takes_masks(probe: Probe, tensor: TensorSpec) -> bool:
    """Whether -inf in half of each row makes no NaN, and changes results that stay numbers."""

    def masked(values: torch.Tensor) -> torch.Tensor:
        length = values.shape[-1]
        return values.index_fill(-1, torch.arange((length + 1) // 2, length), -torch.inf)

    wide = {name: 8 for dim in tensor.dims[-2:] for name in dim.names[:1]}
    firsts = {
        t.name: torch.zeros_like for t in probe.signature.tensors if t.domain == kinds.INDICES
    }
    plain, found = probe.results(wide, firsts), probe.results(wide, {**firsts, tensor.name: masked})
    if not (isinstance(plain, list) and isinstance(found, list)):
        return False
    pairs = [
        (a.double(), b.double()) for a, b in zip(plain, found, strict=False) if a.shape == b.shape
    ]
    changed = any((b.isfinite() & (a != b)).any() for a, b in pairs)
    return changed and not any(b.isnan().any() for _, b in pairs)

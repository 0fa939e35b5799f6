"""Large sizes at which to time an op with named sizes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ...model.case import Case
from ..builtin.fixed import STANDARD_DTYPES
from .cost import count_on_meta
from .signature import Signature

if TYPE_CHECKING:
    from .sized import SizedCalls

# The elements of the largest input, on a card and in the interpreter.
_TARGETS = {False: (2**20, 2**24, 2**26), True: (2**10, 2**12)}
_MOST_PEAK, _MOST_FLOPS = 2**28, 2**39
_MOST_BATCHES, _HEAD_WIDTH = 32, 128


def timed_cases(calls: "SizedCalls", small: bool) -> Iterator[Case]:
    """Powers of two; then the middle one with odd sizes, and with few rows, as in decoding."""
    signature = calls.signatures[0]
    cases = [_grown(calls, target, small) for target in _TARGETS[small]]
    middle = cases[len(cases) // 2]
    free = [size.name for size in signature.sizes if _ceiling(signature, size.name) is None]
    cases.append(calls.with_sizes(middle, {name: middle.sizes[name] + 1 for name in free}))
    if len(free) > 1:
        cases.append(calls.with_sizes(middle, {free[0]: 16}))
    for dtype in [d for d in STANDARD_DTYPES if d in signature.dtypes] or signature.dtypes[:1]:
        yield from (case.replace(dtype=dtype) for case in cases)


def _ceiling(signature: Signature, name: str) -> int | None:
    """Of a size that real calls do not grow: groups, a batch, or the width of a head."""
    size, dims = signature.by_name[name], [d for t in signature.tensors for d in t.dims]
    if size.either or any(name in dim.names[1:] for dim in dims):
        return size.nearest(1 if size.either else 2)
    if signature.is_leading(name):
        return max(size.allowed, default=_MOST_BATCHES)
    last = [name in t.dims[-1].names for t in signature.tensors if len(t.dims) > 3]
    inside = any(name in dim.names for t in signature.tensors for dim in t.dims[:-1])
    if size.allowed or (any(last) and not inside):
        return size.nearest(max(_HEAD_WIDTH, size.example))
    return None


def _grown(calls: "SizedCalls", target: int, small: bool) -> Case:
    """Doubles the sizes in turn, and those that the example has equal together."""
    signature = calls.signatures[0]
    start = {s.name: 1 if signature.is_leading(s.name) or s.either else 16 for s in signature.sizes}
    case = calls.case(sizes=start)

    def doubled(names: list[str]) -> Case | None:
        sizes = {n: min(2 * case.sizes[n], _ceiling(signature, n) or 2**40) for n in names}
        larger = calls.with_sizes(case, sizes)
        if larger == case or calls.elements(larger) > target:
            return None
        call = calls.call(larger)
        tensors = [
            torch.empty(a.shape, dtype=getattr(torch, a.dtype), device="meta") for a in call.tensors
        ]
        args, kwargs = call.bind(tensors)
        if calls.work(larger) > _MOST_PEAK or small:
            count = count_on_meta(lambda: calls.definition.reference(*args, **kwargs))
            peak, flops = (count.peak, count.flops) if count else (calls.work(larger), 0)
            if peak > (4 * target if small else _MOST_PEAK) or flops > _MOST_FLOPS:
                return None
        return larger

    names = list(signature.by_name)
    batches = [name for name in names if signature.is_leading(name)]
    inner = [name for name in names if name not in batches]
    for _ in range(0 if small else 2):
        case = doubled(batches) or case
    for group in (inner, *([name] for name in batches[::-1]), *([name] for name in inner)):
        while larger := doubled(group):
            case = larger
    return case

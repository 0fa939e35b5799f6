"""The large cases at which an op is timed.

Nightly runs keep their history of times by case id, so a change to these rules restarts it.
"""

from collections.abc import Iterator, Sequence

from ...model.case import Case
from ..op_inputs import OpInputs
from ..signature import Signature

STANDARD_DTYPES = ("bfloat16", "float32")
# The element counts of the largest input.
_TARGETS_ON_A_GPU = (2**20, 2**24, 2**26)
_TARGETS_IN_THE_INTERPRETER = (2**10, 2**12)
# Limits for the reference: the elements of the largest tensor that it makes, and its flops.
_MAX_PEAK_ELEMENTS = 2**28
_MAX_FLOPS = 2**39
_MAX_BATCHES = 32
_HEAD_WIDTH = 128


def timed_cases(inputs: OpInputs, seed: int, small: bool) -> Sequence[Case]:
    """Return the cases to time. If `small`, they are small enough for the interpreter.

    They are generated only if the op has no list of its own, as the built-in and aten ops have.
    """
    listed = inputs.listed_timed_cases(seed, small)
    return list(_generated(inputs, small)) if listed is None else listed


def _generated(inputs: OpInputs, small: bool) -> Iterator[Case]:
    """Yield a case for each target element count, and two variants of the middle one.

    The first cases have sizes that are powers of two. One variant has odd sizes, and the other has
    only 16 rows, as in decoding.
    """
    signature = inputs.signatures[0]
    targets = _TARGETS_IN_THE_INTERPRETER if small else _TARGETS_ON_A_GPU
    cases = [_grown_to(inputs, target, small) for target in targets]
    middle = cases[len(cases) // 2]
    sizes = signature.sizes_of(middle)
    unlimited = [name for name in sizes if _realistic_limit(signature, name) is None]
    cases.append(signature.with_sizes(middle, {name: sizes[name] + 1 for name in unlimited}))
    if len(unlimited) > 1:
        cases.append(signature.with_sizes(middle, {unlimited[0]: 16}))
    for dtype in [d for d in STANDARD_DTYPES if d in signature.dtypes] or signature.dtypes[:1]:
        yield from (case.replace(dtype=dtype) for case in cases)


def _realistic_limit(signature: Signature, name: str) -> int | None:
    """Return the limit of a size that real calls keep small, or None if it may grow freely.

    Such sizes are broadcast dims, group counts, batches and the width of an attention head.
    """
    size, tensors = signature.size_named[name], signature.tensors
    # `nearest` gives the closest value that the size takes. `few_values` are its only values, if it
    # has a short list of them.
    if size.broadcasts_to:
        return size.nearest(1)
    # A later factor of a product, as G in `H*G`, counts groups.
    if any(name in dim.names[1:] for tensor in tensors for dim in tensor.dims):
        return size.nearest(2)
    if signature.is_batch(name):
        return max(size.few_values, default=_MAX_BATCHES)
    is_last = any(name in tensor.dims[-1].names for tensor in tensors if len(tensor.dims) > 3)
    is_outer = any(name in dim.names for tensor in tensors for dim in tensor.dims[:-1])
    if size.few_values or (is_last and not is_outer):
        return size.nearest(max(_HEAD_WIDTH, size.example))
    return None


def _grown_to(inputs: OpInputs, target: int, small: bool) -> Case:
    """Return a case whose sizes were doubled until its largest input nears `target` elements.

    Batch sizes first grow to 4, unless `small`. The other sizes then grow together, and finally
    each size grows alone.
    """
    signature = inputs.signatures[0]
    batches = [name for name in signature.size_named if signature.is_batch(name)]
    others = [name for name in signature.size_named if name not in batches]
    start = {s.name: 1 if s.name in batches or s.broadcasts_to else 16 for s in signature.sizes}
    case = signature.case(sizes=start)

    def doubled(names: list[str]) -> Case | None:
        """Return the case with these sizes doubled, or None if it cannot grow within the limits."""
        sizes = signature.sizes_of(case)
        wanted = {
            name: min(2 * sizes[name], _realistic_limit(signature, name) or 2**40) for name in names
        }
        larger = signature.with_sizes(case, wanted)
        if larger == case or inputs.elements(larger) > target:
            return None
        if small or inputs.work(larger) > _MAX_PEAK_ELEMENTS:
            peak, flops = inputs.reference_cost(larger)
            if peak > (4 * target if small else _MAX_PEAK_ELEMENTS) or flops > _MAX_FLOPS:
                return None
        return larger

    for _ in range(0 if small else 2):
        case = doubled(batches) or case
    for names in (others, *([name] for name in (*reversed(batches), *others))):
        while larger := doubled(names):
            case = larger
    return case

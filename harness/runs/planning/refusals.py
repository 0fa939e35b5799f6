"""Whether a user's op had to take the input that it refused.

The harness tries dtypes, layouts and sizes that the user never mentioned. An exception there harms
nobody, so it fails the check only if the nearest input that the user did show or declare is refused
in the same way.

An input is *shown* if the example in the op's spec has it, and *declared* if the implementation's
`supports` lists it. A refusal is *deliberate* if it comes from the implementation's own `raise` or
`assert`.
"""

from collections.abc import Collection

from ...devices.vendors.facts import Limits
from ...judging.spec import Spec
from ...model.case import CAPTURED, FLOATS, STORED, Case
from ...model.faults import Fault, Kind, Outcome
from ...model.groups import TILE
from .supports import Support

_USUAL_DTYPES = ("float32", "float16", "bfloat16")


def refusal_in(outcome: Outcome) -> Fault | None:
    """Return the outcome's only fault, if that is an exception or a refused launch."""
    if outcome.has_failed and len(outcome.faults) == 1:
        return outcome.fault(Kind.RAISED) or outcome.fault(Kind.LAUNCH_LIMIT)
    return None


def is_grid_over_heads(spec: Spec, case: Case, refusal: Fault, limits: Limits) -> bool:
    """Return whether a launch was refused for too long an axis of its grid, in a call with heads.

    Such a refusal may be excused: any model may have 65,536 rows, but few have so many batches
    times heads. The result is False on a device that limits the whole grid's programs, because
    ordinary sizes reach that limit.
    """
    has_heads = any(len(tensor.shape) > 3 for tensor in spec.inputs.call(case).tensors)
    # `excess` is the grid as a multiple of its limit. It is unset for any other limit.
    is_grid = refusal.kind is Kind.LAUNCH_LIMIT and bool(refusal.excess)
    return is_grid and has_heads and not limits.grid_product


def nearest_declared_case(
    spec: Spec, support: Support, case: Case, refusal: Fault, chosen_dtypes: Collection[str]
) -> Case | None:
    """Return the nearest case that has only what the user showed or declared.

    An example stands for other sizes too, so those are kept unless the refusal is deliberate. A
    kernel that only compiles for powers of two therefore fails, but one that asserts so does not.
    With no example, a size of one tile takes the place of the example's.

    The result is None if the op takes none of the dtypes that were shown or declared, and `case`
    itself if no nearer case is valid.
    """
    inputs, listed = spec.inputs, spec.shown_dtypes(case) or ()
    if case.values in (STORED, CAPTURED):  # it is the user's own example, or a real call
        return case
    dtypes = [*listed, *(support.dtypes or ()), *chosen_dtypes]
    if not dtypes and not refusal.deliberate:
        dtypes = list(_USUAL_DTYPES)
    nearest = case
    if case.dtype not in dtypes and (case.dtype in FLOATS or inputs.dtypes[0] in FLOATS):
        if (dtype := next((d for d in dtypes if d in inputs.dtypes), None)) is None:
            return None
        nearest = inputs.with_dtype(case, dtype)
    for index in range(len(inputs.call(case).tensors)):
        if case.layout(index) not in (support.layouts or ()):
            nearest = nearest.with_layout(index, "contiguous")
    signature = inputs.signature(case)
    # The harness varies some arguments that `arguments=` does not list. The function may reject
    # those values with its own `raise`, but must not crash on them.
    if refusal.deliberate:
        unlisted = [choice.name for choice in signature.choices if choice.usual is not None]
        nearest = nearest.with_args(**dict.fromkeys(unlisted))
    nearest = nearest.replace(values=signature.plain_values)
    sizes = signature.sizes_of(case)
    for size in signature.sizes:
        if size.allowed or size.name in support.sizes:  # the user has listed its values
            continue
        if refusal.deliberate and not (spec.has_example or signature.is_batch(size.name)):
            sizes[size.name] = TILE
        # An empty size, and one that may be 1 so as to broadcast, are always reset.
        elif refusal.deliberate or size.broadcasts_to or not sizes[size.name]:
            sizes[size.name] = size.example
    nearest = inputs.with_short_loops(inputs.with_sizes(nearest, sizes))
    if support.excludes(spec, nearest):
        return support.nearest_inside(spec, nearest) or case
    return nearest if inputs.is_valid(nearest) else case

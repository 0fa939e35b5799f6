"""Keeping a tensor valid when no domain explains it, by giving it the example's own values.

A domain is a rule for a tensor's values that the harness can generate from, such as indices or
offsets. The functions change a draft of the op's signature, which lists its parameters and sizes.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from ....inputs.parameters import Distinct, Domain, TensorParameter
from ....inputs.sizes import Size
from ....model.errors import HarnessError
from .draft import SignatureDraft, are_equal


def keep_example_values(draft: SignatureDraft, names: Sequence[str] = ()) -> None:
    """Give the example's values to these tensors, and to as few others as the reference needs.

    The sizes of those tensors are then fixed, and so is each size that their values may refer to.
    """
    # `refusal` is the reference's exception, if it raises. A placeholder is the value that fills an
    # integer tensor whose domain is not known yet.
    before, refusal, placeholders = draft.signature, draft.run_reference(), draft.placeholders
    shapes = ", ".join(f"{t.name}: {list(t.shape(draft.case().sizes))}" for t in before.tensors)
    stored = [t for t in before.tensors if draft.stored_values(t) is not None]
    needed = [t for t in stored if t.name in names or t.domain == Domain.EXAMPLE]
    others = [t for t in stored if t not in needed and t.domain != Domain.STATE]
    subsets = (c for count in range(len(others) + 1) for c in itertools.combinations(others, count))
    for more, dtype in itertools.product(subsets, before.dtypes):
        draft.signature, draft.dtype, kept = before, dtype, [*needed, *more]
        draft.placeholders = {name: n for name, n in placeholders.items() if name not in names}
        for tensor in kept:
            draft.change_tensor(tensor.name, domain=Domain.EXAMPLE, below=None, total=None)
            draft.change_tensor(tensor.name, distinct=Distinct.NO, is_sorted=False)
        for size in before.sizes:
            draft.change_size(size.name, small=size.example, allowed=(size.example,))
        if kept and draft.reference_accepts():
            _free_other_sizes(draft, before.sizes, kept)
            return
    cause = refusal if isinstance(refusal, Exception) else None
    raise HarnessError(f"on {before.op}({shapes}), its reference raises") from cause


def _free_other_sizes(
    draft: SignatureDraft, sizes: Sequence[Size], kept: list[TensorParameter]
) -> None:
    """Let the sizes that the `kept` tensors do not depend on vary again.

    The signature gets a warning for the user that names the sizes which stay fixed.
    """
    fixed = {name for tensor in kept for dim in tensor.dims for name in dim.names}
    integers = (draft.stored_values(tensor) for tensor in kept if "int" in tensor.dtype)
    largest = max((int(x.max()) for x in integers if x is not None and x.numel()), default=None)
    # If a kept tensor holds integers, they may refer to a size that it does not have. To find out,
    # double that size, and see whether the results depend on the floats in its last slice.
    for size in (size for size in sizes if size.name not in fixed):
        frozen = draft.signature
        draft.change_size(size.name, allowed=size.allowed)
        if largest is None or size.allowed:
            continue
        larger, changes = {size.name: 2 * size.example}, draft.last_slice_changes(size.name)
        results = draft.run_reference(larger)
        if isinstance(results, Exception) or are_equal(
            results, draft.run_reference(larger, changes)
        ):
            draft.signature = frozen  # the integers decide how much of it is read
            fixed.add(size.name)
        elif size.example >= largest:  # they may point into it, so it may only grow
            draft.change_size(size.name, minimum=size.example, takes_zero=False)
        elif draft.reference_accepts({size.name: size.small}):
            draft.change_size(size.name, small=size.small)
    draft.signature = dataclasses.replace(draft.signature, caveats=(_caveat(draft, kept, fixed),))


def _caveat(draft: SignatureDraft, kept: list[TensorParameter], fixed: set[str]) -> str:
    """Return a note that these tensors keep the example's values, and how to vary them."""
    op, names = draft.signature.op, " and ".join(tensor.name for tensor in kept)
    sizes = [size for size in draft.signature.sizes if size.name in fixed]
    frozen = (
        f", and {', '.join(f'{s.name}={s.example}' for s in sizes)} in every case" if sizes else ""
    )
    parameters = ", ".join([*draft.signature.size_named, "dtype"])
    return (
        f"The rule behind {names} of {op} was not recognised, so the example's values are kept"
        f'{frozen}. To vary them, write `harness.Op("{op}", reference, make=inputs)`, where '
        f"`def inputs({parameters})` returns the arguments."
    )

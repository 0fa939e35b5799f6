"""The cases at which an overload is timed.

Nightly runs match timings by case id, so a change to these cases starts a new history.
"""

from collections.abc import Sequence

import torch

from ...inputs.generator.timed import STANDARD_DTYPES
from ...model.case import Case
from .families import Family
from .inputs import AtenInputs
from .reference import Reference
from .signature import AtenSignature

SMALL_ELEMENTS = 2**12  # for the interpreter
_MAX_CPU_ELEMENTS = 2**16  # aten is asked about a larger case on the meta device


def targets(family: Family) -> tuple[int, int]:
    """Return the element counts of a medium and a large case, fewer for matmuls and sorts."""
    return (2**18, 2**22) if family in (Family.PRODUCT, Family.SORT) else (2**20, 2**24)


def cases_near(
    elements: int,
    inputs: AtenInputs,
    signature: AtenSignature,
    dtypes: Sequence[str],
    reference: Reference,
) -> list[Case]:
    """Return one call of about this many elements in each standard dtype, if aten takes any.

    Only `dtypes` are used, and the example's dtype if none of them is standard. Sizes are left at
    the example's, from the last one back, until aten takes the call and no tensor has over four
    times `elements`.
    """
    sizes = list(_wanted_sizes(elements, signature, inputs.family).items())
    device = torch.device("cpu" if elements <= _MAX_CPU_ELEMENTS else "meta")
    for count in range(len(sizes), 0, -1):  # the later sizes, such as a window's, may not grow
        case = signature.write_sizes(signature.example, dict(sizes[:count]))
        results = reference.results(case, device) if inputs.elements(case) <= 4 * elements else None
        if results is not None and all(result.numel() <= 4 * elements for result in results):
            standard = [dtype for dtype in STANDARD_DTYPES if dtype in dtypes]
            return [case.replace(dtype=dtype) for dtype in standard or [case.dtype]]
    return []


def _wanted_sizes(elements: int, signature: AtenSignature, family: Family) -> dict[str, int]:
    """Return powers of two that give the first tensor about this many elements.

    With two sizes it is square. With more it is a batch of 64x64 images or, for a matrix product
    with three sizes, four square matrices. Up to two sizes of other tensors, such as N in `mm`, get
    about the second innermost size. Any further size stays near the example's.
    """
    first, edge_length = signature.sizes_of_first_tensor, 2 ** (elements.bit_length() // 2)
    shapes = {0: [1, 1], 1: [elements, 64], 2: [edge_length, elements // edge_length]}
    if family == Family.PRODUCT:
        shapes[3] = [edge_length // 2, edge_length // 2, 4]
    innermost_first = shapes.get(len(first), [64, 64, max(1, elements >> 15), 8, 1, 1])
    wanted = dict(zip(first, innermost_first, strict=False))
    others = [size for size in signature.sizes if size not in first]
    wanted |= {size: innermost_first[1] + 4 * n + 2 for n, size in enumerate(others[:2])}
    return {
        size.name: size.nearest(2 ** (wanted.get(size, size.example).bit_length() - 1))
        for size in signature.sizes
    }

"""The case that a user asks for by its shape, as in `--shape 64x32` or `--shape M=64,N=32`.

A signature describes a family of an op's calls by named sizes, and a case is one such call.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..model.case import FLOATS, Case
from ..model.errors import HarnessError
from ..project.config import one_of
from .signature import Signature
from .sizes import Sizes


def case_of_shape(
    signatures: Sequence[Signature], shape: Sizes | Sequence[int] | None, dtype: str
) -> Case:
    """Return a case of the first signature that takes the shape, or raise the first one's error."""
    errors = []
    for signature in signatures:
        try:
            return _case_of(signature, {} if shape is None else shape, dtype)
        except HarnessError as error:
            errors.append(error)
    raise errors[0]


def _case_of(signature: Signature, shape: Sizes | Sequence[int], dtype: str) -> Case:
    """Return the case for a requested shape and dtype, or raise if the op refuses the sizes."""
    given = shape if isinstance(shape, Mapping) else _sizes_for_shape(signature, shape)
    for name, value in given.items():
        size = signature.size_named[one_of(f"size of {signature.op}", name, signature.size_named)]
        if type(value) is not int or not size.takes(value):
            raise HarnessError(f"{signature.op} does not take {name}={value} ({size})")
    sizes = {**{size.name: size.example for size in signature.sizes}, **given}
    # An op that takes no floats ignores `dtype`, and gets its default one.
    case = signature.case(dtype if signature.dtypes[0] in FLOATS else "", sizes)
    for name, value in signature.sizes_of(case).items():
        if given.get(name, value) != value:
            raise HarnessError(
                f"{signature.op} does not take {name}={given[name]} with the other sizes; "
                f"it would take {name}={value}"
            )
    return case


def _sizes_for_shape(signature: Signature, shape: Any) -> dict[str, int]:
    """Return the named sizes with which the first tensor has this shape, or raise."""
    dims, examples = signature.first_dims, {size.name: size.example for size in signature.sizes}
    if isinstance(shape, Sequence) and len(shape) == len(dims):
        solved = {}
        for dim, value in zip(dims, shape, strict=True):
            if dim.names and type(value) is int:
                # A dim is a product of sizes plus an offset. It is solved for its first size.
                growth_per_unit = dim.evaluate({**examples, dim.names[0]: 1}) - dim.offset
                solved[dim.names[0]] = (value - dim.offset) // max(growth_per_unit, 1)
        if [dim.evaluate(examples | solved) for dim in dims] == list(shape):
            return solved
    names = ",".join(f"{name}={value}" for name, value in examples.items())
    raise HarnessError(
        f"the shape {shape} does not fit {signature.parameters[0]}; name the sizes, as in {names}"
    )

"""A signature from named sizes, such as `{"a": "M K", "b": "K N"}`.

A signature lists an op's parameters and sizes, and each tensor's domain: the values it may hold.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...inputs.parameters import Domain, TensorParameter
from ...inputs.signature import Signature
from ...inputs.sizes import Dim, Size
from ...model.case import FLOATS
from ...model.errors import HarnessError
from ...project.config import dtype_named, one_of
from .inputs import choices_of

_DOMAINS = (Domain.POSITIVE, Domain.UNIT, Domain.PROBABILITIES, Domain.INDICES, Domain.SORTED)
_USUAL_SIZE = 16  # the first value at which each named size is tried


@dataclass(frozen=True)
class Input:
    """A tensor argument that needs more than a shape to describe it.

    Example:
        {"logits": "M V", "target": harness.Input("M", torch.int32, below="V")}

    Parameters:
        shape: Its named sizes, as in `"B H*G L D"`.
        dtype: Its dtype. By default it goes through the op's float dtypes; indices are int64.
        domain: `positive`, `unit` (from 0 to 1), `probabilities` (rows that sum to 1), `indices`
            or `sorted`.
        below: The exclusive limit of its integers: a size, such as `"V"`, or a number. They start
            at 0.
        make: Makes its values. It is called with those of `shape`, `dtype` and the named sizes
            that it has parameters for, and with torch's generator seeded.
        optional: Whether None is passed for it too.
        gradient: Whether its gradient is judged.
    """

    shape: str
    dtype: Any = None
    domain: str | None = None
    below: str | int | None = None
    make: Callable[..., Any] | None = None
    optional: bool = False
    gradient: bool = True


def parse_dim(text: str) -> Dim:
    """Return the dim that is written as `M`, `16`, `H*G`, `2*N` or `B+1`.

    A `Dim` is a product of named sizes, times a number, plus an offset.
    """
    match = re.fullmatch(r"(\w+(?:\*\w+)*)([+-]\d+)?", text, re.ASCII)
    factors = match[1].split("*") if match else []
    if not match or not all(f.isdigit() or f.isidentifier() for f in factors):
        raise HarnessError(f"{text!r} is no size; write a name, a number, H*G, 2*N or B+1")
    number = math.prod(int(factor) for factor in factors if factor.isdigit())
    return Dim(tuple(f for f in factors if not f.isdigit()), number, int(match[2] or 0))


def _parse_shape(text: Any) -> tuple[Dim, ...]:
    """Return the dims of a shape that is written as `"B H*G L"` or `"(M, K)"`."""
    if not isinstance(text, str):
        raise HarnessError(f'a shape is text such as "M K", or a harness.Input, not {text!r}')
    tight = re.sub(r"\s*([*+-])\s*", r"\1", text.strip("()[] "))
    return tuple(map(parse_dim, filter(None, re.split(r"[\s,]+", tight))))


def _tensor_parameter(name: str, given: Input) -> TensorParameter:
    """Return the tensor parameter for a user's `Input`, checking its dtype and domain."""
    domain = Domain(one_of("domain", given.domain, _DOMAINS)) if given.domain else Domain.ANY
    holds_integers = domain == Domain.INDICES or given.below is not None
    dtype = "int64" if holds_integers else ""
    dtype = dtype_named(given.dtype) if given.dtype else dtype
    below = None if given.below is None else parse_dim(str(given.below).replace(" ", ""))
    # Integers are drawn from `low` up to, but not including, `below`.
    low = int(domain == Domain.POSITIVE and "int" in dtype)
    if given.make:
        domain = Domain.MADE
    elif "int" not in dtype:
        if holds_integers:
            raise HarnessError(f"indices and `below=` need an integer dtype, not {dtype}")
        domain = Domain.MASK if dtype == "bool" else domain
    elif domain in (Domain.UNIT, Domain.PROBABILITIES):
        raise HarnessError(f"the domain {domain} needs a float dtype, not {dtype}")
    elif below:
        domain = {Domain.ANY: Domain.INDICES, Domain.POSITIVE: Domain.INTEGERS}.get(domain, domain)
    elif domain != Domain.INDICES:  # the range of indices is inferred later
        low = low or (0 if dtype == "uint8" else -128)
        below = Dim((), 128 if low else 256)
        domain = domain if domain == Domain.SORTED else Domain.INTEGERS
    return TensorParameter(
        name,
        _parse_shape(given.shape),
        dtype,
        domain,
        low,
        below,
        is_optional=given.optional,
        is_differentiable=given.gradient,
    )


def named_signature(op: str, inputs: Mapping[str, Any], arguments: Mapping[str, Any]) -> Signature:
    """Return the signature that an op's `inputs` and `arguments=` describe."""
    tensors = []
    for name, given in inputs.items():
        try:
            tensors.append(
                _tensor_parameter(name, given if isinstance(given, Input) else Input(given))
            )
        except HarnessError as error:
            raise HarnessError(f"the input {name}: {error}") from error
    names = list(dict.fromkeys(n for tensor in tensors for dim in tensor.dims for n in dim.names))
    for tensor in tensors:
        for name in tensor.below.names if tensor.below else ():
            one_of(f"size, for `below=` of {tensor.name},", name, names)
    # A tensor whose dtype is "" takes the dtype of each case.
    dtypes = (tensors[0].dtype,) if all(tensor.dtype for tensor in tensors) else FLOATS
    sizes = tuple(Size(name, _USUAL_SIZE) for name in names)
    return Signature(op, (*tensors, *choices_of(arguments)), sizes, dtypes)


def with_allowed_sizes(signature: Signature, allowed: Mapping[str, Any]) -> Signature:
    """Return the signature with each size limited to the values that `sizes=` lists for it.

    A name that this signature lacks is skipped, since it may belong to another example of the op.
    """
    for name, given in allowed.items():
        values = given if isinstance(given, Sequence | set) else [given]
        if not values or not all(type(value) is int and value >= 0 for value in values):
            raise HarnessError(f"sizes: {name} takes whole numbers, not {given!r}")
        if size := signature.size_named.get(name):
            size = dataclasses.replace(size, allowed=tuple(sorted(set(values))))
            example = size.nearest(size.example)
            signature = signature.replace_size(name, allowed=size.allowed, example=example)
    return signature

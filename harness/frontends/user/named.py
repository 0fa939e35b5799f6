"""A signature that is said outright: `{"a": "M K", "b": "K N"}`."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...model.case import FLOATS
from ...model.errors import HarnessError
from ...project.config import dtype_named, one_of
from . import signature as kinds
from .signature import Choice, Dim, Signature, Size, TensorSpec

_DOMAINS = (kinds.POSITIVE, kinds.UNIT, kinds.PROBABILITIES, kinds.INDICES, kinds.SORTED)
_USUAL_SIZE = 16


@dataclass(frozen=True)
class Input:
    """A tensor argument of which there is more to say than its shape.

    Parameters:
        shape: Its named sizes, as in `"B H*G L D"`.
        dtype: Its dtype. By default it goes through the op's float dtypes; indices are int64.
        domain: `positive`, `unit` (from 0 to 1), `probabilities` (rows that sum to 1), `indices`
            or `sorted`.
        below: Where its integers end: a size, such as `"V"`, or a number. They start at 0.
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
    found = re.fullmatch(r"(\w+(?:\*\w+)*)([+-]\d+)?", text, re.ASCII)
    factors = found[1].split("*") if found else []
    if not found or not all(f.isdigit() or f.isidentifier() for f in factors):
        raise HarnessError(f"{text!r} is no size; write a name, a number, H*G, 2*N or B+1")
    times = math.prod(int(factor) for factor in factors if factor.isdigit())
    return Dim(tuple(f for f in factors if not f.isdigit()), times, int(found[2] or 0))


def _dims(text: Any) -> tuple[Dim, ...]:
    if not isinstance(text, str):
        raise HarnessError(f'a shape is text such as "M K", or a harness.Input, not {text!r}')
    tight = re.sub(r"\s*([*+-])\s*", r"\1", text.strip("()[] "))
    return tuple(map(parse_dim, filter(None, re.split(r"[\s,]+", tight))))


def _tensor(name: str, given: Any) -> TensorSpec:
    given = given if isinstance(given, Input) else Input(given)
    domain = one_of("domain", given.domain, _DOMAINS) if given.domain else kinds.ANY
    whole = domain == kinds.INDICES or given.below is not None
    dtype = dtype_named(given.dtype) if given.dtype else "int64" if whole else ""
    below = None if given.below is None else parse_dim(str(given.below).replace(" ", ""))
    tensor = TensorSpec(name, _dims(given.shape), dtype, domain, below=below)
    tensor = dataclasses.replace(tensor, optional=given.optional, gradient=given.gradient)
    if given.make:
        return dataclasses.replace(tensor, domain=kinds.MADE)
    if "int" not in dtype:
        if whole:
            raise HarnessError(f"indices and `below=` need an integer dtype, not {dtype}")
        return dataclasses.replace(tensor, domain=kinds.MASK) if dtype == "bool" else tensor
    if domain in (kinds.UNIT, kinds.PROBABILITIES):
        raise HarnessError(f"the domain {domain} needs a float dtype, not {dtype}")
    if below:
        domain = {kinds.ANY: kinds.INDICES, kinds.POSITIVE: kinds.INTEGERS}.get(domain, domain)
        return dataclasses.replace(tensor, domain=domain, low=int(given.domain == kinds.POSITIVE))
    if domain == kinds.INDICES:
        return tensor  # the reference is asked for their range
    low = 1 if domain == kinds.POSITIVE else 0 if dtype == "uint8" else -128
    domain = domain if domain == kinds.SORTED else kinds.INTEGERS
    return dataclasses.replace(tensor, domain=domain, low=low, below=Dim((), 128 + 128 * (not low)))


def named_signature(inputs: Mapping[str, Any], arguments: Mapping[str, Any]) -> Signature:
    tensors = []
    for name, given in inputs.items():
        try:
            tensors.append(_tensor(name, given))
        except HarnessError as error:
            raise HarnessError(f"the input {name}: {error}") from error
    names = list(dict.fromkeys(n for tensor in tensors for dim in tensor.dims for n in dim.names))
    for tensor in tensors:
        for name in tensor.below.names if tensor.below else ():
            one_of(f"size, for `below=` of {tensor.name},", name, names)
    follows = any(not tensor.dtype for tensor in tensors)
    return Signature(
        tuple(tensors),
        {name: Choice(name) for name in arguments},
        tuple(Size(name, _USUAL_SIZE) for name in names),
        FLOATS if follows else (tensors[0].dtype,),
    )


def with_allowed(signature: Signature, allowed: Mapping[str, Any]) -> Signature:
    """`allowed` is the op's `sizes=`; it may name sizes of another of its examples."""
    for name, given in allowed.items():
        values = given if isinstance(given, Sequence | set) else [given]
        if not values or not all(type(value) is int and value >= 0 for value in values):
            raise HarnessError(f"sizes: {name} takes whole numbers, not {given!r}")
        if size := signature.by_name.get(name):
            size = dataclasses.replace(size, allowed=tuple(sorted(set(values))))
            example = size.nearest(size.example)
            signature = signature.with_size(name, allowed=size.allowed, example=example)
    return signature

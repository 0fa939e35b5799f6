"""From an aten call that was seen, in OpInfo's samples or in a traced program, to a case.

A case holds each tensor as the text of an `Operand`, such as `T[4,37]`, where `T` is the case's
dtype. An argument's "kind" is its type in the op's schema.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from ...model.case import CASE_DTYPE, FLOATS, INTEGERS, Case
from . import schemas
from .operands import Operand, with_shape

_INDEX_NAMES = re.compile(r"ind|target|offset|repeats|sorter|length|mask|condition")
_KINDS_LEFT_OUT = ("Layout", "Device", "Generator")


class _CannotDescribeError(Exception):
    pass


def tensors_among(named: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Return the description of each tensor, with the name of the argument that holds it."""
    return [
        (name, item)
        for name, value in named.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if isinstance(item, dict)
    ]


def case_of(op: Any, named: Mapping[str, Any]) -> Case | None:
    """Return the case for a call, or None if no case can hold it.

    `named` has the arguments as the tracer's `describe` gives them, with a dict for each tensor.
    """
    parameters = schemas.parameters(op)
    given = {name: named[name] for name in parameters if named.get(name) is not None}
    tensors = [
        (name, facts["dtype"].removeprefix("torch.")) for name, facts in tensors_among(given)
    ]
    if any(dtype not in FLOATS + INTEGERS for _, dtype in tensors):
        return None
    data = [dtype for name, dtype in tensors if not _INDEX_NAMES.search(name)]
    candidates = [*(dtype for dtype in data if dtype in FLOATS), *data, *(d for _, d in tensors)]
    dtype = candidates[0] if tensors else str(given.get("dtype", "float32")).removeprefix("torch.")
    args = {"dtype": CASE_DTYPE} if not tensors and "dtype" in parameters else {}
    for name, value in given.items():
        kind, default = schemas.kind_of(parameters[name]), parameters[name].default_value
        if kind == "Layout" and str(value) != "torch.strided":
            return None
        is_default = type(value) is type(default) and value == default
        if not (is_default or kind in _KINDS_LEFT_OUT or name == "pin_memory"):
            try:
                args[name] = _label(name, kind, value, dtype)
            except _CannotDescribeError:
                return None
    return with_shape(Case(schemas.name_of(op), (), dtype).with_args(**args))


def _label(name: str, kind: str, value: Any, case_dtype: str) -> Any:
    """Return an argument's value as a case holds it."""
    if isinstance(value, list | tuple):
        return tuple("None" if x is None else _label(name, kind, x, case_dtype) for x in value)
    if isinstance(value, dict):
        return str(_operand(name, value, case_dtype))
    if kind in ("ScalarType", "MemoryFormat"):
        text = str(value).removeprefix("torch.")
        if kind == "ScalarType" and text not in FLOATS + INTEGERS:
            raise _CannotDescribeError
        return CASE_DTYPE if text == case_dtype else text
    if not isinstance(value, int | float | str):
        raise _CannotDescribeError
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _operand(name: str, facts: Mapping[str, Any], case_dtype: str) -> Operand:
    """Return the `Operand` for a tensor that the tracer has described with these `facts`."""
    dtype, shape = facts["dtype"].removeprefix("torch."), tuple(facts["shape"])
    if dtype == case_dtype and (dtype in FLOATS or not _INDEX_NAMES.search(name)):
        return Operand(CASE_DTYPE, shape)
    if "values" in facts:
        return Operand(dtype, shape, listed=tuple(facts["values"]))
    return Operand(dtype, shape, max(facts["max"], 0) + 1 if "max" in facts else None)

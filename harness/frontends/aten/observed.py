"""From an aten call that was seen, in OpInfo's samples or in a traced program, to a case.

A case holds each tensor as the text of an `Operand`, such as `T[4,37]`, where `T` is the case's
dtype. The tracer describes each tensor by a dict, with its dtype, shape and largest value.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from ...model.case import CASE_DTYPE, FLOATS, INTEGERS, Case
from . import schemas
from .operands import Operand, with_shape

# The names of arguments that hold indices or masks, and so do not decide the case's dtype.
_INDEX_NAMES = re.compile(r"ind|target|offset|repeats|sorter|length|mask|condition")
_TYPES_LEFT_OUT = ("Layout", "Device", "Generator")


class _CannotDescribeError(Exception):
    pass


def tensors_among(named_args: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Return the description of each tensor, with the name of the argument that holds it."""
    return [
        (name, item)
        for name, value in named_args.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if isinstance(item, dict)
    ]


def case_of(op: Any, named_args: Mapping[str, Any]) -> Case | None:
    """Return the case for a call, or None if no case can hold it.

    `named_args` has the arguments as the tracer's `describe` gives them, with a dict for each
    tensor.
    """
    parameters = schemas.parameters(op)
    given = {name: named_args[name] for name in parameters if named_args.get(name) is not None}
    tensors = [
        (name, description["dtype"].removeprefix("torch."))
        for name, description in tensors_among(given)
    ]
    if any(dtype not in FLOATS + INTEGERS for _, dtype in tensors):
        return None
    data_dtypes = [dtype for name, dtype in tensors if not _INDEX_NAMES.search(name)]
    candidates = [
        *(dtype for dtype in data_dtypes if dtype in FLOATS),
        *data_dtypes,
        *(d for _, d in tensors),
    ]
    dtype = candidates[0] if tensors else str(given.get("dtype", "float32")).removeprefix("torch.")
    args = {"dtype": CASE_DTYPE} if not tensors and "dtype" in parameters else {}
    for name, value in given.items():
        schema_type, default = schemas.type_name(parameters[name]), parameters[name].default_value
        if schema_type == "Layout" and str(value) != "torch.strided":
            return None
        is_default = type(value) is type(default) and value == default
        if not (is_default or schema_type in _TYPES_LEFT_OUT or name == "pin_memory"):
            try:
                args[name] = _encoded(name, schema_type, value, dtype)
            except _CannotDescribeError:
                return None
    return with_shape(Case(schemas.name_of(op), (), dtype).with_args(**args))


def _encoded(name: str, schema_type: str, value: Any, case_dtype: str) -> Any:
    """Return an argument's value as a case holds it: as text, a number or a tuple of those."""
    if isinstance(value, list | tuple):
        return tuple(
            "None" if x is None else _encoded(name, schema_type, x, case_dtype) for x in value
        )
    if isinstance(value, dict):
        return str(_operand(name, value, case_dtype))
    if schema_type in ("ScalarType", "MemoryFormat"):
        text = str(value).removeprefix("torch.")
        if schema_type == "ScalarType" and text not in FLOATS + INTEGERS:
            raise _CannotDescribeError
        return CASE_DTYPE if text == case_dtype else text
    if not isinstance(value, int | float | str):
        raise _CannotDescribeError
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _operand(name: str, description: Mapping[str, Any], case_dtype: str) -> Operand:
    """Return the `Operand` for a tensor that the tracer has described in a dict.

    A tensor of data in the case's dtype has only its shape. Any other keeps its "values" if the
    tracer logged them, or else the range of indices up to its "max", if it has one.
    """
    dtype, shape = description["dtype"].removeprefix("torch."), tuple(description["shape"])
    if dtype == case_dtype and (dtype in FLOATS or not _INDEX_NAMES.search(name)):
        return Operand(CASE_DTYPE, shape)
    if "values" in description:
        return Operand(dtype, shape, listed=tuple(description["values"]))
    return Operand(dtype, shape, max(description["max"], 0) + 1 if "max" in description else None)

"""Calls of the built-in ops as rows of a cases file, and back.

A cases file is a table that the user passes, with one call in each row: its op, shape, dtype and
arguments. The tracer is the part of the harness that logs the aten calls of a running program.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...model.case import FLOATS, INTEGERS, Case, overlaps
from ...model.errors import HarnessError
from ...project import cells
from ...project.config import dtype_named
from .names import BY_OVERLOAD

if TYPE_CHECKING:
    from .op import BuiltInOp

_FLAGS = ("keepdim", "half_to_float")


def row_of(traced: Mapping[str, Any]) -> dict[str, str] | None:
    """Return the row for a call that the tracer has logged, or None if no row can describe it.

    `traced` has the overload's name under "op", and the arguments under "named", with a dict for
    each tensor.
    """
    arguments = traced["named"]
    tensors = [value for value in arguments.values() if isinstance(value, dict)]
    shape = tensors[0]["shape"]
    dtypes = {
        "dtype": tensors[0]["dtype"],
        "out_dtype": arguments.get("dtype"),
        "input_dtype": arguments.get("input_dtype"),
    }
    row = {
        name: dtype.removeprefix("torch.") for name, dtype in dtypes.items() if dtype is not None
    }
    if not set(row.values()) <= {*FLOATS, *INTEGERS}:
        return None
    if any(overlaps(tensor["shape"], tensor["strides"]) for tensor in tensors):
        return None
    dim = arguments.get("dim", "")
    dims = (dim or range(len(shape))) if isinstance(dim, list) else [dim]  # [] means every dim
    return row | {
        "op": BY_OVERLOAD[traced["op"]],
        "shape": cells.joined(shape) if shape else "scalar",
        "dim": cells.joined(dims) if len(dims) > 1 else "".join(map(str, dims)),
        "strides": "/".join(cells.joined(tensor["strides"]) for tensor in tensors),
        "lambd": cells.number_text(arguments["lambd"]) if "lambd" in arguments else "",
        **{name: "true" for name in _FLAGS if arguments.get(name)},
    }


def arguments_in(op: "BuiltInOp", case: Case, row: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments of the op that a row gives, for a case of the row's shape and dtype."""
    rank = len(case.shape)
    argument_names = {choice.name for choice in op.choices(rank)}
    arguments: dict[str, Any] = {}
    dims = cells.dims_of(row.get("dim", ""), rank)
    if len(dims) > 1 and not op.takes_several_dims:
        raise HarnessError(f"{op.name} takes one dim, not {row['dim']}")
    if dims and "dim" in argument_names:
        arguments["dim"] = dims if len(dims) > 1 else dims[0]
    elif dims and op.reduces and rank > 1:
        raise HarnessError(f"{op.name} takes no dim; leave it empty, or write {op.name}_dim")
    for name in _FLAGS:
        if row.get(name) and cells.boolean(name, row[name]) and name in argument_names:
            arguments[name] = True
    if row.get("lambd") and "lambd" in argument_names:
        arguments["lambd"] = cells.number("lambd", row["lambd"])
    if row.get("input_dtype") and "input_dtype" in argument_names:
        input_dtype = dtype_named(row["input_dtype"])
        if input_dtype != case.dtype:
            arguments["input_dtype"] = input_dtype
    if row.get("out_dtype"):
        if "dtype" not in argument_names:
            raise HarnessError(f"{op.name} takes no out_dtype")
        arguments["dtype"] = dtype_named(row["out_dtype"])
    return arguments

"""Calls of aten's overloads as rows of a cases file, and back.

A cases file is the CSV or YAML table that `harness trace` writes and `--cases` reads.

A `traced` call is a line of the tracer's log. It has the overload's name under "op", and the
arguments under "named", with a dict for each tensor. A backward op has its forward call under
"forward", which is None if the tracer did not see that.
"""

import ast
import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...inputs.sizes import Sizes
from ...model.case import Case, arguments_text, overlaps
from ...model.errors import HarnessError
from ...model.faults import CaseEndedError
from ...project import cells
from ...project.config import dtype_named
from . import families, schemas
from .observed import case_of, tensors_among
from .operands import BACKWARD_OF, DIFFERENTIATE, operands, with_shape
from .sizes import STRUCTURED

if TYPE_CHECKING:
    from .inputs import AtenInputs


def _traced_case(traced: Mapping[str, Any]) -> Case | None:
    """Return the case for a traced call, or None if no case can describe it.

    The range of an index tensor is widened to the smallest size of another tensor that holds its
    largest index. Calls that differ only in their indices, as in successive training steps, then
    give the same case. Offsets and lengths keep their values.
    """
    tensors = tensors_among(traced["named"])
    for name, tensor in tensors:
        # An index tensor has its largest value as "max". `STRUCTURED` matches the names of offsets,
        # lengths and the like.
        if "max" in tensor and tensor["shape"] and not STRUCTURED.search(name):
            sizes = (n for _, other in tensors if other is not tensor for n in other["shape"])
            tensor["max"] = min((n - 1 for n in sizes if n > tensor["max"]), default=tensor["max"])
            tensor.pop("values", None)
    op = schemas.overload(traced["op"])
    return op and case_of(op, traced["named"])


def row_of(traced: Mapping[str, Any]) -> dict[str, str] | None:
    """Return the row for a call that the tracer has logged, or None if no row can describe it."""
    is_backward = "forward" in traced
    described_call = traced["forward"] if is_backward else traced
    if not described_call or families.why_left_out(traced["op"]):
        return None
    if not (case := _traced_case(described_call)):
        return None
    tensors = tensors_among(described_call["named"])
    if any(overlaps(tensor["shape"], tensor["strides"]) for _, tensor in tensors):
        return None
    strides = "/".join(cells.joined(tensor["strides"]) for _, tensor in tensors)
    if is_backward:
        # The row has the forward op's name and arguments, and says which of those require grad.
        names = list(dict.fromkeys(name for name, tensor in tensors if tensor["requires_grad"]))
        case, strides = case.with_args(**{BACKWARD_OF: case.op, DIFFERENTIATE: names}), ""
    return {
        "op": traced["op"],
        "shape": cells.joined(case.shape) if case.shape else "scalar",
        "dtype": case.dtype,
        "strides": strides,
        "arguments": arguments_text(case.args),
    }


def _parse_arguments(text: str) -> dict[str, Any]:
    """Parse a cell such as `self=T[4,8] dim=1`."""
    first, *rest = re.split(r"(?:^|[\s,;]+)([A-Za-z_]\w*)\s*=\s*", text)
    if first or len(set(rest[::2])) < len(rest[::2]):
        raise HarnessError(
            f"the arguments {text[:60]!r} do not name each once, as self=T[4,8] dim=1 does"
        )
    named_args = {}
    for name, value in zip(rest[::2], rest[1::2], strict=True):
        named_args[name] = value.replace(" ", "")
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            named_args[name] = ast.literal_eval(
                value.title() if value.lower() in ("true", "false") else value
            )
    return named_args


def case_of_row(
    inputs: "AtenInputs", shape: Sizes | Sequence[int], dtype: str, row: Mapping[str, str]
) -> Case:
    """Return the case that a row describes, or raise HarnessError.

    A row with no `arguments` gets the catalogue's plainest call of this shape.
    """
    if why := families.why_left_out(inputs.name):
        raise HarnessError(f"the catalogue leaves {inputs.name} out: {why}")
    if not row.get("arguments"):
        case, dims = inputs.case_of_shape(shape, dtype), cells.integers("dim", row.get("dim", ""))
        if dims and (dim := schemas.parameters(schemas.overload(inputs.name)).get("dim")):
            return case.with_args(
                dim=dims if schemas.type_name(dim).startswith("List") else dims[0]
            )
        return case
    named_args = _parse_arguments(row["arguments"])
    if not (op := schemas.overload(str(named_args.get(BACKWARD_OF, inputs.name)))):
        raise HarnessError(f"{BACKWARD_OF}={named_args[BACKWARD_OF]} names no overload")
    known = schemas.parameters(op)
    if unknown := set(named_args) - {*known, BACKWARD_OF, DIFFERENTIATE}:
        raise HarnessError(f"{op.name()} has no argument {min(unknown)}")
    if missing := [
        n
        for n, argument in known.items()
        if n not in named_args and not schemas.is_optional(argument)
    ]:
        raise HarnessError(f"{op.name()} needs the argument {missing[0]}")
    takes_probabilities = (
        families.family_of(inputs.name) == families.Family.RANDOM or "binary_cross" in inputs.name
    )
    try:
        case = Case(inputs.name, (), dtype, values="unit" if takes_probabilities else "normal")
        case = with_shape(case.with_args(**named_args))
        hash(case)  # raises for an argument that a case cannot hold, such as a dict
        if any(tensor.numel > cells.MAX_ELEMENTS for tensor in operands(case).values()):
            raise ValueError("a tensor is past the limit of 2^34 elements")
        for tensor in inputs.call(case).tensors:
            dtype_named(tensor.dtype)
    except Exception as error:
        cause = error.outcome.reason if isinstance(error, CaseEndedError) else error
        raise HarnessError(
            f"the arguments {row['arguments'][:60]!r} make no call: {cause}"
        ) from error
    if case.shape != shape:
        raise HarnessError(
            f"the shape is not that of the first tensor in the arguments, {case.shape_text}"
        )
    return case

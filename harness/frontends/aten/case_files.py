"""Calls of aten's overloads as rows of a cases file, and back.

A cases file is the CSV or YAML table that `harness trace` writes and `--cases` reads.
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

    The largest index seen is rounded up to fit the nearest size of another tensor. Calls that
    differ only in their indices, as in successive training steps, then give the same case.
    """
    tensors = tensors_among(traced["named"])
    for name, facts in tensors:
        if "max" in facts and facts["shape"] and not STRUCTURED.search(name):
            sizes = (n for _, other in tensors if other is not facts for n in other["shape"])
            facts["max"] = min((n - 1 for n in sizes if n > facts["max"]), default=facts["max"])
            facts.pop("values", None)
    op = schemas.overload(traced["op"])
    return op and case_of(op, traced["named"])


def row_of(traced: Mapping[str, Any]) -> dict[str, str] | None:
    """Return the row for a call that the tracer has logged, or None if no row can describe it."""
    is_backward = "forward" in traced
    stated = traced["forward"] if is_backward else traced
    if not stated or families.why_left_out(traced["op"]) or not (case := _traced_case(stated)):
        return None
    tensors = tensors_among(stated["named"])
    if any(overlaps(facts["shape"], facts["strides"]) for _, facts in tensors):
        return None
    strides = "/".join(cells.joined(facts["strides"]) for _, facts in tensors)
    if is_backward:
        names = list(dict.fromkeys(name for name, facts in tensors if facts["requires_grad"]))
        case, strides = case.with_args(**{BACKWARD_OF: case.op, DIFFERENTIATE: names}), ""
    return {
        "op": traced["op"],
        "shape": cells.joined(case.shape) if case.shape else "scalar",
        "dtype": case.dtype,
        "strides": strides,
        "arguments": arguments_text(case.args),
    }


def _arguments(text: str) -> dict[str, Any]:
    """Parse a cell such as `self=T[4,8] dim=1`."""
    first, *rest = re.split(r"(?:^|[\s,;]+)([A-Za-z_]\w*)\s*=\s*", text)
    if first or len(set(rest[::2])) < len(rest[::2]):
        raise HarnessError(
            f"the arguments {text[:60]!r} do not name each once, as self=T[4,8] dim=1 does"
        )
    named = {}
    for name, value in zip(rest[::2], rest[1::2], strict=True):
        named[name] = value.replace(" ", "")
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            named[name] = ast.literal_eval(
                value.title() if value.lower() in ("true", "false") else value
            )
    return named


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
            return case.with_args(dim=dims if schemas.kind_of(dim).startswith("List") else dims[0])
        return case
    named = _arguments(row["arguments"])
    if not (stated := schemas.overload(str(named.get(BACKWARD_OF, inputs.name)))):
        raise HarnessError(f"{BACKWARD_OF}={named[BACKWARD_OF]} names no overload")
    known = schemas.parameters(stated)
    if unknown := set(named) - {*known, BACKWARD_OF, DIFFERENTIATE}:
        raise HarnessError(f"{stated.name()} has no argument {min(unknown)}")
    if missing := [
        n for n, argument in known.items() if n not in named and not schemas.is_optional(argument)
    ]:
        raise HarnessError(f"{stated.name()} needs the argument {missing[0]}")
    takes_probabilities = (
        families.family_of(inputs.name) == families.Family.RANDOM or "binary_cross" in inputs.name
    )
    try:
        case = Case(inputs.name, (), dtype, values="unit" if takes_probabilities else "normal")
        hash(case := with_shape(case.with_args(**named)))
        if (
            max((tensor.numel for tensor in operands(case).values()), default=0)
            > cells.MAX_ELEMENTS
        ):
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

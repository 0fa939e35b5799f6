"""Calls of aten's overloads as rows of a cases file, and back."""

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...frontends.aten import families, schemas
from ...frontends.aten.calls import AtenCalls
from ...frontends.aten.operands import BACKWARD_OF, DIFFERENTIATE, case_of, operands, with_shape
from ...frontends.aten.sizes import STRUCTURED
from ...model.case import Case, arguments_text, overlaps
from ...model.errors import HarnessError
from ...model.faults import CaseEndedError
from ...project.config import dtype_named
from . import cells


def _tensors(named: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, value in named.items():
        items = value if isinstance(value, list) else [value]
        yield from ((name, item) for item in items if isinstance(item, dict))


def _traced_case(call: Mapping[str, Any]) -> Case | None:
    """Indices range up to the next size in the call, so that all steps make the same case."""
    tensors = list(_tensors(call["named"]))
    for name, own in tensors:
        if "most" in own and own["shape"] and not STRUCTURED.search(name):
            sizes = (n for _, other in tensors if other is not own for n in other["shape"])
            own["most"] = min((n - 1 for n in sizes if n > own["most"]), default=own["most"])
            own.pop("values", None)
    op = schemas.overload(call["op"])
    return op and case_of(op, call["named"])


def row_of(call: Mapping[str, Any]) -> dict[str, str] | None:
    """`call` is a line of the tracer's. None if no case can describe it."""
    stated = call.get("forward") or call
    if families.why_left_out(call["op"]) or "named" not in stated:
        return None
    tensors = list(_tensors(stated["named"]))
    if not (case := _traced_case(stated)) or any(
        overlaps(x["shape"], x["strides"]) for _, x in tensors
    ):
        return None
    strides = "/".join(cells.joined(x["strides"]) for _, x in tensors)
    if stated is not call:
        takers = list(dict.fromkeys(name for name, x in tensors if x["grad"]))
        case, strides = case.with_args(**{BACKWARD_OF: case.op, DIFFERENTIATE: takers}), ""
    shape = cells.joined(case.shape) if case.shape else "scalar"
    described = {"shape": shape, "dtype": case.dtype, "arguments": arguments_text(case.args)}
    return {"op": call["op"], "strides": strides, **described}


def _arguments(text: str) -> dict[str, Any]:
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


def case_in(calls: AtenCalls, row: Mapping[str, str], shape: tuple[int, ...], dtype: str) -> Case:
    """With no `arguments`, it is the catalogue's plainest call of this shape."""
    op = schemas.overload(calls.name)
    if why := families.why_left_out(calls.name):
        raise HarnessError(f"the catalogue leaves {calls.name} out: {why}")
    if not row.get("arguments"):
        dims, own = cells.integers("dim", row.get("dim", "")), schemas.parameters(op).get("dim")
        listed = own and schemas.kind_of(own).startswith("List")
        return calls.from_keywords(
            shape, dtype, {"dim": dims if listed else dims[0]} if own and dims else {}
        )
    named = _arguments(row["arguments"])
    if not (stated := schemas.overload(str(named.get(BACKWARD_OF, calls.name)))):
        raise HarnessError(f"{BACKWARD_OF}={named[BACKWARD_OF]} names no overload")
    known = schemas.parameters(stated)
    if unknown := set(named) - {*known, BACKWARD_OF, DIFFERENTIATE}:
        raise HarnessError(f"{stated.name()} has no argument {min(unknown)}")
    if missing := [
        n for n, own in known.items() if n not in named and not schemas.is_optional(own)
    ]:
        raise HarnessError(f"{stated.name()} needs the argument {missing[0]}")
    chances = families.family_of(calls.name) == families.RANDOM or "binary_cross" in calls.name
    try:
        case = Case(calls.name, (), dtype, values="unit" if chances else "normal")
        hash(case := with_shape(case.with_args(**named)))
        if max((each.numel for each in operands(case).values()), default=0) > cells.MOST_ELEMENTS:
            raise ValueError("a tensor is past the limit of 2^34 elements")
        for tensor in calls.call(case).tensors:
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

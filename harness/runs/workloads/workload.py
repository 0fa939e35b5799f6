"""Cases, with how often each is called, from the rows of a file or from `--shape`."""

import collections
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ...frontends.aten.calls import AtenCalls
from ...frontends.builtin.calls import RowCalls
from ...frontends.builtin.fixed import STANDARD_DTYPES
from ...frontends.user.sized import SizedCalls
from ...inputs.layouts import place
from ...judging.spec import Calls, Spec
from ...model.case import ATEN, STRIDES, Case, overlaps
from ...model.errors import HarnessError
from ...project.config import dtype_named
from . import aten_rows, cells
from .files import RowError, naming, read_rows

# aten's names, and those that FlagGems' shape files use.
_OTHER_NAMES = {
    "log_softmax_backward_data": "log_softmax_backward",
    "prod_dim_int": "prod_dim",
    "exponential": "exponential_",
}


@dataclass(frozen=True)
class Workload:
    counts: Mapping[Case, float | None]  # None, if the file has no counts
    notes: tuple[str, ...] = ()


def _op_named(given: str, specs: Mapping[str, Spec], stated: bool = False) -> str | None:
    """aten's name of one of the seven ops means that op, unless the row has `stated` arguments."""
    overload = given.strip().removesuffix(".default")
    if stated and overload.startswith(ATEN) and overload in specs:
        return overload
    name = re.sub(r"^(torch\.)?(ops\.)?(aten(::|\.))?_?", "", given.strip().lower())
    name = re.sub(r"[\s.-]+", "_", name.removesuffix(".default"))
    by_lower = {op.lower(): op for op in specs}
    ours = by_lower.get(name) or by_lower.get(_OTHER_NAMES.get(name, ""))
    return ours or (overload if overload.startswith(ATEN) and overload in specs else None)


def from_shapes(
    shapes: Sequence[str], dim: str, specs: Sequence[Spec], dtypes: Sequence[str]
) -> Workload:
    """Each shape, for each op that it fits. One that fits none is refused."""
    cases: list[Case] = []
    try:
        many = len(cells.integers("dim", dim)) > 1
        for shape in shapes:
            refusals, before = [], len(cases)
            for calls in (spec.inputs for spec in specs):
                rows = isinstance(calls, RowCalls)
                no_dim = isinstance(calls, RowCalls) and "dim" not in calls.positional
                row = {"shape": shape, "dim": "" if no_dim else dim}
                try:
                    if not many or (isinstance(calls, RowCalls) and calls.many_dims):
                        cases += _cases(calls, row, dtypes)
                except HarnessError as error:
                    if rows and "=" not in shape:
                        raise
                    refusals.append((rows, error))
            if refusals and len(cases) == before:
                raise min(refusals, key=lambda refusal: refusal[0])[1]
    except HarnessError as error:
        raise HarnessError(f"--shape: {error}") from error
    return Workload(dict.fromkeys(cases))


def from_file(path: Path, specs: Mapping[str, Spec], dtypes: Sequence[str]) -> Workload:
    counts: dict[Case, float] = collections.defaultdict(float)
    others, counted = dict[str, None](), False
    with naming(path):
        for row in read_rows(path, lambda name: bool(_op_named(name, specs))):
            name = row.cells.get("op", "")
            try:
                if op := _op_named(name, specs, bool(row.cells.get("arguments"))):
                    counted |= bool(count := row.cells.get("count"))
                    made = list(_cases(specs[op].inputs, row.cells, dtypes))
                    if count and len(made) > 1:
                        raise HarnessError("a row with a count needs one dtype; add it, or --dtype")
                    for case in made:
                        counts[case] += cells.number("count", count) if count else 1
                elif "shape" in row.cells:
                    others[_not_misspelt(name, specs)] = None
                else:
                    others[name] = None
            except HarnessError as error:
                raise RowError(row.line, error) from error
        if not counts and (general := _general_cases(path, specs, dtypes)):
            note = (
                f"{path.name} names none of the ops, so they take its general shapes, over dim -1."
            )
            return Workload(dict.fromkeys(general), (note,))
        if not counts:
            raise HarnessError(f"it has no case of {', '.join(specs)}")
    listed = ", ".join(list(others)[:5]) + (
        f" and {len(others) - 5} more" if len(others) > 5 else ""
    )
    notes = (f"{path.name} also names ops that have no spec: {listed}.",) if others else ()
    return Workload({case: count if counted else None for case, count in counts.items()}, notes)


def _general_cases(path: Path, specs: Mapping[str, Spec], dtypes: Sequence[str]) -> list[Case]:
    """FlagGems lists most shapes under a class of benchmark, and not under an op."""
    keys = {
        op: "Benchmark" if spec.inputs.random else "UnaryReductionBenchmark"
        for op, spec in specs.items()
        if isinstance(spec.inputs, RowCalls)
    }
    cases: list[Case] = []
    for row in read_rows(path, lambda name: name in keys.values()):
        for op in (op for op, key in keys.items() if key == row.cells.get("op")):
            try:
                cases += _cases(specs[op].inputs, row.cells, dtypes)
            except HarnessError as error:
                raise RowError(row.line, error) from error
    return cases


def _not_misspelt(name: str, specs: Mapping[str, Spec]) -> str:
    if not name:
        raise HarnessError("the op is empty")
    if close := difflib.get_close_matches(name.lower(), specs, 1, 0.92):
        raise HarnessError(f"no op {name!r}; did you mean {close[0]}?")
    return name


def _cases(calls: Calls, row: Mapping[str, str], dtypes: Sequence[str]) -> Iterator[Case]:
    text = row.get("shape", "")
    shape = cells.named_sizes(text) if "=" in text else cells.shape_of(text)
    usual = [dtype for dtype in STANDARD_DTYPES if dtype in calls.dtypes] or calls.dtypes[:1]
    for dtype in [dtype_named(row["dtype"])] if row.get("dtype") else dtypes or usual:
        if isinstance(calls, SizedCalls):
            case = calls.typed_case(shape, dtype)
            if calls.elements(case) > cells.MOST_ELEMENTS:
                raise HarnessError(f"{text[:60]} makes a tensor past the limit of 2^34 elements")
        elif isinstance(calls, RowCalls) and isinstance(shape, tuple):
            case = calls.case(shape, -1, dtype).with_args(**_arguments(calls, shape, row))
            case = case.replace(values=calls.recipes_for(case)[0])
        elif isinstance(calls, AtenCalls) and isinstance(shape, tuple):
            case = aten_rows.case_in(calls, row, shape, dtype)
        else:
            raise HarnessError(f"{text[:60]} names sizes, and the op has no named sizes")
        case = case.replace(layouts=_layouts(calls, case, row.get("strides", "")))
        if calls.is_valid(case):
            yield case
        elif row.get("dtype"):
            raise HarnessError(f"{case.id} has no one right answer to judge")


def _arguments(spec: RowCalls, shape: tuple[int, ...], row: Mapping[str, str]) -> dict[str, object]:
    arguments: dict[str, object] = {}
    span, text = max(len(shape), 1), row.get("dim", "")
    dims = () if text.lower() in ("", "none", "-", "n/a") else cells.integers("dim", text)
    if not all(-span <= dim < span for dim in dims) or len({d % span for d in dims}) < len(dims):
        raise HarnessError(f"the dim {text} does not fit a shape of {len(shape)} dims")
    if len(dims) > 1 and not spec.many_dims:
        raise HarnessError(f"{spec.name} takes one dim, not {text}")
    if dims and "dim" in spec.positional:
        arguments["dim"] = dims if len(dims) > 1 else dims[0]
    elif dims and spec.reduces and len(shape) > 1:
        raise HarnessError(f"{spec.name} takes no dim; leave it empty, or write {spec.name}_dim")
    for name in ("keepdim", "half_to_float"):
        if row.get(name) and cells.boolean(name, row[name]) and name in spec.positional:
            arguments[name] = True
    if row.get("lambd") and "lambd" in spec.positional:
        arguments["lambd"] = cells.number("lambd", row["lambd"])
    if row.get("input_dtype") and "input_dtype" in spec.positional:
        narrow = dtype_named(row["input_dtype"])
        arguments["input_dtype"] = (
            None if narrow == dtype_named(row.get("dtype") or narrow) else narrow
        )
    if row.get("out_dtype"):
        if not spec.casts:
            raise HarnessError(f"{spec.name} takes no out_dtype")
        arguments["dtype"] = dtype_named(row["out_dtype"])
    return arguments


def _layouts(calls: Calls, case: Case, text: str) -> list[str]:
    """`text` has the strides of each tensor, joined by `/`; or one list for them all."""
    parts = [part.strip() for part in text.split("/")]
    shapes = [tensor.shape for tensor in calls.call(case).tensors]
    if text and len(parts) > len(shapes):
        raise HarnessError(f"{case.op} has {len(shapes)} tensor(s), not {len(parts)}")
    layouts = []
    for part, shape in zip(parts * len(shapes), shapes, strict=False):
        strides = cells.integers("strides", part) if len(parts) > 1 or shape == shapes[0] else ()
        strides = () if isinstance(calls, RowCalls) and shape != case.shape else strides
        if strides and (len(strides) != len(shape) or min(strides) < 0 or overlaps(shape, strides)):
            raise HarnessError(f"the strides {part} do not fit {case.shape_text}, or overlap")
        layout = STRIDES + ":".join(map(str, strides))
        if strides and place(shape, layout).span > cells.MOST_ELEMENTS:
            raise HarnessError(f"the strides {part} reach past the limit of 2^34 elements")
        plain = not strides or torch.empty_strided(shape, strides, device="meta").is_contiguous()
        layouts.append("contiguous" if plain else layout)
    return layouts

"""The user's own cases, from the rows of a cases file or from `--shape`.

A cases file is a CSV or YAML table of calls. A `Spec` describes one op that can be checked. An op
with `RowInputs` works along one dim of a tensor of any shape, as `log_softmax` does.
"""

import collections
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ...frontends.builtin.names import OTHER_NAMES
from ...frontends.rows.inputs import RowInputs
from ...inputs.generator.timed import STANDARD_DTYPES
from ...inputs.layouts import place
from ...inputs.op_inputs import OpInputs
from ...judging.spec import Spec
from ...model.case import ATEN, STRIDES, Case, overlaps
from ...model.errors import HarnessError
from ...project import cells
from ...project.config import dtype_named
from .files import RowError, errors_naming_the_file, read_rows


@dataclass(frozen=True)
class Workload:
    """The cases that a user has chosen, each with its number of calls per step."""

    counts: Mapping[Case, float | None]  # None, if the file has no counts
    notes: tuple[str, ...] = ()


def _op_named(given: str, specs: Mapping[str, Spec], states_arguments: bool = False) -> str | None:
    """Return the op that a row names, or None.

    aten's name for a built-in op means that op, unless the row states aten's arguments.
    """
    overload = given.strip().removesuffix(".default")
    if states_arguments and overload.startswith(ATEN) and overload in specs:
        return overload
    name = re.sub(r"^(torch\.)?(ops\.)?(aten(::|\.))?_?", "", given.strip().lower())
    name = re.sub(r"[\s.-]+", "_", name.removesuffix(".default"))
    by_lower = {op.lower(): op for op in specs}
    known = by_lower.get(name) or by_lower.get(OTHER_NAMES.get(name, ""))
    return known or (overload if overload.startswith(ATEN) and overload in specs else None)


def from_shapes(
    shapes: Sequence[str], dim: str, specs: Sequence[Spec], dtypes: Sequence[str]
) -> Workload:
    """Return a case of each shape for each op that it fits. A shape that fits none is refused."""
    cases: list[Case] = []
    try:
        has_several_dims = len(cells.integers("dim", dim)) > 1
        candidates = [
            s.inputs for s in specs if s.inputs.takes_several_dims or not has_several_dims
        ]
        for shape in shapes:
            cases += _cases_of_shape(shape, dim, candidates, dtypes)
    except HarnessError as error:
        raise HarnessError(f"--shape: {error}") from error
    return Workload(dict.fromkeys(cases))


def _cases_of_shape(
    shape: str, dim: str, candidates: Sequence[OpInputs], dtypes: Sequence[str]
) -> list[Case]:
    """Return the cases of this shape for each op that takes it, or raise if all refuse it."""
    cases: list[Case] = []
    refusals = []
    for inputs in candidates:
        is_over_rows = isinstance(inputs, RowInputs)
        ignores_dim = isinstance(inputs, RowInputs) and not inputs.takes_dim
        try:
            cases += _cases(inputs, {"shape": shape, "dim": "" if ignores_dim else dim}, dtypes)
        except HarnessError as error:
            if is_over_rows and "=" not in shape:  # it takes any plain shape, so this one is wrong
                raise
            refusals.append((is_over_rows, error))
    if refusals and not cases:  # an op with named sizes has the more helpful error
        raise min(refusals, key=lambda refusal: refusal[0])[1]
    return cases


def from_file(path: Path, specs: Mapping[str, Spec], dtypes: Sequence[str]) -> Workload:
    """Return the cases of a cases file. The ops that it names and that have no spec get a note.

    A file with no case of any op may be one of FlagGems, whose general shapes are then used.
    """
    counts: dict[Case, float] = collections.defaultdict(float)
    others, counted = dict[str, None](), False
    with errors_naming_the_file(path):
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
    """Return cases from a FlagGems shapes file that names none of the ops.

    Such a file also lists shapes under the names of benchmark classes, which stand for sorts of op.
    """
    keys = {
        op: "Benchmark" if spec.inputs.overwrites_input else "UnaryReductionBenchmark"
        for op, spec in specs.items()
        if isinstance(spec.inputs, RowInputs)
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
    """Return the name of an unknown op. Raise if it is empty, or nearly that of a known one."""
    if not name:
        raise HarnessError("the op is empty")
    if close := difflib.get_close_matches(name.lower(), specs, 1, 0.92):
        raise HarnessError(f"no op {name!r}; did you mean {close[0]}?")
    return name


def _cases(inputs: OpInputs, row: Mapping[str, str], dtypes: Sequence[str]) -> Iterator[Case]:
    """Yield the case of a row: in its own dtype, or else in each of the chosen or standard ones.

    A case that is not valid is left out, or raises HarnessError if the row gave its dtype.
    """
    text = row.get("shape", "")
    shape = cells.named_sizes(text) if "=" in text else cells.shape_of(text)
    standard = [dtype for dtype in STANDARD_DTYPES if dtype in inputs.dtypes] or inputs.dtypes[:1]
    for dtype in [dtype_named(row["dtype"])] if row.get("dtype") else dtypes or standard:
        case = inputs.case_of_row(shape, dtype, row)
        if inputs.elements(case) > cells.MAX_ELEMENTS:
            raise HarnessError(f"{text[:60]} makes a tensor past the limit of 2^34 elements")
        case = case.replace(layouts=_layouts(inputs, case, row.get("strides", "")))
        if inputs.is_valid(case):
            yield case
        elif row.get("dtype"):
            raise HarnessError(f"{case.id} has no one right answer to judge")


def _layouts(inputs: OpInputs, case: Case, text: str) -> list[str]:
    """Return each tensor's layout, from the text of a row's `strides` cell.

    The text has each tensor's strides, separated by `/`. If it has only one set, that applies to
    every tensor that has the first one's shape. Any other tensor with no strides is contiguous.
    """
    parts = [part.strip() for part in text.split("/")]
    shapes = [tensor.shape for tensor in inputs.call(case).tensors]
    if text and len(parts) > len(shapes):
        raise HarnessError(f"{case.op} has {len(shapes)} tensor(s), not {len(parts)}")
    if len(parts) == 1:
        parts = [parts[0] if shape == shapes[0] else "" for shape in shapes]
    layouts = []
    for part, shape in zip(parts + [""] * len(shapes), shapes, strict=False):
        strides = cells.integers("strides", part)
        strides = () if isinstance(inputs, RowInputs) and shape != case.shape else strides
        if strides and (len(strides) != len(shape) or min(strides) < 0 or overlaps(shape, strides)):
            raise HarnessError(f"the strides {part} do not fit {case.shape_text}, or overlap")
        layout = STRIDES + ":".join(map(str, strides))
        if strides and place(shape, layout).span > cells.MAX_ELEMENTS:
            raise HarnessError(f"the strides {part} reach past the limit of 2^34 elements")
        plain = not strides or torch.empty_strided(shape, strides, device="meta").is_contiguous()
        layouts.append("contiguous" if plain else layout)
    return layouts

"""Reading the rows of a cases file, in CSV or YAML, as text under known column names.

A cases file is the user's table of calls to check or time, each with an op, a shape and so on.
"""

import contextlib
import csv
import difflib
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ...frontends.builtin.names import ARGUMENT_COLUMNS, COLUMN_ALIASES
from ...model.errors import HarnessError
from ...project.cells import text_of
from ...project.textfiles import read_text

MAX_BYTES = 4 * 2**20
MAX_ROWS = 10_000
_UNCLOSED = "a bracket opens here and does not close"
_TOO_MANY = f"the file is past the limit of {MAX_ROWS:,} cases"
_MAX_NODES, _MAX_DEPTH = 25 * MAX_ROWS, 40  # of YAML
_MAX_PARTS = 64  # of one cell that has delimiters and no quotes
# A row added after the last. If it is not read as a row of its own, a quote was left open.
_END = "\x01"
COLUMNS = ("op", "shape", "dtype", "dim", "strides", "count", *ARGUMENT_COLUMNS, "arguments")
_ALIASES = {
    **{"operator": "op", "op_name": "op", "shapes": "shape", "dtypes": "dtype", "dims": "dim"},
    **{"axis": "dim", "stride": "strides", "counts": "count", "calls": "count", "ops": "op"},
    **{"data_type": "dtype", "datatype": "dtype", "dimension": "dim", **COLUMN_ALIASES},
}


@dataclass(frozen=True)
class Row:
    """One call in a cases file: its line number, and its cells by standard column name."""

    line: int
    cells: dict[str, str]


class RowError(HarnessError):
    def __init__(self, line: int, cause: object) -> None:
        super().__init__(f"line {line}: {cause}")


def _column(name: Any) -> str:
    """Return the standard name for a column's heading, such as `dim` for "Axis"."""
    plain = re.sub(r"[\s-]+", "_", str(name).strip().lower())
    return _ALIASES.get(plain, plain)


def _refuse_misspelt(line: int, names: Collection[str]) -> None:
    """Refuse a column that is nearly a known one, since ignoring it would give rows a default."""
    absent = [name for name in COLUMNS if name not in (*names, "arguments")]
    for name in (name for name in names if name not in COLUMNS):
        if close := difflib.get_close_matches(name[:40], absent, 1, 0.8):
            raise RowError(line, f"no column {name!r}; did you mean {close[0]}?")


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_rows(path: Path, is_op: Callable[[str], bool]) -> Iterator[Row]:
    """Yield the file's rows.

    `is_op` says which top-level keys of a YAML file name a known op. Any other key gives one row
    with only an `op`, and its value is not read.
    """
    text = read_text(path, MAX_BYTES)
    rows = _yaml_rows(text, is_op) if is_yaml(path) else _csv_rows(text)
    for number, row in enumerate(rows):
        if number == MAX_ROWS:
            raise RowError(row.line, _TOO_MANY)
        yield row


@contextlib.contextmanager
def errors_naming_the_file(path: Path) -> Iterator[None]:
    """Begin the message of a HarnessError with the path of the file."""
    try:
        yield
    except HarnessError as error:
        separator = ", " if isinstance(error, RowError) else ": "
        raise HarnessError(f"{path}{separator}{error}") from error


def screen(path: Path) -> None:
    """Raise HarnessError if the file is malformed, as far as that shows without knowing the ops."""
    with errors_naming_the_file(path):
        if is_yaml(path):
            _screen_yaml(read_text(path, MAX_BYTES))
        else:
            list(read_rows(path, bool))


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the index of the header line, its delimiter, and its column names."""
    for index, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True), [])
            if {"op", "shape"} <= set(names := [_column(cell) for cell in cells]):
                return index, delimiter, names
    raise RowError(1, "no header with the columns op and shape is in the first 50 lines")


def _csv_rows(text: str) -> Iterator[Row]:
    """Yield the rows of a CSV workload, raising RowError at a malformed line."""
    lines = list(io.StringIO(text, newline=None))
    first, delimiter, names = _header(lines)
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        raise RowError(first + 1, f"the column {twice[0]} comes twice")
    _refuse_misspelt(first + 1, names)
    body = [*lines[first + 1 :], "\n", _END]
    # `done` counts the lines of `body` that the rows so far have taken up.
    reader, done = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=False), 0
    try:
        for cells in reader:
            line, done, cells = first + 2 + done, reader.line_num, _rejoined(cells, delimiter)
            if cells == [_END]:
                break
            # The further lines that a quoted cell has taken into this row.
            swallowed = body[line - first - 1 : done]
            if done == len(body) or any(_is_a_case(each, names, delimiter) for each in swallowed):
                raise RowError(line, "a quote opens here and does not close, so rows would be lost")
            filled = [cell.strip() for cell in cells if cell.strip()]
            if not filled or filled[0].startswith("#") or list(map(_column, cells)) == names:
                continue
            if any(cell.strip() for cell in cells[len(names) :]):
                cause = f"it has {len(cells)} cells and the header {len(names)}"
                raise RowError(line, f"{cause}; write a shape as 64x64, or in brackets")
            pairs = zip(names, map(text_of, cells), strict=False)
            yield Row(line, {name: cell for name, cell in pairs if name in COLUMNS})
    except csv.Error as error:
        raise RowError(first + 1 + reader.line_num, error) from error


def _is_a_case(line: str, names: list[str], delimiter: str) -> bool:
    """Return whether a line inside a quoted cell has an op and a shape in their columns."""
    cells = dict(zip(names, map(str.strip, line.split(delimiter)), strict=False))
    op, shape = cells.get("op", ""), cells.get("shape", "")
    return bool(re.fullmatch(r"[\w.:]+", op) and re.match(r'["(\[]*(\d|\w+=\d)', shape))


def _rejoined(cells: list[str], delimiter: str) -> list[str]:
    """Join the parts of an unquoted `(64, 64)` or `M=64,N=32` into one cell again."""
    joined: list[str] = []
    for cell in cells:
        last = joined[-1].strip() if joined else ""
        named = re.search(r"\w\s*=\s*\d+$", last) and re.match(r"\s*\w+\s*=\s*\d", cell)
        if named or re.fullmatch(r"(?i)(torch\.size)?[(\[][-\d\s,;(\[]*", last):
            joined[-1] += delimiter + cell
            if joined[-1].count(delimiter) > _MAX_PARTS:
                raise csv.Error(_UNCLOSED)
        else:
            joined.append(cell)
    return joined


class _List(list[Any]):
    lines: list[int]  # the line on which each item starts


class _Mapping(dict[Any, Any]):
    line: int


class _Loader(yaml.CSafeLoader):
    """Keeps line numbers, and reads `64x64`, `0x4` and `1:1` as the text that they are."""

    def construct_lines(self, node: Any) -> Any:
        """Construct a YAML list or mapping that remembers its line numbers."""
        if isinstance(node, yaml.SequenceNode):
            items = _List(self.construct_sequence(node, deep=True))
            items.lines = [item.start_mark.line + 1 for item in node.value]
            return items
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(keys)) < len(keys):
            seen: set[str] = set()
            twice = next(key for key in keys if key in seen or seen.add(key))  # type: ignore[func-returns-value]
            if twice != "<<" and self.must_be_unique(twice):
                raise RowError(
                    node.start_mark.line + 1, f"the key {twice} comes twice from here on"
                )
        self.flatten_mapping(node)
        # Drop the repeats that `<<` merges give, which nested merges would multiply exponentially.
        node.value = list({id(key): (key, value) for key, value in node.value}.values())
        mapping = _Mapping(self.construct_mapping(node, deep=True))
        mapping.line = node.start_mark.line + 1
        return mapping

    must_be_unique: Callable[[str], bool]  # says which keys must not come twice


for _tag in ("seq", "map"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_lines)
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


@contextlib.contextmanager
def _yaml_errors(opened: Sequence[Any] = ()) -> Iterator[None]:
    """Turn YAML's errors into RowErrors. `opened` has the start of each unclosed collection."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        marks = [event.start_mark for event in opened if event.flow_style]
        if marks and "flow" in (error.context or ""):
            raise RowError(marks[-1].line + 1, _UNCLOSED) from error
        mark = error.context_mark if "quoted" in (error.context or "") else error.problem_mark
        message = " ".join(filter(None, [error.problem, error.context]))
        raise RowError(mark.line + 1 if mark else 1, message) from error
    # A tag that does not fit its value, as in `!!bool x`, raises one of the last two.
    except (yaml.YAMLError, RecursionError, KeyError, ValueError) as error:
        raise RowError(1, f"it is no YAML that can be read: {error}") from error


def _screen_yaml(text: str) -> None:
    """Refuse YAML that is too large or too deep, from its events, before its tree is built."""
    opened, nodes = list[Any](), 0
    with _yaml_errors(opened):
        for event in yaml.parse(text, yaml.CSafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append(event)
            elif isinstance(event, yaml.CollectionEndEvent):
                opened.pop()
            nodes += isinstance(event, yaml.NodeEvent)
            if event.start_mark and (nodes > _MAX_NODES or len(opened) > _MAX_DEPTH):
                message = _TOO_MANY if nodes > _MAX_NODES else _UNCLOSED
                raise RowError(event.start_mark.line + 1, message)


def _yaml_rows(text: str, is_op: Callable[[str], bool]) -> Iterator[Row]:
    """Yield the rows of a YAML workload: a list of cases, or a mapping of ops to shapes."""
    _screen_yaml(text)
    with _yaml_errors():
        loader = _Loader(text)
        loader.must_be_unique = lambda key: is_op(key) or _column(key) in COLUMNS
        data = loader.get_single_data()
    if isinstance(data, _Mapping) and isinstance(data.get("cases"), _List):
        data = data["cases"]
    if isinstance(data, _List):
        for line, entry in zip(data.lines, data, strict=True):
            yield from _entry_rows(line, entry, {})
    elif isinstance(data, _Mapping):
        for op, entry in data.items():
            entry = {"shapes": entry} if isinstance(entry, _List) else entry
            names_an_op = is_op(str(op))
            line = getattr(entry, "line", data.line)
            yield from (
                _entry_rows(line, entry, {"op": op})
                if names_an_op
                else [Row(line, {"op": str(op)})]
            )
    else:
        raise RowError(1, "a list of cases is expected, or a mapping of ops to their shapes")


def _entry_rows(line: int, entry: Any, given: dict[str, Any]) -> Iterator[Row]:
    """Yield a row for each shape and dtype of one YAML entry. `given` has cells from its key."""
    if not isinstance(entry, dict):
        raise RowError(line, "a mapping is expected here, with `shape` or `shapes`")
    cells = {**{_column(name): value for name, value in entry.items()}, **given}
    _refuse_misspelt(line, cells)
    shapes, dtypes = cells.pop("shape", None), cells.pop("dtype", None)
    is_list = isinstance(shapes, _List) and "shapes" in (
        str(name).strip().lower() for name in entry
    )
    if is_list and not shapes:
        raise RowError(line, "the list of shapes is empty")
    if dtypes == []:
        raise RowError(line, "the list of dtypes is empty")
    if is_list and len(shapes) > 1 and all(isinstance(n, str) and n.isdigit() for n in shapes):
        raise RowError(line, "a list of plain numbers is ambiguous: write each shape as a list")
    for shape_line, shape in (
        zip(shapes.lines, shapes, strict=True) if is_list else [(line, shapes)]
    ):
        for dtype in dtypes if isinstance(dtypes, list) else [dtypes]:
            row = {**cells, "shape": shape, "dtype": dtype}
            try:
                texts = {name: text_of(row[name]) for name in COLUMNS if name in row}
            except HarnessError as error:
                raise RowError(shape_line, error) from error
            yield Row(shape_line, texts)

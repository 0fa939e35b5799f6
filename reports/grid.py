"""Turns a DataFrame into the rows and cells that the page's template draws.

Columns whose names begin with `_` are not shown. They give a row's anchor (`ID`) and all the ops
and dtypes that it is about (`OPS`, `DTYPES`). For each cell of another column, they give its link,
its colour, its tooltip and its fields in a download (`link_column` and the functions after it).

An anchor is the HTML id that a link points to.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from .text import cell_text, shown_columns

ID = "_id"
OPS = "_ops"
DTYPES = "_dtypes"

# The colours of a cell, which are classes in page.css.
GREEN = "good"
AMBER = "doubtful"
RED = "bad"
# In these columns the value decides the colour, unless the table has their `colour_column`.
COLOURS_BY_VALUE = {
    "status": {"pass": GREEN, "fault": RED},
    "verdict": {"faster": GREEN, "fixed": GREEN}
    | dict.fromkeys(("slower", "more memory", "newly failing"), RED),
}
_LONG_TEXT = 24  # A cell with more characters than this gets more room.


def link_column(column: str) -> str:
    """Return the name of the hidden column with the anchor that each cell of `column` links to."""
    return f"_link {column}"


def colour_column(column: str) -> str:
    """Return the name of the hidden column with the colour of each cell of `column`."""
    return f"_colour {column}"


def hint_column(column: str) -> str:
    """Return the name of the hidden column with the tooltip of each cell of `column`."""
    return f"_hint {column}"


def parts_column(column: str) -> str:
    """Return the name of the hidden column with the values behind each text of `column`.

    They are a dict, such as `{"passed": 2, "failed": 1}` for "1 of 3 fail". In a download, each key
    has a column, so that numbers stay numbers.
    """
    return f"_parts {column}"


def anchor(*parts: str) -> str:
    """Return an HTML id that is stable for these parts, whatever characters they hold."""
    return "at-" + hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


class Cell(NamedTuple):
    text: str
    value: str | None  # the number for sorting and downloading, if it differs from `text`
    css_class: str
    link: str  # an anchor, or ""
    hint: str
    parts: str  # the values of its `parts_column` with tabs between them


class GridRow(NamedTuple):
    id: str
    ops: list[str]  # The page filters rows by op and by dtype.
    dtypes: list[str]
    cells: list[Cell]


class Grid(NamedTuple):
    columns: list[str]
    rows: list[GridRow]
    filter_choices: dict[str, list[str]]  # the entries of the op and dtype drop-down lists
    parts: dict[str, str]  # the keys of each `parts_column`, with tabs between them


def _colour(row: Mapping[str, Any], column: str) -> str:
    """Return the CSS class that colours a cell, or "" for none."""
    if colour_column(column) in row or column not in COLOURS_BY_VALUE:
        return row.get(colour_column(column), "")
    return COLOURS_BY_VALUE[column].get(row[column], "")


def _exact(value: Any) -> str:
    """Return a number with all its digits, and a missing one as nothing."""
    return "" if math.isnan(value) else f"{value:.10g}"


def _cell(row: Mapping[str, Any], column: str) -> Cell:
    """Return a table cell with its text, exact value, CSS class, link and hint."""
    value = row[column]
    text = cell_text(column, value)
    exact = _exact(value) if isinstance(value, float) else text
    css_class = _colour(row, column)
    if column == "case_id":
        css_class = "case"
    elif " " in text and len(text) > _LONG_TEXT and not css_class:
        css_class = "long"
    parts = (row.get(parts_column(column)) or {}).values()
    fields = [_exact(part) if isinstance(part, float) else str(part) for part in parts]
    return Cell(
        text,
        exact if exact != text else None,
        css_class,
        row.get(link_column(column)) or "",
        row.get(hint_column(column)) or "",
        "\t".join(fields),
    )


def grid_of(table: pd.DataFrame) -> Grid:
    """Lay out `table`. A row with no op or dtype column takes them from its case id."""
    columns, rows, parts = shown_columns(table), [], {}
    for row in table.to_dict("records"):
        op, dtype, *_ = f"{row.get('case_id', '')}/".split("/")
        ops, dtypes = row.get(OPS, [row.get("op", op)]), row.get(DTYPES, [row.get("dtype", dtype)])
        cells = [_cell(row, column) for column in columns]
        rows.append(GridRow(row.get(ID, ""), [*filter(None, ops)], [*filter(None, dtypes)], cells))
        for column in columns:
            if column not in parts and (named := row.get(parts_column(column))):
                parts[column] = "\t".join(named)
    choices = {
        "op": sorted({op for row in rows for op in row.ops}),
        "dtype": sorted({dtype for row in rows for dtype in row.dtypes}),
    }
    return Grid(columns, rows, {name: x for name, x in choices.items() if len(x) > 1}, parts)

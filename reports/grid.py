"""Turns a DataFrame into the rows and cells that the page's template draws.

Columns whose names begin with `_` are not shown. They give a row's anchor (`ID`), and the link
(`link_column`) and colour (`colour_column`) of each cell in another column.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from .text import cell_text, shown_columns

ID = "_id"

# The colours of a cell, which are classes in page.css.
GREEN = "good"
RED = "bad"
# These columns hold a record's status or a review's verdict, whose value decides the colour.
_COLOURS_BY_VALUE = {
    "status": {"pass": GREEN, "fault": RED},
    "verdict": {"faster": GREEN, "fixed": GREEN, "slower": RED, "newly failing": RED},
}
_LONG_TEXT = 70  # A cell with more characters than this may wrap.


def link_column(column: str) -> str:
    """Return the name of the hidden column with the anchor that each cell of `column` links to."""
    return f"_link {column}"


def colour_column(column: str) -> str:
    """Return the name of the hidden column with the colour of each cell of `column`."""
    return f"_colour {column}"


def anchor(*parts: str) -> str:
    """Return an HTML id that is stable for these parts, whatever characters they hold."""
    return "at-" + hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


class Cell(NamedTuple):
    text: str
    value: str  # the unrounded number for sorting and downloading, if it differs from `text`
    css_class: str
    link: str  # an anchor, or ""


class GridRow(NamedTuple):
    id: str
    op: str  # The page filters rows by op and by dtype.
    dtype: str
    cells: list[Cell]


class Grid(NamedTuple):
    columns: list[str]
    rows: list[GridRow]
    filter_choices: dict[str, list[str]]  # the entries of the op and dtype drop-down lists


def _colour(row: Mapping[str, Any], column: str) -> str:
    if column not in _COLOURS_BY_VALUE:
        return row.get(colour_column(column), "")
    colour = _COLOURS_BY_VALUE[column].get(row[column], "")
    # An empty link means that there is no current failure to link to, so the row is history.
    return "" if colour == RED and row.get(link_column(column)) == "" else colour


def _cell(row: Mapping[str, Any], column: str) -> Cell:
    value = row[column]
    text = cell_text(column, value)
    exact = f"{value:.10g}" if isinstance(value, float) and not math.isnan(value) else ""
    if column == "case_id":
        css_class = "case"
    elif " " in text and len(text) > _LONG_TEXT:
        css_class = "long"
    else:
        css_class = _colour(row, column)
    return Cell(text, exact if exact != text else "", css_class, row.get(link_column(column)) or "")


def grid_of(table: pd.DataFrame) -> Grid:
    """Lay out `table`. A row with no op or dtype column takes them from its case id."""
    columns, rows = shown_columns(table), []
    for row in table.to_dict("records"):
        op, dtype, *_ = f"{row.get('case_id', '')}/".split("/")
        cells = [_cell(row, column) for column in columns]
        rows.append(GridRow(row.get(ID, ""), row.get("op", op), row.get("dtype", dtype), cells))
    choices = {
        "op": sorted({row.op for row in rows} - {""}),
        "dtype": sorted({row.dtype for row in rows} - {""}),
    }
    return Grid(columns, rows, {name: values for name, values in choices.items() if values})

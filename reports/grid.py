"""A table as the page shows it. Columns whose names begin with `_` are not shown."""

import hashlib
import math
from typing import Any, NamedTuple

import pandas as pd

from .text import cell_text, shown_columns

ID = "_id"  # the column of each row's anchor
_BAD = ("fault", "slower", "newly failing")


def link_of(column: str) -> str:
    """The column of the anchors that `column`'s cells lead to."""
    return f"_link {column}"


def anchor(*parts: str) -> str:
    return "at-" + hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


class Cell(NamedTuple):
    text: str
    value: str  # a number in full, by which it is sorted and downloaded
    look: str
    link: str


class Row(NamedTuple):
    id: str
    op: str
    dtype: str
    cells: list[Cell]


class Grid(NamedTuple):
    columns: list[str]
    rows: list[Row]
    pickers: dict[str, list[str]]


def _look(column: str, text: str) -> str:
    if text.endswith(" fail") or text in _BAD:
        return "bad"
    if text.endswith("pass") or text in ("faster", "fixed"):
        return "good"
    return "case" if column == "case_id" else "long" if " " in text and len(text) > 70 else ""


def _cell(row: dict[str, Any], column: str) -> Cell:
    value, text = row[column], cell_text(column, row[column])
    exact = f"{value:.10g}" if isinstance(value, float) and not math.isnan(value) else ""
    look, link = _look(column, text), row.get(link_of(column))
    if look == "bad" and link == "":  # it is of the past
        look = ""
    return Cell(text, exact if exact != text else "", look, link or "")


def grid_of(table: pd.DataFrame) -> Grid:
    columns, rows = shown_columns(table), []
    for row in table.to_dict("records"):
        op, dtype, *_ = f"{row.get('case_id', '')}/".split("/")
        cells = [_cell(row, column) for column in columns]
        rows.append(Row(row.get(ID, ""), row.get("op", op), row.get("dtype", dtype), cells))
    choices = {
        name: sorted({getattr(row, name) for row in rows} - {""}) for name in ("op", "dtype")
    }
    return Grid(columns, rows, {name: names for name, names in choices.items() if names})

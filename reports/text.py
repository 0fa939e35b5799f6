"""Tables as text: CSV that no spreadsheet will run, and cells that a person can read."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

NOT_MEASURED = "not measured"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _inert(column: pd.Series) -> pd.Series:
    texts = (value for value in column.unique() if isinstance(value, str))
    quoted = {text: f"'{text}" for text in texts if text.lstrip(" \n").startswith(_FORMULA_STARTS)}
    return column.map(lambda value: quoted.get(value, value)) if quoted else column


def write_csv(table: pd.DataFrame, path: Path) -> Path:
    texts = {name: _inert(table[name]) for name in table.select_dtypes(exclude="number")}
    table.assign(**texts).to_csv(path, index=False, float_format="%.10g", errors="backslashreplace")
    return path


def folder_name(label: str) -> str:
    return re.sub(r"[^\w.-]", "_", label).strip(".")[-200:] or "_"


def workload_line(row: Mapping[str, Any]) -> str:
    """`row` is one of `tables.workload`."""
    if not row["calls"]:
        return f"No call of the workload was timed with {row['impl']}."
    line = "These ops take {aten_ms:.4g} ms a step with aten and {ms:.4g} ms with {impl}"
    line = line.format(**row)
    if row["evidence"] == "emulated":
        line += ", on the CPU and in Triton's interpreter, which says nothing of a card"
    left_out = (
        f" {row['calls_left_out']:g} call(s) a step are wrong, skipped or empty, and in neither."
    )
    return f"{line}." + (left_out if row["calls_left_out"] else "")


def cell_text(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        timed = any(word in column for word in ("_us", "speedup", "share", "ratio"))
        timed &= not column.startswith(("before", "now"))
        return NOT_MEASURED if timed else "-"
    if "share_of" in column:
        return f"{value:.0%}"
    if any(word in column for word in ("speedup", "ratio", "factor")):
        return f"{value:,.2f}x"
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.3g}"


def title_of(column: str) -> str:
    return (
        column.replace("tflops", "TFLOP/s")
        .replace("_over_bound", "/bound")
        .replace("_us", " (us)")
        .replace("_", " ")
    )


def shown_columns(table: pd.DataFrame) -> list[str]:
    return [column for column in table.columns if not column.startswith("_")]


def cells(table: pd.DataFrame) -> list[list[str]]:
    columns = shown_columns(table)
    return [
        [cell_text(column, value) for column, value in zip(columns, row, strict=True)]
        for row in table[columns].itertuples(index=False)
    ]

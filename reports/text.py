"""Tables as text: CSV files that are safe in a spreadsheet, and cells that a person can read."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from .kernels import bytes_text

NOT_MEASURED = "not measured"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _escape_formulas(column: pd.Series) -> pd.Series:
    """Put a quote before each text that a spreadsheet would run as a formula."""
    texts = (value for value in column.unique() if isinstance(value, str))
    quoted = {text: f"'{text}" for text in texts if text.lstrip(" \n").startswith(_FORMULA_STARTS)}
    return column.map(lambda value: quoted.get(value, value)) if quoted else column


def write_csv(table: pd.DataFrame, path: Path) -> Path:
    """Write `table` with its formulas escaped, and return `path`."""
    texts = {name: _escape_formulas(table[name]) for name in table.select_dtypes(exclude="number")}
    table.assign(**texts).to_csv(path, index=False, float_format="%.10g", errors="backslashreplace")
    return path


def folder_name(label: str) -> str:
    """Return `label` as a safe name for a file or folder."""
    return re.sub(r"[^\w.-]", "_", label).strip(".")[-200:] or "_"


def workload_line(row: Mapping[str, Any]) -> str:
    """Return a sentence on the time of one step, from a row of `tables.workload`.

    A step is one pass of the user's model, which makes each timed call a known number of times.
    """
    if not row["calls"]:
        return f"No call of the workload was timed with {row['impl']}."
    line = "These ops take {aten_ms:.4g} ms a step with aten and {ms:.4g} ms with {impl}"
    line = line.format(**row)
    if row["evidence"] == "emulated":
        line += ", on the CPU and in Triton's interpreter, which says nothing about a GPU"
    if count := row["calls_left_out"]:
        line += f". Both totals leave out {count:g} call(s) a step that are wrong, skipped or empty"
    return f"{line}."


def cell_text(column: str, value: Any) -> str:
    """Format a value for its column, as in "93%" for a share and "1.25x" for a speedup."""
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        is_timing = any(word in column for word in ("_us", "speedup", "share_of", "ratio"))
        # A review's times, and those in a CUDA graph, do not apply to every case.
        is_timing &= not column.startswith(("before", "now")) and "graph" not in column
        return NOT_MEASURED if is_timing else "-"
    if column.endswith("extra_bytes"):
        return bytes_text(value)
    if "share_of" in column or column == "occupancy":
        return f"{value:.0%}"
    if any(word in column for word in ("speedup", "ratio", "factor")):
        return f"{value:,.2f}x"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}"


def title_of(column: str) -> str:
    """Return the heading of a column: "time (us)" for `time_us`."""
    title = column.replace("tflops", "TFLOP/s").replace("_over_bound", "/bound")
    title = title.replace("extra_bytes", "extra memory")
    return re.sub(r"_us$", " (us)", title).replace("_", " ")


def shown_columns(table: pd.DataFrame) -> list[str]:
    """Return the table's columns without the hidden ones, whose names begin with `_`."""
    return [column for column in table.columns if not column.startswith("_")]


def cells(table: pd.DataFrame) -> list[list[str]]:
    """Return the formatted cells of each row, without the hidden columns."""
    columns = shown_columns(table)
    return [
        [cell_text(column, value) for column, value in zip(columns, row, strict=True)]
        for row in table[columns].itertuples(index=False)
    ]

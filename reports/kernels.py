"""The GPU kernels behind each timed case, as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

# The columns that come from the compiled Triton kernel.
_COMPILED_COLUMNS = ("autotune_config", "spill_bytes", "load_bytes", "store_bytes", "instructions")
_NUMBERS = [
    *("launches", "time_us", "share_of_time", "threads", "registers", "spill_bytes"),
    *("shared_bytes", "occupancy", "load_bytes", "store_bytes", "instructions"),
]
_TEXTS = ["grid", "uses", "autotune_config", "constants"]
# The columns that a page and the terminal show. The CSV file has them all.
SHOWN = [
    *("kernel", "launches", "share_of_time", "grid", "threads", "registers", "spill_bytes"),
    *("shared_bytes", "occupancy", "autotune_config"),
]


def bytes_text(count: float) -> str:
    """Return a size in its best unit, such as "96 B" or "33.6 MB"."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * size:
            return f"{count / size:.3g} {unit}"
    return f"{count:.0f} B"


def grid_text(grid: Sequence[int]) -> str:
    """Return a grid without its trailing ones: "32x4" for (32, 4, 1)."""
    return "x".join(map(str, grid)).removesuffix("x1").removesuffix("x1")


def kernel_row(kernel: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table's cells for one kernel, given as an entry of a stored timing's `kernels`.

    Only a Triton kernel has the key `triton`. Its `uses` names features such as tensor cores.
    """
    compiled = kernel.get("triton", {})
    return {
        **{name: kernel.get(name) for name in _NUMBERS},
        **{name: compiled.get(name) for name in _COMPILED_COLUMNS},
        "kernel": kernel["name"],
        "launches": kernel.get("launches", 1),
        "share_of_time": kernel.get("share"),
        "grid": grid_text(kernel.get("grid", ())),
        "uses": ", ".join(compiled.get("uses", ())),
        "constants": ", ".join(f"{k}={v}" for k, v in compiled.get("constants", {}).items()),
    }


def kernel_table(timed: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Return a row for each kernel of each timed case, which starts with the case's `keys`."""
    rows = [
        {**case, **kernel_row(kernel)}
        for case in timed[[*keys, "kernels"]].to_dict("records")
        for kernel in case["kernels"]
    ]
    table = pd.DataFrame(rows, columns=[*keys, "kernel", *_NUMBERS, *_TEXTS])
    return table.astype(dict.fromkeys(_NUMBERS, float)).fillna(dict.fromkeys(_TEXTS, ""))


def without_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table without the columns in which no row has a value."""
    return table.loc[:, (table.notna() & (table != "")).any()]

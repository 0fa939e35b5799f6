"""Running a program under the tracer, and making a cases file of its calls."""

import collections
import contextlib
import csv
import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import yaml

from ...model.case import FLOATS, INTEGERS, overlaps
from ...model.errors import HarnessError
from .cells import joined
from .files import COLUMNS, is_yaml

Calls = collections.Counter[tuple[str, ...]]


def trace(
    command: Sequence[str], patterns: Sequence[str], stdout: IO[str] | None
) -> tuple[Calls, int, int]:
    """The calls as rows, how many no case can describe, and the program's exit status."""
    paths = [str(Path(__file__).with_name("tracer")), os.environ.get("PYTHONPATH", "")]
    with tempfile.NamedTemporaryFile(prefix="harness-trace-") as log:
        added = {"HARNESS_TRACE": log.name, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        added["HARNESS_TRACE_OPS"] = " ".join(patterns)
        try:
            status = subprocess.run(command, env=os.environ | added, stdout=stdout).returncode
        except OSError as error:
            raise HarnessError(f"cannot run {command[0]}: {error.strerror}") from error
        except KeyboardInterrupt:  # the usual way to end a training loop: keep what it did
            status = 130
        lines = collections.Counter(log)
    calls, left_out, row_of = Calls(), 0, _row
    if patterns:
        from . import aten_rows  # it imports torch

        row_of = aten_rows.row_of
    for line, count in lines.items():
        with contextlib.suppress(ValueError):
            if row := row_of(json.loads(line)):
                calls[tuple(row.get(name, "") for name in COLUMNS)] += count
                continue
        left_out += count
    return calls, left_out, status


def _row(call: Mapping[str, Any]) -> dict[str, str] | None:
    given, shape = call["arguments"], call["shape"]
    dtypes = {
        "dtype": call["dtype"],
        "out_dtype": given.get("dtype"),
        "input_dtype": given.get("input_dtype"),
    }
    cells = {name: dtype.removeprefix("torch.") for name, dtype in dtypes.items() if dtype}
    if not set(cells.values()) <= {*FLOATS, *INTEGERS}:
        return None
    if any(overlaps(shape, strides) for strides in call["strides"]):
        return None
    dim = given.get("dim", "")
    dims = (dim or range(len(shape))) if isinstance(dim, list) else [dim]
    cells |= {"op": call["op"], "shape": joined(shape) if shape else "scalar"}
    cells["dim"] = joined(dims) if len(dims) > 1 else "".join(map(str, dims))
    cells["strides"] = "/".join(map(joined, call["strides"]))
    cells |= {name: "true" for name in ("keepdim", "half_to_float") if given.get(name)}
    cells["lambd"] = _plain(given["lambd"]) if "lambd" in given else ""
    return cells


def _plain(number: float) -> str:
    """Never with three decimals, which could be read as thousands."""
    text = f"{number:.10g}"
    return text + "0" if len(text.partition(".")[2]) == 3 and "e" not in text else text


def write_cases(calls: Calls, steps: int, path: Path) -> None:
    """As CSV, or as YAML if the name says so."""
    rows = [
        {**dict(zip(COLUMNS, row, strict=True)), "count": _plain(count / steps)}
        for row, count in calls.most_common()
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        if is_yaml(path):
            filled = [{name: cell for name, cell in row.items() if cell} for row in rows]
            yaml.safe_dump(filled, file, sort_keys=False)
        else:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)

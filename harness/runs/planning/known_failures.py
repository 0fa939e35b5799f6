"""The file of known failures, with which a library that has old faults fails only on new ones."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from ...model.errors import HarnessError
from ...model.faults import JUDGED
from ...model.record import Record
from ...project.config import dtype_named
from ...project.textfiles import parse_yaml, read_text

_MAX_BYTES = 4 * 2**20


def read(path: Path) -> list[dict[str, Any]]:
    """Return the file's entries. Each has `op`, `kind`, `reason`, and perhaps `dtype`."""
    try:
        entries = parse_yaml(read_text(path, _MAX_BYTES)) or []
        return msgspec.convert(entries, list[dict[str, Any]])
    except (HarnessError, msgspec.ValidationError) as error:
        raise HarnessError(f"{path} is no list of known failures: {error}") from error


def entries_of(
    records: Iterable[Record], earlier: Iterable[dict[str, Any]] = ()
) -> list[dict[str, Any]]:
    """Return an entry for each op, kind of fault and dtype that fails in `records`.

    An `earlier` entry stays, with its reason, if it still fails or if no record judges it. One with
    no dtype stands for every dtype, so no entry is added for the faults that it covers.
    """
    judged = set()
    failing: dict[tuple[str, str, str], str] = {}  # a reason, by op, kind and dtype
    for record in records:
        if record.status in JUDGED:
            judged |= {(record.op, record.dtype), (record.op, "")}
        for fault in record.failures:
            reason = f"it gave {fault.actual[:120]}"
            failing.setdefault((record.op, str(fault.kind), record.dtype), reason)
    still_failing = {*failing, *((op, kind, "") for op, kind, _ in failing)}
    kept = {}
    for entry in earlier:
        op, kind = str(entry.get("op", "")), str(entry.get("kind", ""))
        dtype = dtype_named(entry["dtype"]) if entry.get("dtype") else ""
        if (op, kind, dtype) in still_failing or (op, dtype) not in judged:
            kept[op, kind, dtype] = entry.get("reason", "")
    reasons = {key: reason for key, reason in failing.items() if (*key[:2], "") not in kept} | kept
    return [
        {"op": op, "kind": kind, **({"dtype": dtype} if dtype else {}), "reason": reason}
        for (op, kind, dtype), reason in sorted(reasons.items())
    ]


def write(path: Path, entries: list[dict[str, Any]]) -> None:
    text = yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=1000)
    path.write_text(text, encoding="utf-8")

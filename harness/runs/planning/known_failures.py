"""The file of known failures, with which a library that has old faults fails only on new ones."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from ...model.errors import HarnessError
from ...model.faults import JUDGED
from ...model.record import Record
from ...project.textfiles import read_text

_MAX_BYTES = 4 * 2**20


def read(path: Path) -> list[dict[str, Any]]:
    """Return the file's entries. Each has `op`, `kind`, `reason`, and perhaps `dtype`."""
    try:
        entries = yaml.safe_load(read_text(path, _MAX_BYTES)) or []
        return msgspec.convert(entries, list[dict[str, Any]])
    except (HarnessError, yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise HarnessError(f"{path} is no list of known failures: {cause}") from error


def entries_of(
    records: Iterable[Record], earlier: Iterable[dict[str, Any]] = ()
) -> list[dict[str, Any]]:
    """Return an entry for each op, kind of fault and dtype that fails in `records`.

    An `earlier` entry stays, with its reason, if it still fails or if no record judges it.
    """
    judged = set()
    reasons: dict[tuple[str, ...], str] = {}
    for record in records:
        if record.status in JUDGED:
            judged |= {(record.op, record.dtype), (record.op, "")}
        for fault in record.failures:
            reason = f"it gave {fault.actual[:120]}"
            reasons.setdefault((record.op, str(fault.kind), record.dtype), reason)
    for entry in earlier:
        op, kind, dtype = (str(entry.get(name, "")) for name in ("op", "kind", "dtype"))
        if (op, kind, dtype) in reasons or (op, dtype) not in judged:
            reasons[op, kind, dtype] = entry.get("reason", "")
    return [
        {"op": op, "kind": kind, **({"dtype": dtype} if dtype else {}), "reason": reason}
        for (op, kind, dtype), reason in sorted(reasons.items())
    ]


def write(path: Path, entries: list[dict[str, Any]]) -> None:
    text = yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=1000)
    path.write_text(text, encoding="utf-8")

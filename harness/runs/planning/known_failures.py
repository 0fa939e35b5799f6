"""A file of known failures, by which a library can take up the gate before it is free of faults."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from ...model.errors import HarnessError
from ...model.faults import Status
from ...model.record import Seen, dtype_of
from ...project.textfiles import read_text

_MOST_BYTES = 4 * 2**20


def read(path: Path) -> list[dict[str, Any]]:
    try:
        return msgspec.convert(
            yaml.safe_load(read_text(path, _MOST_BYTES)) or [], list[dict[str, Any]]
        )
    except (HarnessError, yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise HarnessError(
            f"{path} is no list of known failures: {' '.join(str(error).split())}"
        ) from error


def entries_of(
    records: Iterable[Seen], earlier: Iterable[dict[str, Any]] = ()
) -> list[dict[str, Any]]:
    """One for each op, kind and dtype that fails. What the run did not judge stays as it was."""
    judged, found = set(), dict[tuple[str, ...], str]()
    for record in records:
        if record["status"] in ("pass", Status.FAULT, Status.KNOWN_FAILURE):
            judged |= {(record["op"], dtype_of(record)), (record["op"], "")}
        for fault in record.get("faults", ()):
            said = f"it gave {fault['came'][:120]}"
            found.setdefault((record["op"], fault["kind"], dtype_of(record)), said)
    for entry in earlier:
        op, kind, dtype = key = tuple(str(entry.get(name, "")) for name in ("op", "kind", "dtype"))
        if key in found or (op, dtype) not in judged:
            found[op, kind, dtype] = entry.get("reason", "")
    return [
        {"op": op, "kind": kind, **({"dtype": dtype} if dtype else {}), "reason": reason}
        for (op, kind, dtype), reason in sorted(found.items())
    ]


def write(path: Path, entries: list[dict[str, Any]]) -> None:
    text = yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=1000)
    path.write_text(text, encoding="utf-8")

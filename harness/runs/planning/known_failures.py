"""The file of known failures, with which a library that has old faults fails only on new ones."""

import collections
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from ...model.case import BATCH_INVARIANT, DETERMINISTIC, LARGE_SIZES, NEW_PROCESS
from ...model.errors import HarnessError
from ...model.faults import JUDGED, Kind
from ...model.record import Record
from ...project.config import dtype_named
from ...project.textfiles import parse_yaml, read_text

_MAX_BYTES = 4 * 2**20
# The kinds of fault that only the tests of certain invariants find.
_TESTS_THAT_FIND: dict[str, tuple[str, ...]] = {
    Kind.NONDETERMINISTIC: (DETERMINISTIC, NEW_PROCESS),
    Kind.BATCH_VARIANT: (BATCH_INVARIANT,),
    Kind.OFFSET_OVERFLOW: (LARGE_SIZES,),
}


def read(path: Path) -> list[dict[str, Any]]:
    """Return the file's entries. Each has `op`, `kind`, `reason`, and perhaps `dtype`."""
    try:
        entries = parse_yaml(read_text(path, _MAX_BYTES)) or []
        return msgspec.convert(entries, list[dict[str, Any]])
    except (HarnessError, msgspec.ValidationError) as error:
        raise HarnessError(f"{path} is no list of known failures: {error}") from error


def could_show(record: Record, kind: str) -> bool:
    """Return whether the record's case was judged by a test that finds this kind of fault."""
    tests = _TESTS_THAT_FIND.get(kind)
    return record.status in JUDGED and (tests is None or record.invariant in tests)


def entries_of(
    records: Iterable[Record], earlier: Iterable[dict[str, Any]] = (), is_partial: bool = False
) -> list[dict[str, Any]]:
    """Return an entry for each op, kind of fault and dtype that fails in `records`.

    An `earlier` entry stays, with its reason, if it still fails or if no record could show it. One
    with no dtype stands for every dtype, so no entry is added for the faults that it covers.
    If the run `is_partial`, it may lack the failing cases, and every earlier entry stays.
    """
    by_op = collections.defaultdict(list)
    failing: dict[tuple[str, str, str], str] = {}  # a reason, by op, kind and dtype
    for record in records:
        by_op[record.op].append(record)
        for fault in record.failures:
            reason = f"it gave {fault.actual[:120]}"
            failing.setdefault((record.op, str(fault.kind), record.dtype), reason)
    still_failing = {*failing, *((op, kind, "") for op, kind, _ in failing)}
    kept = {}
    for entry in earlier:
        op, kind = str(entry.get("op", "")), str(entry.get("kind", ""))
        dtype = dtype_named(entry["dtype"]) if entry.get("dtype") else ""
        was_tested = any(dtype in ("", r.dtype) and could_show(r, kind) for r in by_op[op])
        if (op, kind, dtype) in still_failing or is_partial or not was_tested:
            kept[op, kind, dtype] = entry.get("reason", "")
    reasons = {key: reason for key, reason in failing.items() if (*key[:2], "") not in kept} | kept
    return [
        {"op": op, "kind": kind, **({"dtype": dtype} if dtype else {}), "reason": reason}
        for (op, kind, dtype), reason in sorted(reasons.items())
    ]


def write(path: Path, entries: list[dict[str, Any]]) -> None:
    text = yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=1000)
    path.write_text(text, encoding="utf-8")

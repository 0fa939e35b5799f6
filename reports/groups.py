"""Summaries over many ops, which the terminal and the page share."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

MAX_OPS = 12  # With more ops, findings are shown by cause, and each op has its own page.
SILENT_CLASSES = ("memory", "value")  # Faults of these classes raise no exception.


def by_cause(findings: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Group findings by cause: silent faults first, and then the causes with the most ops.

    A finding's `cause` is a short label that findings in other ops may share. If it has none, the
    `meaning` of its kind of fault is used.
    """
    groups = collections.defaultdict(list)
    for finding in findings:
        is_silent = finding["class"] in SILENT_CLASSES
        cause = finding.get("cause") or finding["meaning"]
        groups[is_silent, finding["impl"], cause].append(finding)
    silent, others = list[dict[str, Any]](), list[dict[str, Any]]()
    for (is_silent, impl, cause), group in groups.items():
        (silent if is_silent else others).append(
            {
                "impl": impl,
                "cause": cause,
                "kinds": sorted({finding["kind"] for finding in group}),
                "ops": sorted({finding["op"] for finding in group}),
                "cases": sum(finding["cases"] for finding in group),
            }
        )
    for causes in (silent, others):
        causes.sort(key=lambda cause: -len(cause["ops"]))
    return silent + others


def abbreviated_list(names: list[str], most: int = 8) -> str:
    """List at most `most` names and count the rest: "a, b and 5 more"."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


def falls_back(op: str, dispatches: Iterable[str]) -> bool:
    """Return whether an implementation of an aten overload calls that same aten op.

    `op` is a name such as "aten::add.Tensor". `dispatches` are the names of the aten ops that the
    implementation was seen to call, such as "add".
    """
    stem = op.removeprefix("aten::").partition(".")[0].removesuffix("_")
    return op.startswith("aten::") and not {stem, f"{stem}_"}.isdisjoint(dispatches)

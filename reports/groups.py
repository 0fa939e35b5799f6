"""What is said of many ops at once, in the terminal and on the page."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

MOST_OPS = 12  # with more, findings are shown by cause, and each op has a page of its own
_SILENT = ("memory", "value")


def by_cause(findings: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The worst first: silent faults before loud ones, and then by the number of ops."""
    groups = collections.defaultdict(list)
    for found in findings:
        silent = found["class"] in _SILENT
        groups[not silent, found["impl"], found.get("cause") or found["meaning"]].append(found)
    causes = [
        (
            loud,
            {
                "impl": impl,
                "cause": cause,
                "kinds": sorted({f["kind"] for f in own}),
                "ops": sorted({f["op"] for f in own}),
                "cases": sum(f["cases"] for f in own),
            },
        )
        for (loud, impl, cause), own in groups.items()
    ]
    return [cause for _, cause in sorted(causes, key=lambda pair: (pair[0], -len(pair[1]["ops"])))]


def some_of(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )


def falls_back(op: str, dispatches: Iterable[str]) -> bool:
    """Whether the kernel of an aten overload has handed the work to that very op."""
    stem = op.removeprefix("aten::").partition(".")[0].removesuffix("_")
    return op.startswith("aten::") and not {stem, f"{stem}_"}.isdisjoint(dispatches)

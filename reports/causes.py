"""What breaks on a comparison's target, grouped by cause."""

import collections
import difflib
import functools
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from .comparison import Comparison
from .tables import FAILING, Side

# The target refuses these whatever the values, so they count even where the baseline ran no case.
_REFUSALS = ("launch_limit", "compile_error")
_WORDED = (*_REFUSALS, "raised")
_LAUNCH = "; the launch is "


def _gist(kind: str, text: str) -> str:
    return re.sub(r"[\d,]+|'.*?'", "", text.partition(_LAUNCH)[0])[:60] if kind in _WORDED else ""


def _faults(side: Side) -> Iterator[dict[str, Any]]:
    names = ["vendor", "run", "measure", "op", "dtype", "case_id", "status", "evidence", "kernel"]
    failing = side.table.loc[side.table["status"].isin(FAILING), [*names, "record"]]
    for row in failing.to_dict("records"):
        for fault in row["record"].get("faults", ()):
            yield {**row, "kind": fault["kind"], "actual": fault["came"], "fault": fault}


def _new_faults(comparison: Comparison) -> Iterator[dict[str, Any]]:
    changes = dict(zip(comparison.cases["case_id"], comparison.cases["change"], strict=True))
    known = list(_faults(comparison.baseline))
    in_case = {(fault["case_id"], fault["kind"]) for fault in known}
    in_op = {(f["op"], _gist(f["kind"], f["actual"])) for f in known if f["kind"] in _WORDED}

    def is_new(fault: Mapping[str, Any]) -> bool:
        change, kind = changes.get(fault["case_id"]), fault["kind"]
        refused = kind in _REFUSALS or fault["actual"].startswith("CompilationError")
        elsewhere = (fault["op"], _gist(kind, fault["actual"])) in in_op
        return change == "breaks" or (
            refused and not elsewhere and (fault["case_id"], kind) not in in_case
        )

    return filter(is_new, _faults(comparison.target))


@functools.lru_cache(maxsize=1)
def causes_of(comparison: Comparison) -> list[dict[str, Any]]:
    """The commonest first. One that only the compiler shows has a command as its repro."""
    sources, causes = {source.run: source for source in comparison.target.sources}, []
    groups = collections.defaultdict(list)
    for fault in _new_faults(comparison):
        groups[fault["op"], fault["kind"], _gist(fault["kind"], fault["actual"])].append(fault)
    for (op, kind, _), rows in sorted(groups.items()):
        first = min(rows, key=lambda row: row["measure"])
        source = sources[first["run"]]
        cause = {"call": first["case_id"], "came": first["actual"], "repro": ""}
        cause["due"] = first["fault"].get("due", "")
        own = (f for f in source.findings if f["op"] == op and f["repro"])
        alike = [f for f in own if kind in (f["kind"], *f["also"])]
        if alike := [f for f in alike if _gist(kind, f["came"]) == _gist(kind, first["actual"])]:
            found = max(alike, key=lambda f: _likeness(f["case_id"], first["case_id"]))
            cause = {name: found[name] for name in ("call", "came", "due")}
            cause["repro"] = str(source.folder.resolve() / found["repro"])
        elif not source.reference and source.evidence != "imported":
            cause["repro"] = _command(first, source)
        cause["came"], _, launch = cause["came"].partition(_LAUNCH)
        counts = {"cases": len({row["case_id"] for row in rows}), "evidence": first["evidence"]}
        gates = any(row["status"] == "fault" for row in rows)
        named = {"op": op, "kind": kind, "launch": first["kernel"] or launch, "gates": gates}
        causes.append({**named, **counts, **cause})
    return sorted(causes, key=lambda cause: -cause["cases"])


def _likeness(a: str, b: str) -> float:
    return difflib.SequenceMatcher(None, a, b).ratio()


def _command(row: Any, source: Any) -> str:
    command = {"compile": "compile", "latency": "bench"}.get(row["measure"], "check")
    words = ["harness", command, "--vendor", row["vendor"], *source.flags]
    if source.evidence == "emulated" and row["vendor"] != "cpu":
        words.append("--emulate")
    chosen = ("--op", row["op"], "--dtype", row["dtype"], "--cases", str(source.folder.resolve()))
    return shlex.join([*words, *chosen])


def cause_lines(cause: Mapping[str, Any]) -> list[str]:
    cases = "1 case" if cause["cases"] == 1 else f"{cause['cases']:,} cases"
    labels = {"call": "call", "came": "actual", "due": "expected", "launch": "launch"}
    return [
        f"{cause['op']}: {cause['kind']}, {cases} ({cause['evidence']})",
        *(f"  {label:<9}{cause[key]}" for key, label in labels.items() if cause[key]),
        *([f"  repro    {cause['repro']}"] if cause["repro"] else []),
    ]

"""The faults that are new on a comparison's target, grouped by cause.

One bug usually breaks many cases, so a reader wants one entry and one repro for each bug. A case
"breaks" if it passes on the baseline and fails on the target.

Faults and findings are dicts with the keys of the JSON output, where `came` and `due` are the
actual and the expected result.
"""

import collections
import difflib
import functools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .comparison import Change, Comparison
from .tables import FAILING, Side, Source
from .verdict import counted

# A target refuses a launch whatever the values, so these count even if the baseline lacks the case.
_REFUSAL_KINDS = ("launch_limit", "compile_error")
# Faults of these kinds quote the message of an exception, which tells their causes apart.
_KINDS_WITH_MESSAGE = (*_REFUSAL_KINDS, "raised")
_MESSAGE_KEY_CHARS = 60


def _message_key(fault: Mapping[str, Any]) -> str:
    """Return the start of the error message that a fault or a finding quotes, or "" if none.

    `pattern` is that message without its numbers and quoted names, so one bug gives one key.
    """
    return str(fault.get("pattern", ""))[:_MESSAGE_KEY_CHARS]


def _is_refusal(fault: Mapping[str, Any]) -> bool:
    """Return whether a compiler or a launch limit refused the kernel."""
    return fault["kind"] in _REFUSAL_KINDS or fault.get("exception") == "CompilationError"


def _fault_rows(side: Side) -> Iterator[dict[str, Any]]:
    """Yield a row for each fault of each failing record."""
    names = ["vendor", "run", "measure", "op", "dtype", "case_id", "status", "evidence", "kernel"]
    names += ["gates", "earlier_version"]
    failing = side.table.loc[side.table["status"].isin(FAILING), [*names, "record"]]
    for row in failing.to_dict("records"):
        for fault in row["record"].get("faults", ()):
            yield {**row, "kind": fault["kind"], "fault": fault, "message_key": _message_key(fault)}


def _new_fault_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """Yield the target's faults in cases that break, and its refusals that the baseline lacks."""
    broken_cases = set(comparison.changed(Change.BREAKS)["case_id"])
    baseline_rows = list(_fault_rows(comparison.baseline))
    baseline_faults = {(row["case_id"], row["kind"]) for row in baseline_rows}
    baseline_messages = {
        (row["op"], row["message_key"])
        for row in baseline_rows
        if row["kind"] in _KINDS_WITH_MESSAGE
    }
    for row in _fault_rows(comparison.target):
        is_new_refusal = (
            _is_refusal(row["fault"])
            and (row["op"], row["message_key"]) not in baseline_messages
            and (row["case_id"], row["kind"]) not in baseline_faults
        )
        if row["case_id"] in broken_cases or is_new_refusal:
            yield row


@functools.lru_cache(maxsize=1)
def causes_of(comparison: Comparison) -> list[dict[str, Any]]:
    """Return the causes of the target's new faults, the one with the most cases first.

    These are the `causes` of `harness compare --json`, whose keys docs/reference/cli.md lists.
    """
    sources = {source.run: source for source in comparison.target.sources}
    groups = collections.defaultdict(list)
    for row in _new_fault_rows(comparison):
        groups[row["op"], row["kind"], row["message_key"]].append(row)
    causes = [_cause(groups[key], sources) for key in sorted(groups)]
    return sorted(causes, key=lambda cause: -cause["cases"])


def _cause(rows: Sequence[Mapping[str, Any]], sources: Mapping[str, Source]) -> dict[str, Any]:
    """Describe one group of faults, with a matching finding as its example, or else one case.

    `sources` has each of the target's runs, by its id.
    """
    row = min(rows, key=lambda row: row["measure"])  # "accuracy" sorts first
    source = sources[row["run"]]
    if finding := _closest_finding(row, source):
        example, call = finding, finding["call"]
        repro = str(source.folder.resolve() / finding["repro"])
    else:
        example, call = row["fault"], row["case_id"]
        # `reference` marks a reference run, which ships with the package.
        can_run_again = not source.reference and source.evidence != "imported"
        repro = _repro_command(row, source) if can_run_again else ""
    return {
        "op": row["op"],
        "kind": row["kind"],
        "launch": row["kernel"] or example.get("launch", ""),
        "class": row["fault"]["class"],
        "severity": example.get("severity"),
        "gates": any(map(_gates, rows)),
        "cases": len({member["case_id"] for member in rows}),
        "evidence": row["evidence"],
        "call": call,
        "came": example["came"],
        "due": example.get("due", ""),
        "repro": repro,
    }


def _gates(row: Mapping[str, Any]) -> bool:
    """Return whether a case fails the comparison, given the `fail-on` of the target's run.

    A fault of an earlier version of the code counts until the case is checked again.
    """
    return bool(row["gates"] or (row["earlier_version"] and row["status"] == "fault"))


def _closest_finding(row: Mapping[str, Any], source: Source) -> Mapping[str, Any] | None:
    """Return the finding with a repro script that has this fault's cause and the nearest case.

    Return None if the run has no such finding. A finding's `also` lists the other kinds of fault
    that it stands for.
    """
    matching = [
        finding
        for finding in source.findings
        if finding["op"] == row["op"]
        and finding["repro"]
        and row["kind"] in (finding["kind"], *finding["also"])
        and _message_key(finding) == row["message_key"]
    ]

    def similarity(finding: Mapping[str, Any]) -> float:
        return difflib.SequenceMatcher(None, finding["case_id"], row["case_id"]).ratio()

    return max(matching, key=similarity, default=None)


def _repro_command(row: Mapping[str, Any], source: Source) -> str:
    """Return the command that runs the stored cases of this fault's op and dtype again."""
    command = {"compile": "compile", "latency": "bench"}.get(row["measure"], "check")
    words = ["harness", command, "--vendor", row["vendor"], *source.flags]
    if source.evidence == "emulated" and row["vendor"] != "cpu":
        words.append("--emulate")
    words += ["--op", row["op"], "--dtype", row["dtype"], "--cases", str(source.folder.resolve())]
    return shlex.join(words)


def cause_lines(cause: Mapping[str, Any]) -> list[str]:
    """Return a cause as a heading and its indented details."""
    cases = counted(cause["cases"], "case")
    labels = {"came": "actual", "due": "expected"}
    keys = ("call", "came", "due", "launch", "repro")
    return [
        f"{cause['op']}: {cause['kind']}, {cases} ({cause['evidence']})",
        *(f"  {labels.get(key, key):<9}{cause[key]}" for key in keys if cause[key]),
    ]

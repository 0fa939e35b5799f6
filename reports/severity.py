"""A side's findings, the worst first, and the table that lists them.

A `Side` holds the results of one device or one run, and each `Source` is one of its runs. A
finding's `came` and `due` are the actual and the expected result, `size` is its error in words,
`where` lists the likely source lines, and `sorts` says what is unusual about its input. A fault is
silent if it raises no exception. `repro` is the path of its script, and `where_note` says why it
has no line.
"""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from .grid import AMBER, DTYPES, RED, anchor, colour_column, link_column
from .groups import SILENT_CLASSES
from .tables import Side, Source

Finding = Mapping[str, Any]

SEVERITIES = ("critical", "major", "minor", "info")
NOT_RATED = "not rated"  # runs of earlier releases have no severities
_COLOURS = {"critical": RED, "major": RED, "minor": AMBER, "info": "", NOT_RATED: RED}
_SIZE_BY_KIND = {
    "non_finite": "NaN or inf",
    **dict.fromkeys(("stray_read", "masked_load", "unwritten"), "arbitrary"),
}
_MAX_TEXT = 140
_MAX_FILE_NAME = 28


def rank_of(severity: str | None, fault_class: str) -> tuple[int, bool]:
    """Return a sort key that puts the worst severity first and, within one, the silent faults.

    If there is no severity, one is assumed from the fault's class, such as "value" or "crash".
    """
    if severity not in SEVERITIES:
        severity = {"contract": "minor", "precision": "info"}.get(fault_class, "major")
    return SEVERITIES.index(severity), fault_class not in SILENT_CLASSES


def _with_page_fields(source: Source, finding: Finding) -> Finding:
    """Return a finding with what a page needs: its HTML id, its run, and texts for empty fields."""
    return {
        **finding,
        "id": anchor(source.run, finding["repro"] or finding["kind"] + finding["case_id"]),
        "impl": finding["impl"] + (" (earlier version)" if source.earlier_version else ""),
        "stored_impl": finding["impl"],
        "severity": finding["severity"] or NOT_RATED,
        "where_note": finding["where_note"] or _why_no_line(finding),
        "source": source,
    }


def _why_no_line(finding: Finding) -> str:
    """Return why a finding has no line, for a run that did not store the reason."""
    if finding["where"]:
        return ""
    if not finding["repro"]:
        return "not looked for: the run ended before this finding was explained"
    if finding["impl"] in ("aten", "torch.compile"):
        return "not looked for: this implementation has no Python source"
    return "not found, and the run did not store why"


def ranked_findings(side: Side) -> list[Finding]:
    """Return the side's findings, the worst first. Within a severity, each run's order stays.

    Findings in older code come last. Among findings with no severity, silent faults on plain input
    come first. Each finding gains `id` (its HTML id), `source` (its run), and `stored_impl` (its
    `impl` without the label "(earlier version)").
    """
    findings = (
        _with_page_fields(source, finding) for source in side.sources for finding in source.findings
    )

    def key(finding: Finding) -> tuple[object, ...]:
        rank, is_not_silent = rank_of(finding["severity"], finding["class"])
        if finding["severity"] != NOT_RATED:
            return finding["source"].earlier_version, rank, False, False
        is_plain = not finding["sorts"] and any("float" in dtype for dtype in finding["dtypes"])
        return finding["source"].earlier_version, rank, is_not_silent, not is_plain

    return sorted(findings, key=key)


def counts_line(findings: Sequence[Finding]) -> str:
    """Return how many findings have each severity, as in "2 critical, 14 major"."""
    counts = collections.Counter(finding["severity"] for finding in findings)
    return ", ".join(
        f"{counts[name]:,} {name}" for name in (*SEVERITIES, NOT_RATED) if counts[name]
    )


def _outcome(finding: Finding) -> str:
    """Return the actual result, shortened, and the expected one if that adds anything."""
    actual = finding["came"]
    actual = actual if len(actual) <= _MAX_TEXT else f"{actual[:_MAX_TEXT]}..."
    if finding["class"] == "crash" or not finding["due"]:
        return actual
    return f"{actual}; expected {finding['due']}"


def _size_of(finding: Finding) -> str:
    """Return the size of a finding's error or, where no number can say it, a word."""
    if finding["size"] or finding["class"] == "crash":
        return finding["size"] or "no result"
    return _SIZE_BY_KIND.get(finding["kind"], "")


def _line_of(finding: Finding) -> str:
    """Return the likeliest line as "kernel.py:12", or else the reason why there is none."""
    if not finding["where"]:
        return finding["where_note"]
    place = finding["where"][0]
    name = Path(place["file"]).name
    if len(name) > _MAX_FILE_NAME:  # a generated file is named by a hash
        name = f"{name[: _MAX_FILE_NAME - 4]}*{Path(name).suffix}"
    return f"{name}:{place['line']}{'' if place['certain'] else ' (a guess)'}"


def findings_table(findings: Sequence[Finding]) -> pd.DataFrame:
    """Return a row for each finding, which links to the finding itself."""
    return pd.DataFrame(
        {
            "severity": finding["severity"],
            "impl": finding["impl"],
            "op": finding["op"],
            "kind": finding["kind"],
            "size_of_error": _size_of(finding),
            "result": _outcome(finding),
            "cause": finding["cause"] or finding["meaning"],
            "dtypes": ", ".join(finding["dtypes"]),
            "where": _line_of(finding),
            colour_column("severity"): _COLOURS[finding["severity"]],
            link_column("severity"): finding["id"],
            link_column("op"): finding["id"],
            DTYPES: finding["dtypes"],
        }
        for finding in findings
    )


def findings_csv(findings: Sequence[Finding]) -> pd.DataFrame:
    """Return the contents of findings.csv."""
    names = ["severity", "impl", "op", "kind", "relative_error", "cause", "cases", "call"]
    rows = [
        [
            *map(finding.get, [*names, "came", "due"]),
            " ".join(finding["dtypes"]),
            "{file}:{line}".format(**finding["where"][0]) if finding["where"] else "",
            finding["where"][0]["certain"] if finding["where"] else "",
            finding["where_note"],
            finding["source"].run,
        ]
        for finding in findings
    ]
    others = ["actual", "expected", "dtypes", "where", "certain", "where_note", "run"]
    return pd.DataFrame(rows, columns=[*names, *others])

"""Findings as text: for a terminal, and as annotations for GitHub."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from reports.groups import MOST_OPS, by_cause, some_of
from reports.verdict import counted, repro_doubt

from ..model.header import Finding
from ..store.folder import Run
from .terminal import say, say_aside

_PARTS = {"call": "call", "came": "actual", "due": "expected", "suggests": "suggests"}
Found = Mapping[str, Any]


def described(finding: Finding, run: Run) -> dict[str, Any]:
    return {
        **msgspec.to_builtins(finding),
        "repro": finding.repro and str(run.folder / finding.repro),
    }


def _short(file: str) -> str:
    return min(file, os.path.relpath(file), key=lambda path: (path.startswith(".."), len(path)))


def _where_lines(found: Found) -> Iterator[str]:
    for number, place in enumerate(found["where"]):
        kernel = f", in {place['kernel']}" if place["kernel"] else ""
        at = f"{_short(place['file'])}:{place['line']}{kernel}"
        yield f"  {'or' if number else 'where':<9}{at}: {place['why']}"
        yield f"{'':<13}{place['source']}"
    if found["where_note"]:
        yield f"  {'where':<9}{found['where_note']}"


def finding_lines(found: Found) -> list[str]:
    cases = counted(found["cases"], "case")
    title = f"{found['op']}: {found['kind']} ({found['class']}), {cases} of {found['impl']}"
    return [
        f"{title}: {found['meaning']}",
        *(f"  {label:<9}{found[key]}" for key, label in _PARTS.items() if found[key]),
        *([f"  also as  {', '.join(found['also'])}"] if found["also"] else []),
        *_where_lines(found),
        *([f"  repro    {found['repro']} {repro_doubt(found)}".rstrip()] if found["repro"] else []),
    ]


def announce(finding: Finding) -> None:
    """Its script is not offered yet, since it has not been tried."""
    _, *details = finding_lines({**msgspec.to_builtins(finding), "repro": ""})
    say_aside(
        [
            f"found {finding.kind} in {finding.op} of {finding.impl}",
            *(details if finding.repro else ()),
        ]
    )


def show(findings: Sequence[Found]) -> None:
    if len({found["op"] for found in findings}) <= MOST_OPS:
        for title, *details in map(finding_lines, findings):
            say("\n" + title, "bold red")
            say("\n".join(details))
        return
    for cause in by_cause(findings):
        ops, kinds = counted(len(cause["ops"]), "op"), ", ".join(cause["kinds"])
        say(
            f"\n{cause['cause']}: {ops} of {cause['impl']} ({kinds})",
            "bold red",
        )
        say(f"  {some_of(cause['ops'])}")
    say("\n`harness report` has each finding, on a page for its op.")


def annotations(findings: Sequence[Found]) -> Iterator[str]:
    """Workflow commands, in which the user's text can start no other."""

    def escaped(text: str, marks: str = "%\r\n") -> str:
        return "".join(f"%{ord(c):02X}" if c in marks else c for c in text)

    for found in findings:
        facts = {"title": f"{found['op']}: {found['kind']}"}
        for place in found["where"][:1]:
            facts = {"file": _short(place["file"]), "line": str(place["line"]), **facts}
        listed = ",".join(name + "=" + escaped(value, "%\r\n:,") for name, value in facts.items())
        yield f"::error {listed}::" + escaped(
            "\n".join(line.strip() for line in finding_lines(found)[1:])
        )

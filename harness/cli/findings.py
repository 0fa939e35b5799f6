"""Findings as output: for a terminal, as JSON, and as annotations for GitHub."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from reports.groups import MAX_OPS, abbreviated_list, by_cause
from reports.verdict import counted, repro_doubt

from ..model.header import Finding, Place
from ..store.folder import Run
from .terminal import say, say_on_stderr


def with_absolute_repro(finding: Finding, folder: Path) -> Finding:
    """Return the finding with the full path of its script. `folder` is its run's."""
    return replace(finding, repro=str(folder / finding.repro)) if finding.repro else finding


def findings_of(run: Run) -> list[Finding]:
    """Return the run's findings as the user is shown them."""
    return [with_absolute_repro(finding, run.folder) for finding in run.header.findings]


def _short_path(file: str) -> str:
    """Return the path relative to the current folder, if the file is inside it."""
    return min(file, os.path.relpath(file), key=lambda path: (path.startswith(".."), len(path)))


def labelled(label: str, text: str) -> str:
    """Return a line of a finding's details, with its label in the first column."""
    return f"  {label:<9}{text}"


def _line_text(place: Place | None) -> str:
    return f"{_short_path(place.file)}:{place.line}: {place.source}" if place else ""


def detail_lines(finding: Finding) -> Iterator[str]:
    """Yield the lines under a finding's title."""
    step = f"{finding.phase}, step {finding.step}" if finding.step else finding.phase
    parts = {
        "module": finding.module,
        "when": step,
        "from": _line_text(finding.called_from),
        "given": finding.given,
        "call": finding.call,
        "actual": finding.actual,
        "expected": finding.expected,
        "launch": finding.launch,
        "config": finding.config,
        "suggests": finding.suggests,
        "also as": ", ".join(finding.also),
    }
    yield from (labelled(label, text) for label, text in parts.items() if text)
    for index, place in enumerate(finding.where):
        kernel = f", in {place.kernel}" if place.kernel else ""
        location = f"{_short_path(place.file)}:{place.line}{kernel}"
        yield labelled("or" if index else "where", f"{location}: {place.why}")
        yield labelled("", f"  {place.source}")
    if finding.where_note:
        yield labelled("where", finding.where_note)
    if finding.repro:
        doubt = repro_doubt(msgspec.to_builtins(finding))
        yield labelled("repro", f"{finding.repro} {doubt}".rstrip())


def announce(finding: Finding) -> None:
    """Print an early finding. Its script is not offered yet, since it has not been tried."""
    lines = [f"found {finding.kind} in {finding.op} of {finding.impl}"]
    if finding.repro:  # without one it was not shrunk, and its details would say little
        lines += detail_lines(replace(finding, repro=""))
    say_on_stderr(lines)


def show(findings: Sequence[Finding]) -> None:
    """Print each finding or, if many ops have one, only the ops of each cause."""
    if len({finding.op for finding in findings}) <= MAX_OPS:
        for finding in findings:
            fault = f"{finding.op}: {finding.kind} ({finding.category})"
            cases = f"{counted(finding.cases, 'case')} of {finding.impl}"
            say(f"\n{fault}, {cases}: {finding.meaning}", "bold red")
            say("\n".join(detail_lines(finding)))
        return
    for cause in by_cause(msgspec.to_builtins(findings)):
        ops, kinds = counted(len(cause["ops"]), "op"), ", ".join(cause["kinds"])
        say(f"\n{cause['cause']}: {ops} of {cause['impl']} ({kinds})", "bold red")
        say(f"  {abbreviated_list(cause['ops'])}")
    say("\n`harness report` has each finding, on a page for its op.")


def annotation(finding: Finding) -> str:
    """Return a GitHub workflow command. The user's text is escaped, so it cannot start another."""

    def escaped(text: str, special: str = "%\r\n") -> str:
        return "".join(f"%{ord(c):02X}" if c in special else c for c in text)

    properties = {"title": f"{finding.op}: {finding.kind}"}
    if finding.where:
        place = finding.where[0]
        properties = {"file": _short_path(place.file), "line": str(place.line), **properties}
    listed = ",".join(name + "=" + escaped(value, "%\r\n:,") for name, value in properties.items())
    message = "\n".join(line.strip() for line in detail_lines(finding))
    return f"::error {listed}::{escaped(message)}"

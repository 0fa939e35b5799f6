"""Findings as output: for a terminal, as JSON, and as annotations for GitHub."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from reports.groups import MAX_OPS, abbreviated_list, by_cause
from reports.verdict import counted, repro_doubt

from ..model.faults import Kind, Place
from ..model.header import Finding
from ..runs.explaining.severity import is_silent, worst_first
from ..store.folder import Run
from .terminal import say, say_on_stderr

_MAX_NOT_GATING = 5  # up to this many findings that do not gate get a line each


def with_absolute_repro(finding: Finding, folder: Path) -> Finding:
    """Return the finding with the full path of its script. `folder` is its run's."""
    return replace(finding, repro=str(folder / finding.repro)) if finding.repro else finding


def findings_of(run: Run) -> list[Finding]:
    """Return the run's findings in the order to show them, with absolute paths of their scripts."""
    found = run.header.findings  # those of a traced program stay in the order of its calls
    ordered = found if run.header.program else worst_first(found)
    return [with_absolute_repro(finding, run.folder) for finding in ordered]


def _short_path(file: str) -> str:
    """Return the path relative to the current folder, if the file is inside it."""
    return min(file, os.path.relpath(file), key=lambda path: (path.startswith(".."), len(path)))


def labelled(label: str, text: str) -> str:
    """Return a line of a finding's details, with its label in the first column."""
    return f"  {label:<9}{text}"


def _line_text(place: Place | None) -> str:
    return f"{_short_path(place.file)}:{place.line}: {place.source}" if place else ""


def detail_lines(finding: Finding) -> Iterator[str]:
    """Yield the lines under a finding's title. docs/reference/findings.md explains the labels.

    The first four are set only in a check of a user's program, where they say which call was wrong.
    """
    step = f"{finding.phase}, step {finding.step}" if finding.step else finding.phase
    parts = {
        "module": finding.module,
        "when": step,
        "from": _line_text(finding.called_from),
        "given": finding.given,  # the call before it was shrunk
        "call": finding.call,
        "actual": finding.actual,
        "expected": finding.expected,
        "error": f"up to {finding.size}" if finding.size else "",
        "launch": finding.launch,
        "config": finding.config,
        "suggests": finding.suggests,
        "also as": ", ".join(finding.also),  # other kinds of fault that have the same line
    }
    yield from (labelled(label, text) for label, text in parts.items() if text)
    for index, place in enumerate(finding.where):
        kernel = f", in {place.kernel}" if place.kernel else ""
        location = f"{_short_path(place.file)}:{place.line}{kernel}"
        conjunction = "and" if place.certain else "or"  # a line that is not certain is a guess
        yield labelled(conjunction if index else "where", f"{location}: {place.why}")
        yield labelled("", f"  {place.source}")
    if finding.where_note:  # why no line was found
        yield labelled("where", finding.where_note)
    if finding.repro:
        # The warning is empty unless the script, when it was tried, did not show the fault.
        warning = repro_doubt(msgspec.to_builtins(finding))
        yield labelled("repro", f"{finding.repro} {warning}".rstrip())


def announce(finding: Finding) -> None:
    """Print one line on a finding as soon as it is made. Its details follow after the check."""
    line = f"found {finding.kind} in {finding.op} of {finding.impl}"
    if finding.repro:  # without one it was not shrunk
        line += f": {finding.call}"
    if finding.where:
        line += f", at {_short_path(finding.where[0].file)}:{finding.where[0].line}"
    say_on_stderr([line])


def _title(finding: Finding) -> str:
    """Return the heading of a finding: its severity, op, kind of fault and number of cases."""
    severity = f"[{finding.severity}] " if finding.severity else ""
    cases = f"{counted(finding.cases, 'case')} of {finding.impl}"
    if finding.severity and finding.gates and is_silent(finding.kind):  # wrong, with no error
        cases += ", on ordinary input" if finding.ordinary_input else ", only on unusual input"
    return f"{severity}{finding.op}: {finding.kind} ({finding.category}), {cases}"


def show(findings: Sequence[Finding]) -> None:
    """Print the findings that gate, and count the others. `findings` come worst first.

    If the findings that gate are in many ops, each cause is printed once, without the details.
    """
    gating = [finding for finding in findings if finding.gates]
    if len({finding.op for finding in gating}) <= MAX_OPS:
        for finding in gating:
            say(f"\n{_title(finding)}: {finding.meaning}", "bold red")
            say("\n".join(detail_lines(finding)))
    else:
        for severity in dict.fromkeys(finding.severity for finding in gating):
            _show_by_cause([finding for finding in gating if finding.severity is severity])
        say("\n`harness report` has each finding, on a page for its op.")
    if not_gating := [finding for finding in findings if not finding.gates]:
        count = counted(len(not_gating), "finding")
        say(f"\nNot failing the check: {count}, which `--json` and `harness report` give in full.")
        for finding in not_gating if len(not_gating) <= _MAX_NOT_GATING else ():
            actual = textwrap.shorten(finding.actual, 140, placeholder=" ...")
            detail = f"its error is up to {finding.size}" if finding.size else actual
            say(f"  {_title(finding)}: {detail}")
            if finding.kind is Kind.OFFSET_OVERFLOW:  # it raises no error, so show its line
                say("\n".join(f"  {line}" for line in detail_lines(finding)))


def _show_by_cause(findings: Sequence[Finding]) -> None:
    """Print each cause once, with the ops that it affects. All the findings have one severity."""
    for cause in by_cause(msgspec.to_builtins(findings)):
        ops, kinds = counted(len(cause["ops"]), "op"), ", ".join(cause["kinds"])
        title = f"[{findings[0].severity}] {cause['cause']}"
        say(f"\n{title}: {ops} of {cause['impl']} ({kinds})", "bold red")
        say(f"  {abbreviated_list(cause['ops'])}")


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
    level = "error" if finding.gates else "notice"
    return f"::{level} {listed}::{escaped(message)}"

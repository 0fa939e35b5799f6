"""The summaries that a CI system shows: Markdown and JUnit XML."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pandas as pd

from .page import Section
from .review import Review, bisected_to, times_of
from .tables import detailed_statuses
from .text import cells, shown_columns, title_of
from .verdict import Verdict

_SHOWN_ROWS = 50
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _escape_markdown(text: str) -> str:
    """Return `text` on one line, escaped so that it cannot become markup, a link or a mention."""
    escaped = re.sub(
        r"[\\`*_\[\]|#~$!]|:(?=\S)|^[-+]|(?<=www)\.", r"\\\g<0>", " ".join(text.split())
    )
    for mark, entity in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("@", "@&#8203;")):
        escaped = escaped.replace(mark, entity)
    return _NOT_XML.sub("?", escaped)


def write_markdown(path: Path, verdicts: Sequence[Verdict], sections: Sequence[Section]) -> Path:
    """Write the verdicts and sections as a Markdown summary, and return its path.

    A finding is a dict with the keys of the JSON output, where `came` is the actual result.
    """
    blocks = [
        "# Triton kernels",
        *(f"**{_escape_markdown(str(verdict))}**" for verdict in verdicts),
    ]
    for section in sections:
        blocks += [f"## {_escape_markdown(section.title)}", *map(_escape_markdown, section.lines)]
        for finding in section.findings[:_SHOWN_ROWS]:
            call, actual = finding.get("call"), finding.get("came")
            rating = ", ".join(filter(None, [finding["severity"], finding["size"]]))
            line = f"{finding['op']}, {finding['kind']} ({rating}): {call} gave {actual}"
            blocks.append(f"- {_escape_markdown(line)}")
        if section.table is not None and len(section.table):
            rows = [list(map(title_of, shown_columns(section.table)))]
            rows += cells(section.table[:_SHOWN_ROWS])
            lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows]
            blocks.append("\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]))
            if (more := len(section.table) - _SHOWN_ROWS) > 0:
                blocks.append(f"And {more:,} more, on the page.")
    path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    return path


class JUnitCase(NamedTuple):
    classname: str
    name: str
    outcome: str  # the XML element "failure", "error" or "skipped", or "" for a pass
    message: str


JUnitSuite = tuple[Verdict, list[JUnitCase]]


def tests_of_review(review: Review) -> list[JUnitCase]:
    """Return a JUnit test for each case of a review, which compares a run with earlier ones.

    A row's `with` names any change of the driver, torch or Triton that came with its change.
    """
    tests = []
    for row in review.rows:
        if row["gates"]:
            outcome = "failure"
        else:
            has_passed = row["status"] == "pass" and row["verdict"] not in ("unsure", "missing")
            outcome = "" if has_passed else "skipped"
        origin = f"since {row['since']}" if row["since"] and not row["bisected_commit"] else ""
        parts = [
            bisected_to(row),
            row["verdict"],
            row["what_changed"],
            times_of(row),
            origin,
            row["with"],
            row["reason"],
        ]
        message = "; ".join(filter(None, parts))
        tests.append(JUnitCase(f"{row['measure']}.{row['op']}", row["case_id"], outcome, message))
    return tests


def tests_of_rows(rows: pd.DataFrame) -> list[JUnitCase]:
    """Return a JUnit test for each row of a table of results (`Side.table`).

    A result from an earlier version of the implementation counts as skipped, whatever its status.
    """
    rows = rows.assign(status=detailed_statuses(rows))
    names = ["impl", "measure", "op", "case_id", "status", "detail", "gates", "earlier_version"]
    tests = []
    for impl, measure, op, case, status, detail, gates, earlier in rows[names].to_numpy():
        outcome = "failure" if gates else {"pass": "", "error": "error"}.get(status, "skipped")
        message = f"{status}: {detail}"
        if earlier:
            outcome, message = "skipped", f"in an earlier version of the code, {message}"
        tests.append(JUnitCase(f"{impl}.{measure}.{op}", case, outcome, message))
    return tests


def write_junit(path: Path, suites: Sequence[JUnitSuite]) -> Path:
    """Write a suite for each verdict, with its tests and an error for each of its doubts."""

    def element(parent: ElementTree.Element, tag: str, **values: object) -> ElementTree.Element:
        return ElementTree.SubElement(
            parent, tag, {k: _NOT_XML.sub("?", str(v)) for k, v in values.items()}
        )

    root = ElementTree.Element("testsuites")
    for verdict, cases in suites:
        name = verdict.title or "harness"
        tests = [JUnitCase("harness", "run", "error", doubt) for doubt in verdict.doubts] + cases
        outcomes = [test.outcome for test in tests]
        counts = {
            "failures": outcomes.count("failure"),
            "errors": outcomes.count("error"),
            "skipped": outcomes.count("skipped"),
        }
        suite = element(root, "testsuite", name=name, tests=len(tests), **counts)
        element(element(suite, "properties"), "property", name="verdict", value=verdict)
        for test in tests:
            testcase = element(suite, "testcase", classname=test.classname, name=test.name)
            if test.outcome:
                element(testcase, test.outcome, message=test.message)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
    return path

"""What a CI system shows: Markdown and JUnit XML."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from .page import Section
from .review import Review, times_of
from .tables import FAILING, Side, counted_as
from .text import cells, title_of

_SHOWN_ROWS = 50
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _plain(text: str) -> str:
    """Neither markup, HTML, a link nor a mention, and on one line."""
    escaped = re.sub(
        r"[\\`*_\[\]|#~$!]|:(?=\S)|^[-+]|(?<=www)\.", r"\\\g<0>", " ".join(text.split())
    )
    for mark, entity in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("@", "@&#8203;")):
        escaped = escaped.replace(mark, entity)
    return _NOT_XML.sub("?", escaped)


def write_markdown(path: Path, verdicts: Sequence[str], sections: Sequence[Section]) -> Path:
    blocks = ["# Triton kernels", *(f"**{_plain(verdict)}**" for verdict in verdicts)]
    for section in sections:
        blocks += [f"## {_plain(section.title)}", *map(_plain, section.lines)]
        for found in section.findings[:_SHOWN_ROWS]:
            said = f"{found['op']}, {found['kind']}: {found.get('call')} gave {found.get('came')}"
            blocks.append(f"- {_plain(said)}")
        if section.table is not None and len(section.table):
            rows = [list(map(title_of, section.table.columns)), *cells(section.table[:_SHOWN_ROWS])]
            lines = [f"| {' | '.join(map(_plain, row))} |" for row in rows]
            blocks.append("\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]))
            if (more := len(section.table) - _SHOWN_ROWS) > 0:
                blocks.append(f"And {more:,} more, on the page.")
    path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    return path


Test = tuple[str, str, str, str]  # class, name, "failure" or "skipped" or nothing, message


def _tests_of_review(review: Review) -> list[Test]:
    tests = []
    for row in review.rows:
        open_ended = row["verdict"] in ("unsure", "missing")
        outcome = "failure" if row["gates"] else "skipped" if open_ended else ""
        since = row["since"] and f"since {row['since']}"
        message = "; ".join(
            filter(None, [row["verdict"], times_of(row), since, row["with"], row["reason"]])
        )
        tests.append((f"{row['measure']}.{row['op']}", row["case_id"], outcome, message))
    return tests


def _tests_of_side(side: Side) -> list[Test]:
    outcomes = {"pass": "", FAILING[0]: "failure", "error": "error"}
    rows = side.table.assign(status=counted_as(side.table))
    rows = rows[["impl", "measure", "op", "case_id", "status", "detail"]]
    return [
        (f"{impl}.{measure}.{op}", case_id, outcomes.get(status, "skipped"), f"{status}: {detail}")
        for impl, measure, op, case_id, status, detail in rows.itertuples(index=False)
    ]


def write_junit(path: Path, reviews: Sequence[Review], sides: Sequence[Side]) -> Path:
    """A test for each case of each review, and of each side."""
    suites = [(review.title, _tests_of_review(review)) for review in reviews]
    return _write_suites(path, suites + [(side.label, _tests_of_side(side)) for side in sides])


def write_junit_error(path: Path, message: str) -> Path:
    return _write_suites(path, [("harness", [("harness", "run", "error", message)])])


def _write_suites(path: Path, suites: Sequence[tuple[str, Sequence[Test]]]) -> Path:
    def element(parent: ElementTree.Element, tag: str, **values: object) -> ElementTree.Element:
        return ElementTree.SubElement(
            parent, tag, {k: _NOT_XML.sub("?", str(v)) for k, v in values.items()}
        )

    root = ElementTree.Element("testsuites")
    for name, tests in suites:
        count = [outcome for _, _, outcome, _ in tests].count
        counts = {
            "failures": count("failure"),
            "errors": count("error"),
            "skipped": count("skipped"),
        }
        suite = element(root, "testsuite", name=name, tests=len(tests), **counts)
        for group, case_id, outcome, message in tests:
            test = element(suite, "testcase", classname=group, name=case_id)
            if outcome:
                element(test, outcome, message=message)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
    return path

"""What a CI system shows: Markdown and JUnit XML."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd

from .page import Section
from .review import Review, times_of
from .tables import counted_as
from .text import cells, shown_columns, title_of
from .verdict import Verdict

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


def write_markdown(path: Path, verdicts: Sequence[Verdict], sections: Sequence[Section]) -> Path:
    blocks = ["# Triton kernels", *(f"**{_plain(str(verdict))}**" for verdict in verdicts)]
    for section in sections:
        blocks += [f"## {_plain(section.title)}", *map(_plain, section.lines)]
        for found in section.findings[:_SHOWN_ROWS]:
            said = f"{found['op']}, {found['kind']}: {found.get('call')} gave {found.get('came')}"
            blocks.append(f"- {_plain(said)}")
        if section.table is not None and len(section.table):
            rows = [list(map(title_of, shown_columns(section.table)))]
            rows += cells(section.table[:_SHOWN_ROWS])
            lines = [f"| {' | '.join(map(_plain, row))} |" for row in rows]
            blocks.append("\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]))
            if (more := len(section.table) - _SHOWN_ROWS) > 0:
                blocks.append(f"And {more:,} more, on the page.")
    path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    return path


Test = tuple[str, str, str, str]  # class, name, "failure" or "skipped" or nothing, message
Suite = tuple[Verdict, list[Test]]


def tests_of_review(review: Review) -> list[Test]:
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


def tests_of_rows(rows: pd.DataFrame) -> list[Test]:
    rows = rows.assign(status=counted_as(rows))
    names = ["impl", "measure", "op", "case_id", "status", "detail", "gates", "earlier_version"]
    tests = []
    for impl, measure, op, case, status, detail, gates, earlier in rows[names].to_numpy():
        outcome = "failure" if gates else {"pass": "", "error": "error"}.get(status, "skipped")
        said = f"{'in an earlier version of the code, ' * earlier}{status}: {detail}"
        tests.append((f"{impl}.{measure}.{op}", case, "skipped" if earlier else outcome, said))
    return tests


def write_junit(path: Path, suites: Sequence[Suite]) -> Path:
    """A test for each case, and an error for each doubt."""

    def element(parent: ElementTree.Element, tag: str, **values: object) -> ElementTree.Element:
        return ElementTree.SubElement(
            parent, tag, {k: _NOT_XML.sub("?", str(v)) for k, v in values.items()}
        )

    root = ElementTree.Element("testsuites")
    for verdict, cases in suites:
        name = verdict.title or "harness"
        tests = [*(("harness", "run", "error", doubt) for doubt in verdict.doubts), *cases]
        count = [outcome for _, _, outcome, _ in tests].count
        counts = {
            "failures": count("failure"),
            "errors": count("error"),
            "skipped": count("skipped"),
        }
        suite = element(root, "testsuite", name=name, tests=len(tests), **counts)
        element(element(suite, "properties"), "property", name="verdict", value=verdict)
        for group, case_id, outcome, message in tests:
            test = element(suite, "testcase", classname=group, name=case_id)
            if outcome:
                element(test, outcome, message=message)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
    return path

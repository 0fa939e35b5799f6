"""Replaces a report that may be out of date by a notice that says so."""

from pathlib import Path

from .page import write_page
from .summaries import write_junit, write_markdown
from .verdict import Verdict


def write_notice(out: Path, notice: str) -> None:
    """Overwrite the pages and the CI summaries in `out` with an inconclusive verdict."""
    verdict = Verdict("", doubts=[notice, "`harness report` writes the report again"])
    for page in {out / "index.html", *out.glob("*/index.html")}:
        write_page(page, "Triton kernels", [verdict], [], [])
    write_markdown(out / "summary.md", [verdict], [])
    write_junit(out / "junit.xml", [(verdict, [])])

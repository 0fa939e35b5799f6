"""Renders sections as one static HTML page, which works offline."""

import functools
import os
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from .grid import ID, grid_of
from .hover import PlotImage
from .text import title_of
from .verdict import GOOD, Verdict

MAX_ROWS = 1000


@dataclass(frozen=True)
class Section:
    """A heading and its content. The page, the Markdown summary and the terminal all show these.

    For example: `Section("Speed", ["Geometric means."], table, links=[csv_path])`.

    Attributes:
        title: The heading.
        lines: Paragraphs of plain text.
        table: A table. The module `grid` describes its hidden columns, such as `ID`.
        plots: Images. None stands for a plot with no points, and is skipped.
        findings: Reports of bugs, each shown as a box that can be opened.
        links: Files to link to.
        anchor: An HTML id by which links can reach the section.
        label: A short title for the table of contents, if the heading is long.
        major: Whether the heading also heads the sections after it.
        in_markdown: Whether the Markdown summary has the section too.
        max_rows: The most rows of `table` to show on the page, if a CSV file has them all.
    """

    title: str
    lines: Sequence[str] = ()
    table: pd.DataFrame | None = None
    plots: Sequence[PlotImage | None] = ()
    findings: Sequence[Mapping[str, Any]] = ()
    links: Sequence[Path] = ()
    anchor: str = ""
    label: str = ""
    major: bool = False
    in_markdown: bool = False
    max_rows: int | None = None

    @property
    def anchors(self) -> list[str]:
        """The HTML ids of the section, its rows and its findings."""
        rows = self.table[ID] if self.table is not None and ID in self.table else ()
        return [self.anchor, *rows, *(finding["id"] for finding in self.findings)]


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(grid_of=grid_of, title_of=title_of)
    return environment.get_template("page.html.jinja")


def write_page(
    path: Path,
    title: str,
    verdicts: Sequence[Verdict],
    lines: Sequence[str],
    sections: Sequence[Section],
    anchor_pages: Mapping[str, Path] | None = None,
) -> Path:
    """Write a page with the verdicts, then `lines`, then the sections, and return `path`.

    `anchor_pages` gives the file of each linked anchor (HTML id) that is on another page.
    """

    @functools.cache
    def relative_path(file: Path) -> str:
        return Path(os.path.relpath(file, path.parent)).as_posix()

    def href(anchor: str) -> str:
        page = (anchor_pages or {}).get(anchor)
        return f"{urllib.parse.quote(relative_path(page)) if page else ''}#{anchor}"

    ordered = sorted(verdicts, key=lambda verdict: verdict.status == GOOD)
    html = _template().render(
        title=title,
        verdicts=ordered,
        lines=lines,
        sections=sections,
        relative_path=relative_path,
        href=href,
    )
    path.write_text(html, encoding="utf-8", errors="backslashreplace")
    return path

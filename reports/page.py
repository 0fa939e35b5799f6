"""A static page of sections, which works offline."""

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
from .spots import Picture
from .text import title_of
from .verdict import GOOD, Verdict

MOST_ROWS = 1000


@dataclass(frozen=True)
class Section:
    title: str
    lines: Sequence[str] = ()
    table: pd.DataFrame | None = None
    plots: Sequence[Picture | None] = ()
    findings: Sequence[Mapping[str, Any]] = ()
    links: Sequence[Path] = ()
    anchor: str = ""
    major: bool = False  # heads the sections after it
    in_brief: bool = False  # is in the Markdown summary too
    most_rows: int | None = None  # on the page; a CSV has the rest

    @property
    def anchors(self) -> list[str]:
        rows = self.table[ID] if self.table is not None and ID in self.table else ()
        return [self.anchor, *rows, *(found["id"] for found in self.findings)]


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
    elsewhere: Mapping[str, Path] | None = None,
) -> Path:
    """`elsewhere` has the page of each anchor that is not on this one."""

    @functools.cache
    def near(file: Path) -> str:
        return Path(os.path.relpath(file, path.parent)).as_posix()

    def href(anchor: str) -> str:
        page = (elsewhere or {}).get(anchor)
        return f"{urllib.parse.quote(near(page)) if page else ''}#{anchor}"

    ordered = sorted(verdicts, key=lambda verdict: verdict.status == GOOD)
    html = _template().render(
        title=title, verdicts=ordered, lines=lines, sections=sections, near=near, href=href
    )
    path.write_text(html, encoding="utf-8", errors="backslashreplace")
    return path

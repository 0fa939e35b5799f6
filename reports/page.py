"""A static page of sections, which works offline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from .grid import grid_of
from .spots import Picture
from .text import title_of
from .verdict import GOOD, Verdict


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


def write_page(
    path: Path,
    title: str,
    verdicts: Sequence[Verdict],
    lines: Sequence[str],
    sections: Sequence[Section],
) -> Path:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(grid_of=grid_of, title_of=title_of)
    environment.filters["near"] = lambda file: file.relative_to(path.parent).as_posix()
    ordered = sorted(verdicts, key=lambda verdict: verdict.status == GOOD)
    html = environment.get_template("page.html.jinja").render(
        title=title, verdicts=ordered, lines=lines, sections=sections
    )
    path.write_text(html, encoding="utf-8", errors="backslashreplace")
    return path

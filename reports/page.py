"""A static page of sections, which works offline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from .text import cells, title_of


@dataclass(frozen=True)
class Section:
    title: str
    lines: Sequence[str] = ()
    table: pd.DataFrame | None = None
    plots: Sequence[Path | None] = ()
    findings: Sequence[Mapping[str, Any]] = ()
    links: Sequence[Path] = ()
    major: bool = False  # heads the sections after it
    in_brief: bool = False  # is in the Markdown summary too


def write_page(
    path: Path,
    title: str,
    verdicts: Sequence[tuple[str, bool]],
    lines: Sequence[str],
    sections: Sequence[Section],
) -> Path:
    """Each of `verdicts` is a sentence, and whether it is good news."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        cells=cells, title_of=title_of, near=lambda file: file.relative_to(path.parent).as_posix()
    )
    template = environment.from_string(
        Path(__file__).with_name("page.html.jinja").read_text("utf-8")
    )
    html = template.render(
        title=title, verdicts=sorted(verdicts, key=lambda v: v[1]), lines=lines, sections=sections
    )
    path.write_text(html, encoding="utf-8", errors="backslashreplace")
    return path

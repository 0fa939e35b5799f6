"""The report of a store: the verdict, then each vendor, on one page; and its summaries for CI."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from . import vendor
from .history import history_section
from .page import Section, write_page
from .review import Review
from .summaries import write_junit, write_junit_error, write_markdown
from .tables import Side
from .text import folder_name, write_csv


def write_report(
    sides: Sequence[Side],
    reviews: Sequence[Review],
    out: Path,
    reviews_alone: bool,
    warnings: Sequence[str] = (),
) -> tuple[Path, list[str]]:
    """The page, and its verdicts. With `reviews_alone`, other runs are shown but give none."""
    verdicts = [(review.headline(), not review.failing) for review in reviews]
    opening = [section for review in reviews for section in review.sections()]
    if warnings:
        opening.insert(0, Section("Warnings", list(warnings)))
    sections, brief = list(opening), list(opening)
    reviewed = [review.run for review in reviews]
    rests = (dataclasses.replace(s, table=s.table[~s.table["run"].isin(reviewed)]) for s in sides)
    unreviewed = [] if reviews_alone else [side for side in rests if len(side.table)]
    for side in unreviewed:
        text, good = vendor.verdict(side)
        verdicts.append((f"{side.label}: {text}", good))
    for side in sides:
        (folder := out / folder_name(side.label)).mkdir(parents=True, exist_ok=True)
        for pattern in ("*_plot.png", "*_plot.csv", "*_steps.csv", "verdicts*.csv", "repros/*"):
            for stale in folder.glob(pattern):  # of an earlier report
                stale.unlink(missing_ok=True)
        verdict, lines = vendor.verdict(side), vendor.opening_lines(side)
        own = list(vendor.sections(side, folder))
        its_reviews = [review for review in reviews if review.vendor == side.label]
        for number, review in enumerate(its_reviews):
            suffix = f"_{number + 1}" if number else ""
            past = [history_section(review, folder, f"history{suffix}")] if review.history else []
            file = write_csv(review.table(), folder / f"verdicts{suffix}.csv")
            own += [*past, Section(f"Every verdict on {review.impl}", links=[file])]
        said = [*((review.headline(), not review.failing) for review in its_reviews), verdict]
        changes = [section for review in its_reviews for section in review.sections()]
        title = f"Triton kernels on {side.label}"
        write_page(folder / "index.html", title, said, lines, [*changes, *own])
        heading = Section(side.label, [verdict[0], *lines], major=True)
        sections += [heading, *own]
        brief += [heading, *(dataclasses.replace(s, plots=()) for s in own if s.in_brief)]
    links = [
        write_markdown(out / "summary.md", [text for text, _ in verdicts], brief),
        write_junit(out / "junit.xml", reviews, unreviewed),
    ]
    sections.append(Section("For CI", links=links, major=True))
    page = write_page(out / "index.html", "Triton kernels", verdicts, [], sections)
    return page, [text for text, _ in verdicts]


def write_notice(out: Path, notice: str) -> None:
    """In place of the verdicts, when there are none to give."""
    lines = ["`harness report` shows the runs that did finish."]
    write_page(out / "index.html", "Triton kernels", [(notice, False)], lines, [])
    write_markdown(out / "summary.md", [notice], [])
    write_junit_error(out / "junit.xml", notice)

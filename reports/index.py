"""The report of a store: the verdicts, then each vendor, on one page; and its summaries for CI."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import faults, library, vendor
from .history import history_section
from .page import Section, write_page
from .review import Review
from .summaries import Suite, tests_of_review, tests_of_rows, write_junit, write_markdown
from .tables import MEASURES, Side, case_table
from .text import folder_name, write_csv
from .verdict import GOOD, Verdict


def _unreviewed(side: Side, reviews: Sequence[Review]) -> Iterator[Suite]:
    """A verdict on each implementation's results that no review speaks for."""
    spoken = {*(review.run for review in reviews), *(s.run for s in side.sources if s.nightly)}
    for subject in (each for each in side.subjects if not each.impl.endswith(" (base)")):
        rows = side.table[(side.table["impl"] == subject.impl) & ~side.table["run"].isin(spoken)]
        verdict = vendor.verdict(side, subject, rows)
        old_faults = (rows["earlier_version"] & (rows["status"] == "fault")).any()
        if subject.newest_run not in spoken or verdict.failing or old_faults:
            yield verdict, tests_of_rows(rows)


def _cleared(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in (
        "*_plot.png",
        "*_plot.csv",
        "*_steps.csv",
        "verdicts*.csv",
        "repros/*",
        "ops/*.html",
    ):
        for stale in folder.rglob(pattern):  # of an earlier report
            stale.unlink(missing_ok=True)
    return folder


def _pasts(reviews: Sequence[Review], folder: Path) -> Iterator[Section]:
    for number, review in enumerate(reviews):
        suffix = f"_{number + 1}" if number else ""
        if review.history:
            yield history_section(review, folder, f"history{suffix}")
        file = write_csv(review.table(), folder / f"verdicts{suffix}.csv")
        yield Section(f"Every verdict on {review.title}", links=[file])


def _devices(
    sides: Sequence[Side], folder: Path
) -> tuple[list[Section], list[Section], dict[str, Path]]:
    """What goes wrong, the figures, and the page of each anchor that is on an op's own."""
    csvs = {m: write_csv(case_table(sides, m), folder / f"{m}.csv") for m in MEASURES}
    wrong, figures, pages = list[Section](), list[Section](), dict[str, Path]()
    for number, side in enumerate(sides):
        (own := folder / f"device_{number + 1}" if number else folder).mkdir(exist_ok=True)
        figures.append(Section(side.title, vendor.opening_lines(side), major=True, in_brief=True))
        if side.has_many_ops:
            wrong += library.overview(side, csvs)
            pages |= library.write_op_pages(side, csvs, own)
        else:
            wrong += faults.sections(side, folder)
            figures += vendor.sections(side, csvs, own)
    return wrong, figures, pages


def write_report(
    sides: Sequence[Side],
    reviews: Sequence[Review],
    out: Path,
    untold: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> tuple[Path, list[Verdict]]:
    """The page, and the verdicts besides those of `reviews`. `untold` are doubts about no run."""
    others: list[Suite] = [(Verdict("", doubts=untold), [])] if untold else []
    first = [Section("Warnings", list(warnings), in_brief=True)] if warnings else []
    last, elsewhere = list[Section](), dict[str, Path]()
    for label, group in itertools.groupby(sides, lambda side: side.label):
        own, folder = list(group), _cleared(out / folder_name(label))
        its_reviews = [review for review in reviews if review.vendor == label]
        targets = {key: link for side in own for key, link in faults.targets(side).items()}
        changes = [section for review in its_reviews for section in review.sections(targets)]
        wrong, figures, pages = _devices(own, folder)
        changes, figures = changes + wrong, [*_pasts(its_reviews, folder), *figures]
        elsewhere |= pages
        others += (rest := [suite for side in own for suite in _unreviewed(side, reviews)])
        said = [*(review.verdict for review in its_reviews), *(verdict for verdict, _ in rest)]
        said += [Verdict("", doubts=untold)] if untold else []
        write_page(
            folder / "index.html", f"Triton kernels on {label}", said, [], changes + figures, pages
        )
        first, last = first + changes, last + figures
    suites = [*((review.verdict, tests_of_review(review)) for review in reviews), *others]
    verdicts = sorted((verdict for verdict, _ in suites), key=lambda each: each.status == GOOD)
    brief = [dataclasses.replace(s, plots=()) for s in first + last if s.in_brief]
    links = [
        write_markdown(out / "summary.md", verdicts, brief),
        write_junit(out / "junit.xml", suites),
    ]
    sections = [*first, *last, Section("For CI", links=links, major=True)]
    page = write_page(out / "index.html", "Triton kernels", verdicts, [], sections, elsewhere)
    return page, [verdict for verdict, _ in others]

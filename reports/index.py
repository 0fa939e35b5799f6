"""Writes the report of a store: one page for all vendors, one for each, and summaries for CI.

A page starts with the verdicts, goes on to what is wrong, and ends with the measurements.

A `Side` holds one device's current results. A `Review` compares one run with earlier ones, case by
case. A `Tally` counts the cases of one implementation, op and dtype.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from . import coverage, faults, invariants, kernels, library, matrix, severity, vendor
from .history import history_section
from .page import Section, write_page
from .review import Review
from .summaries import JUnitSuite, tests_of_review, tests_of_rows, write_junit, write_markdown
from .tables import MEASURES, Side, case_table
from .text import folder_name, shown_columns, write_csv
from .verdict import GOOD, Verdict

# An earlier report's files in a vendor's folder, which the new report might not overwrite. The
# pattern is narrow, because `--out` may name a folder that has the user's own files too.
_STALE_FILE = re.compile(
    r"""(device_\d+/)?(
        (error|latency|bandwidth|speedup)_plot\.(png|csv)
        | history(_\d+)?_(plot\.png|plot_narrow\.png|plot\.csv|steps\.csv)
        | verdicts(_\d+)?\.csv
        | repros/\d{8}-\d{6}-[^/]+  # a copied script, named after its run
        | ops/[^/]+-[0-9a-f]{6}\.html
    )""",
    re.VERBOSE,
)


@dataclasses.dataclass
class _PageContent:
    """A page's sections: those on what is wrong (`problems`), and then the `measurements`.

    `anchor_pages` gives the file of each linked HTML id that is on an op's own page.
    """

    problems: list[Section] = dataclasses.field(default_factory=list)
    measurements: list[Section] = dataclasses.field(default_factory=list)
    anchor_pages: dict[str, Path] = dataclasses.field(default_factory=dict)

    @property
    def sections(self) -> list[Section]:
        return self.problems + self.measurements


def _unreviewed_suites(side: Side, reviews: Sequence[Review]) -> Iterator[JUnitSuite]:
    """Yield a verdict and its JUnit tests for each implementation's results that no review covers.

    The older version in a run with `--against` gets none. If an implementation's newest run has a
    review, its other results get a verdict only if they have faults.
    """
    reviewed_runs = {review.run for review in reviews}
    reviewed_runs |= {source.run for source in side.sources if source.nightly}
    unreviewed = side.table[~side.table["run"].isin(reviewed_runs)]
    for implementation in side.implementations:
        if implementation.is_base:
            continue
        rows = unreviewed[unreviewed["impl"] == implementation.impl]
        verdict = vendor.verdict(side, implementation, rows)
        has_old_faults = (rows["earlier_version"] & (rows["status"] == "fault")).any()
        if implementation.newest_run not in reviewed_runs or verdict.failing or has_old_faults:
            yield verdict, tests_of_rows(rows)


def _prepare_folder(folder: Path) -> None:
    """Create the folder, and delete the stale files of an earlier report from it."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in list(folder.rglob("*")):
        if _STALE_FILE.fullmatch(file.relative_to(folder).as_posix()):
            file.unlink(missing_ok=True)


def _history_sections(reviews: Sequence[Review], folder: Path) -> Iterator[Section]:
    """Write each review's history plot and its CSV of verdicts, and yield their sections."""
    for index, review in enumerate(reviews):
        suffix = f"_{index + 1}" if index else ""
        if review.history:
            yield history_section(review, folder, f"history{suffix}")
        file = write_csv(review.table(), folder / f"verdicts{suffix}.csv")
        yield Section(f"Every verdict on {review.title}", links=[file], label="Every verdict")


def _write_audit_csvs(side: Side, tallies: Sequence[matrix.Tally], folder: Path) -> dict[str, Path]:
    """Write what one device's check has found and covered, and return each file by its stem."""
    left_out = coverage.left_out_ops(side).assign(status="left_out")
    tables = {
        "findings": severity.findings_csv(severity.ranked_findings(side)),
        # An op is safe if it has no failure, and is well checked in some dtype.
        "safe_ops": coverage.safe_ops(side, tallies),
        "coverage": matrix.tallies_table(tallies),
        "not_checked": pd.concat([coverage.unchecked_cases(side), left_out]),
        "invariants": invariants.invariants_table(side),
    }
    return {
        name: write_csv(table[shown_columns(table)], folder / f"{name}.csv")
        for name, table in tables.items()
    }


def _vendor_content(sides: Sequence[Side], reviews: Sequence[Review], folder: Path) -> _PageContent:
    """Write one vendor's CSVs, plots and op pages to `folder`. `sides` are its devices."""
    _prepare_folder(folder)
    content = _PageContent()
    anchors = {key: link for side in sides for key, link in faults.fault_anchors(side).items()}
    for review in reviews:
        content.problems += review.sections(anchors)
    content.measurements += _history_sections(reviews, folder)
    measures = {x: write_csv(case_table(sides, x), folder / f"{x}.csv") for x in MEASURES}
    timed = pd.concat(side.rows("latency") for side in sides)
    launched = kernels.kernel_table(timed, ["device", "impl", "op", "case_id", "run"])
    measures["kernels"] = write_csv(launched, folder / "kernels.csv")
    for index, side in enumerate(sides):
        device_folder = folder / f"device_{index + 1}" if index else folder
        device_folder.mkdir(exist_ok=True)
        heading = Section(side.title, vendor.opening_lines(side), major=True, in_markdown=True)
        content.measurements.append(heading)
        linked_side = vendor.with_links(side)
        tallies = matrix.tallies_of(linked_side)
        csvs = measures | _write_audit_csvs(linked_side, tallies, device_folder)
        # A whole library gets an overview here, and its details go on the ops' own pages.
        if side.has_many_ops:
            content.problems += library.overview(side, tallies, csvs)
            content.anchor_pages |= library.write_op_pages(side, tallies, csvs, device_folder)
            continue
        content.problems += faults.sections(side, folder)
        if any(tally.op.startswith("aten::") for tally in tallies):
            safe = coverage.safe_ops(linked_side, tallies)
            content.problems.append(coverage.safe_section(side, safe, [csvs["safe_ops"]]))
        content.measurements += vendor.sections(side, tallies, csvs, device_folder)
    return content


def write_report(
    sides: Sequence[Side],
    reviews: Sequence[Review],
    out: Path,
    doubts: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> tuple[Path, list[Verdict]]:
    """Write the report, and return its first page and the verdicts that come from no review.

    Parameters:
        sides: The current results of each device, with a vendor's devices next to each other.
        reviews: The verdicts of nightly and `--against` runs against their baselines.
        out: The report's folder.
        doubts: Reasons to distrust the report that belong to no run, such as a night that failed.
        warnings: Lines to show below the verdicts.
    """
    store_verdicts = [Verdict("", doubts=doubts)] if doubts else []
    other_suites: list[JUnitSuite] = [(verdict, []) for verdict in store_verdicts]
    all_vendors = _PageContent()
    if warnings:
        all_vendors.problems.append(Section("Warnings", list(warnings), in_markdown=True))

    for label, group in itertools.groupby(sides, lambda side: side.label):
        devices, folder = list(group), out / folder_name(label)
        vendor_reviews = [review for review in reviews if review.vendor == label]
        content = _vendor_content(devices, vendor_reviews, folder)
        unreviewed = [suite for side in devices for suite in _unreviewed_suites(side, reviews)]
        verdicts = [review.verdict for review in vendor_reviews]
        verdicts += [verdict for verdict, _ in unreviewed] + store_verdicts
        path, title = folder / "index.html", f"Triton kernels on {label}"
        write_page(path, title, verdicts, [], content.sections, content.anchor_pages)
        other_suites += unreviewed
        all_vendors.problems += content.problems
        all_vendors.measurements += content.measurements
        all_vendors.anchor_pages |= content.anchor_pages

    suites = [(review.verdict, tests_of_review(review)) for review in reviews] + other_suites
    verdicts = sorted(
        (verdict for verdict, _ in suites), key=lambda verdict: verdict.status == GOOD
    )
    markdown_sections = [section for section in all_vendors.sections if section.in_markdown]
    ci_files = [
        write_markdown(out / "summary.md", verdicts, markdown_sections),
        write_junit(out / "junit.xml", suites),
    ]
    sections = [*all_vendors.sections, Section("For CI", links=ci_files, major=True)]
    page = write_page(
        out / "index.html", "Triton kernels", verdicts, [], sections, all_vendors.anchor_pages
    )
    return page, [verdict for verdict, _ in other_suites]

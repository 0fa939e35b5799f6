"""The sections about an audit of many ops: an overview, and a page for each op.

A `Side` holds the results of one device. A `Tally` counts the cases of one implementation, op and
dtype. A fault is silent if it raises no exception. An anchor is an HTML id to link to.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from . import coverage, faults, invariants, matrix, severity, vendor
from .grid import OPS, anchor, link_column, parts_column
from .groups import abbreviated_list, by_cause
from .matrix import Tally
from .page import Section, write_page
from .tables import Side
from .text import folder_name

_SEVERITY_LEGEND = (
    "Critical: silently wrong on ordinary input. Major: wrong on an edge, or a crash. "
    "Minor: a harmless breach of the contract. Info: does not fail the check."
)
_UNRATED_LEGEND = "An earlier release made the run. Silent faults on plain input come first."
_MATRIX_LEGEND = (
    "Ops with the worst findings come first. An amber cell passes, but was barely checked or fell "
    "back on PyTorch; it leads to the reason."
)


def _op_anchor(side: Side, op: str) -> str:
    return anchor(side.title, "op", op)


def _doubts_anchor(side: Side, op: str) -> str:
    """Return the anchor of the section that says why an op's passes prove little."""
    return anchor(side.title, "doubts", op)


def _for_overview(side: Side, section: Section, ops_with_page: set[str]) -> Section:
    """Return `section` with each of `ops_with_page` linked to its own page.

    The column `impl` is dropped if it would be the same in every row.
    """
    # `OPS` is a hidden column with the ops that a row is about. `link_column` names another, with
    # the anchor that each cell links to.
    if (table := section.table) is None or not {"op", OPS} & set(table):
        return section
    if "op" in table and link_column("op") not in table:
        links = [_op_anchor(side, op) if op in ops_with_page else "" for op in table["op"]]
        table = table.assign(**{link_column("op"): links})
    if len(side.implementations) == 1 and not side.table["earlier_version"].any():
        table = table.drop(columns="impl", errors="ignore")
    return dataclasses.replace(section, table=table)


def _findings_section(side: Side, csv: Path) -> Iterator[Section]:
    """Yield the table of findings, the worst first, if there are any."""
    if findings := severity.ranked_findings(side):
        table = severity.findings_table(findings)
        if not table["size_of_error"].any():
            table = table.drop(columns="size_of_error")
        is_rated = any(finding["severity"] != severity.NOT_RATED for finding in findings)
        lines = [
            f"{severity.counts_line(findings)}. {_SEVERITY_LEGEND if is_rated else _UNRATED_LEGEND}"
        ]
        title = f"Findings on {side.title}, worst first"
        yield Section(title, lines, table, links=[csv], label="Findings", in_markdown=True)


def _cause_section(side: Side) -> Iterator[Section]:
    """Yield a section that groups a side's faults by cause, if it has any."""
    failures = [f for f in severity.ranked_findings(side) if f["severity"] != "info"]
    rows = [
        {
            "cause": group["cause"],
            "impl": group["impl"],
            "ops": len(group["ops"]),
            "such_as": abbreviated_list(group["ops"]),
            # This hidden column has the full list behind the abbreviated one.
            parts_column("such_as"): {"": " ".join(group["ops"])},
            OPS: group["ops"],
        }
        for group in by_cause(failures)
    ]
    if rows:
        lines = ["Silent faults come first, and then the causes that affect the most ops."]
        title = f"Faults on {side.title}, by cause"
        yield Section(title, lines, pd.DataFrame(rows), label="Causes", in_markdown=True)


def _unchecked_section(side: Side, csv: Path) -> Iterator[Section]:
    """Yield a section on each op's unchecked cases, if there are any."""
    if not coverage.unchecked_cases(side).empty:
        table = coverage.unchecked_by_op(side)
        links = [coverage.unchecked_anchor(side, op) for op in table["op"]]
        yield Section(
            f"Cases that were not checked on {side.title}",
            ["Each op's name leads to the list of its cases."],
            table.assign(**{link_column("op"): links}),
            links=[csv],
            label="Unchecked cases",
            in_markdown=True,
        )


def overview(side: Side, tallies: Sequence[Tally], csvs: Mapping[str, Path]) -> list[Section]:
    """Return the sections for the vendor's page. `csvs` has each CSV file, by its stem."""
    # In this copy, each failing row has a link to its fault, and results of older code are marked.
    linked_side = vendor.with_links(side)
    sections = list(_findings_section(side, csvs["findings"]))
    if tallies:
        # The anchor to which each op's cells in the accuracy matrix link.
        explained_at = {tally.op: _op_anchor(side, tally.op) for tally in tallies}
        explained_at |= {t.op: _doubts_anchor(side, t.op) for t in tallies if t.explanation}
        safe = coverage.safe_ops(linked_side, tallies)
        cells = matrix.verdict_matrix(side, tallies, explained_at)
        sections += [
            coverage.safe_section(side, safe, [csvs["safe_ops"]]),
            coverage.summary_section(linked_side, tallies, [csvs["coverage"]]),
            *_unchecked_section(linked_side, csvs["not_checked"]),
            *coverage.left_out_section(side, [csvs["not_checked"]]),
            Section("Accuracy", [_MATRIX_LEGEND], cells, links=[csvs["accuracy"]]),
            *invariants.invariants_section(side, [csvs["invariants"]]),
            *_cause_section(side),
        ]
    if not side.rows("latency").empty:
        sections += [
            *vendor.speed_sections(linked_side),
            Section("Each timed case", links=[csvs["latency"]]),
        ]
    if not side.rows("compile").empty:
        sections.append(vendor.compiled_section(linked_side, csvs["compile"]))
    ops_with_page = set(side.table["op"][side.table["status"] != "not_provided"])
    return [_for_overview(side, section, ops_with_page) for section in sections]


def write_op_pages(
    side: Side, tallies: Sequence[Tally], csvs: Mapping[str, Path], folder: Path
) -> dict[str, Path]:
    """Write a page for each op to `folder/ops`, and return the page of each anchor on them."""
    (folder / "ops").mkdir(exist_ok=True)
    pages, vendor_page = dict[str, Path](), csvs["accuracy"].with_name("index.html")
    tallies_by_op = collections.defaultdict(list)
    for tally in tallies:
        tallies_by_op[tally.op].append(tally)
    for op, rows in side.table[side.table["status"] != "not_provided"].groupby("op"):
        # A source is one of the runs behind the side. Here each keeps only this op's findings.
        sources = tuple(
            dataclasses.replace(source, findings=tuple(f for f in source.findings if f["op"] == op))
            for source in side.sources
        )
        op_side = dataclasses.replace(side, table=rows, sources=sources)
        linked_side, runs = vendor.with_links(op_side), set(rows["run"])
        origin = [str(source) for source in sources if source.run in runs]
        sections = [Section(side.title, origin, links=[vendor_page], anchor=_op_anchor(side, op))]
        sections += faults.sections(op_side, vendor_page.parent)
        if op_tallies := tallies_by_op[op]:
            sections += vendor.accuracy_sections(
                linked_side, op_tallies, csvs, _doubts_anchor(side, op)
            )
            unchecked_anchor = coverage.unchecked_anchor(side, op)
            sections += coverage.unchecked_section(
                linked_side, [csvs["not_checked"]], unchecked_anchor
            )
        if not op_side.rows("latency").empty:
            sections += vendor.timed_sections(linked_side, csvs)
        # The hash keeps apart names that differ only in letter case, as some file systems do not.
        name = f"{folder_name(op.replace('::', '.'))[:100]}-{anchor(op)[-6:]}.html"
        page = write_page(folder / "ops" / name, op, [], [], sections)
        pages |= {link: page for section in sections for link in section.anchors if link}
    return pages

"""The report of a device with many ops: an overview, and a page for each op."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from . import faults, tables, vendor
from .grid import anchor, link_column
from .groups import abbreviated_list, by_cause, falls_back
from .page import Section, write_page
from .tables import Side
from .text import folder_name

_MAX_REASONS = 8


def _op_anchor(side: Side, op: str) -> str:
    return anchor(side.title, "op", op)


def _with_op_links(side: Side, section: Section) -> Section:
    """Return `section` with each op in its table linked to that op's page."""
    if (table := section.table) is None or "op" not in table:
        return section
    links = {link_column("op"): [_op_anchor(side, op) for op in table["op"]]}
    return dataclasses.replace(section, table=table.assign(**links))


def _coverage_section(side: Side) -> Section:
    """Say how many ops were judged, why cases were not, and which ops fall back on aten."""
    rows = side.rows("accuracy")
    unchecked = rows["reason"][rows["status"] == "not_checked"].value_counts()
    lines = [
        f"not checked: {count:,} x {reason}" for reason, count in unchecked[:_MAX_REASONS].items()
    ]
    distinct = rows[rows["impl"] != "aten"].drop_duplicates(["impl", "op", "dispatches"])
    for impl, impl_rows in distinct.groupby("impl"):
        pairs = zip(impl_rows["op"], impl_rows["dispatches"].str.split(), strict=True)
        if fallback_ops := sorted({op for op, names in pairs if falls_back(op, names)}):
            lines.append(
                f"In some cases these ops of {impl} fall back on aten: "
                f"{abbreviated_list(fallback_ops, 40)}."
            )
    return Section(f"Coverage on {side.title}", lines, tables.coverage(side), in_markdown=True)


def _cause_sections(side: Side) -> Iterator[Section]:
    findings = (finding for source in side.sources for finding in source.findings)
    rows = [
        (group["cause"], group["impl"], len(group["ops"]), op)
        for group in by_cause(findings)
        for op in group["ops"]
    ]
    if rows:
        table = pd.DataFrame(rows, columns=["cause", "impl", "ops", "op"])
        summary = (
            table.groupby(["cause", "impl", "ops"], sort=False)["op"]
            .agg(list)
            .map(abbreviated_list)
        )
        lines = ["Silent faults come first, and then the causes that affect the most ops."]
        title = f"Faults on {side.title}, by cause"
        yield Section(title, lines, summary.rename("such_as").reset_index(), in_markdown=True)
        yield Section("The ops that each cause affects", table=table.drop(columns="ops"))


def overview(side: Side, csvs: Mapping[str, Path]) -> list[Section]:
    """Return the sections for the vendor's page. `csvs` has the CSV file of each measure."""
    linked_side, sections = vendor.with_links(side), list[Section]()
    if not side.rows("accuracy").empty:
        matrix = tables.verdict_matrix(linked_side)
        fails = matrix.filter(like=link_column("")).ne("").any(axis=1)
        matrix = matrix.loc[fails.sort_values(ascending=False, kind="stable").index]
        lines = ["Failing ops come first. Each op's name leads to its page."]
        sections += [
            _coverage_section(linked_side),
            Section("Accuracy", lines, matrix, links=[csvs["accuracy"]]),
        ]
        sections += _cause_sections(side)
    if not side.rows("latency").empty:
        sections += [
            *vendor.speed_sections(linked_side),
            Section("Each timed case", links=[csvs["latency"]]),
        ]
    if not side.rows("compile").empty:
        sections.append(vendor.compiled_section(linked_side, csvs["compile"]))
    return [_with_op_links(side, section) for section in sections]


def write_op_pages(side: Side, csvs: Mapping[str, Path], folder: Path) -> dict[str, Path]:
    """Write a page for each op to `folder/ops`, and return the page of each anchor on them."""
    (folder / "ops").mkdir(exist_ok=True)
    pages, vendor_page = dict[str, Path](), [csvs["accuracy"].with_name("index.html")]
    for op, rows in side.table[side.table["status"] != "not_provided"].groupby("op"):
        sources = tuple(
            dataclasses.replace(source, findings=tuple(f for f in source.findings if f["op"] == op))
            for source in side.sources
        )
        op_side = dataclasses.replace(side, table=rows, sources=sources)
        linked_side, runs = vendor.with_links(op_side), set(rows["run"])
        origin = [str(source) for source in sources if source.run in runs]
        sections = [Section(side.title, origin, links=vendor_page, anchor=_op_anchor(side, op))]
        if not op_side.rows("accuracy").empty:
            sections.append(vendor.accuracy_section(linked_side, csvs["accuracy"]))
        sections += faults.sections(op_side, vendor_page[0].parent)
        if not op_side.rows("latency").empty:
            sections.append(vendor.timed_section(linked_side, csvs["latency"]))
        # The hash keeps apart names that differ only in letter case, as some file systems do not.
        name = f"{folder_name(op.replace('::', '.'))[:100]}-{anchor(op)[-6:]}.html"
        page = write_page(folder / "ops" / name, op, [], [], sections)
        pages |= {link: page for section in sections for link in section.anchors if link}
    return pages

"""The report of a device with many ops: an overview, and a page for each op."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from . import faults, tables, vendor
from .grid import anchor, link_of
from .groups import by_cause, falls_back, some_of
from .page import Section, write_page
from .tables import Side
from .text import folder_name

_MOST_REASONS = 8


def _anchor(side: Side, op: str) -> str:
    return anchor(side.title, "op", op)


def _leading_to_ops(side: Side, section: Section) -> Section:
    if (table := section.table) is None or "op" not in table:
        return section
    links = {link_of("op"): [_anchor(side, op) for op in table["op"]]}
    return dataclasses.replace(section, table=table.assign(**links))


def _coverage(side: Side) -> Section:
    rows = side.rows("accuracy")
    left = rows["reason"][rows["status"] == "not_checked"].value_counts()
    lines = [f"not checked: {count:,} x {why}" for why, count in left[:_MOST_REASONS].items()]
    used = rows[rows["impl"] != "aten"].drop_duplicates(["impl", "op", "dispatches"])
    for impl, own in used.groupby("impl"):
        pairs = zip(own["op"], own["dispatches"].str.split(), strict=True)
        if lent := sorted({op for op, names in pairs if falls_back(op, names)}):
            lines.append(
                f"In some cases these ops of {impl} fall back on aten: {some_of(lent, 40)}."
            )
    return Section(f"Coverage on {side.title}", lines, tables.coverage(side), in_brief=True)


def _causes(side: Side) -> Iterator[Section]:
    findings = (found for source in side.sources for found in source.findings)
    rows = [
        (c["cause"], c["impl"], len(c["ops"]), op) for c in by_cause(findings) for op in c["ops"]
    ]
    if rows:
        table = pd.DataFrame(rows, columns=["cause", "impl", "ops", "op"])
        summary = table.groupby(["cause", "impl", "ops"], sort=False)["op"].agg(list).map(some_of)
        lines = ["The worst first: silent faults before loud ones, then by the number of ops."]
        title = f"Faults on {side.title}, by cause"
        yield Section(title, lines, summary.rename("such_as").reset_index(), in_brief=True)
        yield Section("Each op of each cause", table=table.drop(columns="ops"))


def overview(side: Side, csvs: Mapping[str, Path]) -> list[Section]:
    shown, found = vendor.linked(side), list[Section]()
    if not side.rows("accuracy").empty:
        matrix = tables.verdict_matrix(shown)
        fails = matrix.filter(like=link_of("")).ne("").any(axis=1)
        matrix = matrix.loc[fails.sort_values(ascending=False, kind="stable").index]
        lines = ["Failing ops come first. Each op's name leads to its page."]
        found += [_coverage(shown), Section("Accuracy", lines, matrix, links=[csvs["accuracy"]])]
        found += _causes(side)
    if not side.rows("latency").empty:
        found += [
            *vendor.speed_sections(shown),
            Section("Each timed case", links=[csvs["latency"]]),
        ]
    if not side.rows("compile").empty:
        found.append(vendor.compiled_section(shown, csvs["compile"]))
    return [_leading_to_ops(side, section) for section in found]


def write_op_pages(side: Side, csvs: Mapping[str, Path], folder: Path) -> dict[str, Path]:
    """The page of each anchor on them. They go in `folder`, beside the vendor's page."""
    (folder / "ops").mkdir(exist_ok=True)
    pages, home = dict[str, Path](), [csvs["accuracy"].with_name("index.html")]
    for op, rows in side.table[side.table["status"] != "not_provided"].groupby("op"):
        sources = tuple(
            dataclasses.replace(source, findings=tuple(f for f in source.findings if f["op"] == op))
            for source in side.sources
        )
        own = dataclasses.replace(side, table=rows, sources=sources)
        shown, runs = vendor.linked(own), set(rows["run"])
        origin = [str(source) for source in sources if source.run in runs]
        parts = [Section(side.title, origin, links=home, anchor=_anchor(side, op))]
        if not own.rows("accuracy").empty:
            parts.append(vendor.accuracy_section(shown, csvs["accuracy"]))
        parts += faults.sections(own, home[0].parent)
        if not own.rows("latency").empty:
            parts.append(vendor.timed_section(shown, csvs["latency"]))
        # Names may differ by letter case alone, which some file systems do not see.
        name = f"{folder_name(op.replace('::', '.'))[:100]}-{anchor(op)[-6:]}.html"
        page = write_page(folder / "ops" / name, op, [], [], parts)
        pages |= {each: page for part in parts for each in part.anchors if each}
    return pages

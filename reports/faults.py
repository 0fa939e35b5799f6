"""A side's faults on the page, and the links that lead to them."""

import itertools
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .grid import ID, anchor, link_of
from .page import Section
from .tables import FAILING, Side, Source
from .text import folder_name
from .verdict import repro_doubt

Targets = Mapping[tuple[str, str, str], str]  # by run, implementation and case


def _anchor(source: Source, finding: Mapping[str, Any]) -> str:
    return anchor(source.run, finding["repro"] or finding["kind"] + finding["case_id"])


def _row_anchor(row: Mapping[str, Any]) -> str:
    return anchor(row["run"], row["impl"], row["measure"], row["case_id"])


def _failing(side: Side) -> list[dict[str, str]]:
    names = ["run", "impl", "measure", "op", "dtype", "case_id", "kind"]
    return side.table.loc[side.table["status"].isin(FAILING), names].to_dict("records")


def targets(side: Side) -> Targets:
    """For each failing case: the finding of its kind and dtype, or else its row."""
    found: dict[tuple[str, ...], str] = {}
    for source in side.sources:
        for finding in sorted(source.findings, key=lambda finding: finding["cases"]):
            kinds = (finding["kind"], *finding["also"])
            for kind, own in itertools.product(kinds, (*finding["dtypes"], finding["case_id"])):
                about = (source.run, finding["impl"], finding["op"], kind, own)
                found[about] = _anchor(source, finding)
    links = {}
    for row in _failing(side):
        keys = (
            (row["run"], row["impl"], row["op"], kind, own)
            for own in (row["case_id"], row["dtype"])
            for kind in row["kind"].split()
        )
        link = next((found[key] for key in keys if key in found), _row_anchor(row))
        links[row["run"], row["impl"], row["case_id"]] = link
    return links


def links_of(side: Side) -> list[str]:
    """For each row of its table; empty where the case does not fail."""
    links, table = targets(side), side.table
    keys = zip(table["run"], table["impl"], table["case_id"], strict=True)
    fails = table["status"].isin(FAILING)
    return [links[key] if is_failing else "" for key, is_failing in zip(keys, fails, strict=True)]


def sections(side: Side, folder: Path) -> Iterator[Section]:
    if findings := sorted(_findings(side, folder), key=lambda found: -found["cases"]):
        yield Section(f"Faults on {side.title}", findings=findings, in_brief=True)
    table = side.marked().table.assign(**{link_of("kind"): links_of(side)})
    if not (failing := table[table["status"].isin(FAILING)]).empty:
        columns = ["impl", "measure", "case_id", "kind", "detail", link_of("kind")]
        shown = failing[columns].assign(**{ID: list(map(_row_anchor, _failing(side)))})
        yield Section(f"Each failing case on {side.title}", table=shown)


def _findings(side: Side, folder: Path) -> Iterator[dict[str, Any]]:
    """Each with a copy of its script, so that the report's folder is whole by itself."""
    for source in side.sources:
        for found in source.findings:
            script = source.folder / "repros" / Path(found["repro"]).name
            copy, files = folder / "repros" / folder_name(f"{source.run}-{script.name}"), []
            for suffix in (".py", ".data"):  # earlier releases kept large inputs beside it
                if (file := script.with_suffix(suffix)).is_file() and not file.is_symlink():
                    copy.parent.mkdir(exist_ok=True)
                    files.append(shutil.copyfile(file, copy.with_suffix(suffix)))
            impl = found["impl"] + " (earlier version)" * source.earlier_version
            shown = {"impl": impl, "files": files, "doubt": repro_doubt(found)}
            yield {**found, **shown, "id": _anchor(source, found)}

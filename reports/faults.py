"""The sections that show the faults of one device or run (a `Side`), and the links to them.

An anchor is the HTML id that a link points to.
"""

import itertools
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .grid import ID, anchor, link_column
from .page import Section
from .severity import counts_line, ranked_findings
from .tables import FAILING, Side
from .text import folder_name
from .verdict import repro_doubt

_MAX_SHOWN_SCRIPT_BYTES = 8000

# The anchor that explains each failing case, by its run, implementation and case id.
FaultAnchors = Mapping[tuple[str, str, str], str]


def _row_anchor(row: Mapping[str, Any]) -> str:
    return anchor(row["run"], row["impl"], row["measure"], row["case_id"])


def _failing_rows(side: Side) -> list[dict[str, str]]:
    names = ["run", "impl", "measure", "op", "dtype", "case_id", "kind"]
    return side.table.loc[side.table["status"].isin(FAILING), names].to_dict("records")


def fault_anchors(side: Side) -> FaultAnchors:
    """Return the anchor that each failing case links to.

    That is the finding for this very case, or else one of its kind and dtype, or else its row in
    the table of failing cases. A finding stands for its own `kind` and for those in its `also`.
    """
    finding_anchors: dict[tuple[str, ...], str] = {}
    # Where findings overlap, the one with the most cases, and then the worst, is last and wins.
    for finding in sorted(ranked_findings(side), key=lambda finding: -finding["cases"])[::-1]:
        origin = (finding["source"].run, finding["stored_impl"], finding["op"])
        kinds = (finding["kind"], *finding["also"])
        dtypes_and_case = (*finding["dtypes"], finding["case_id"])
        for kind, dtype_or_case in itertools.product(kinds, dtypes_and_case):
            finding_anchors[(*origin, kind, dtype_or_case)] = finding["id"]
    links = {}
    for row in _failing_rows(side):
        keys = (
            (row["run"], row["impl"], row["op"], kind, dtype_or_case)
            for dtype_or_case in (row["case_id"], row["dtype"])
            for kind in row["kind"].split()
        )
        link = next(
            (finding_anchors[key] for key in keys if key in finding_anchors), _row_anchor(row)
        )
        links[row["run"], row["impl"], row["case_id"]] = link
    return links


def row_links(side: Side) -> list[str]:
    """Return the anchor for each row of the side's table, or "" where the case does not fail."""
    links, table = fault_anchors(side), side.table
    keys = zip(table["run"], table["impl"], table["case_id"], strict=True)
    fails = table["status"].isin(FAILING)
    return [links[key] if is_failing else "" for key, is_failing in zip(keys, fails, strict=True)]


def sections(side: Side, folder: Path) -> Iterator[Section]:
    """Yield the findings and the table of failing cases, and copy the repro scripts to `folder`."""
    if findings := [_with_script(finding, folder) for finding in ranked_findings(side)]:
        has_failures = any(finding["severity"] != "info" for finding in findings)
        title = f"{'Faults' if has_failures else 'Remarks'} on {side.title}"
        lines = [f"{counts_line(findings)}; the worst come first."] if len(findings) > 1 else []
        yield Section(title, lines, findings=findings, label="Findings", in_markdown=True)
    table = side.with_earlier_versions_named().table.assign(
        **{link_column("kind"): row_links(side)}
    )
    if not (failing := table[table["status"].isin(FAILING)]).empty:
        columns = ["impl", "measure", "case_id", "kind", "detail", link_column("kind")]
        shown = failing[columns].assign(**{ID: list(map(_row_anchor, _failing_rows(side)))})
        yield Section(f"Each failing case on {side.title}", table=shown, label="Failing cases")


def _with_script(finding: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Copy a finding's repro script into the report's `folder`, so that the report stands alone.

    Return the finding with three more keys: `files` (the copies), `script` (the text, if it is
    short) and `doubt` (a warning if the script was not seen to reproduce the fault).
    """
    source = finding["source"]
    script = source.folder / "repros" / Path(finding["repro"]).name
    copy, files = folder / "repros" / folder_name(f"{source.run}-{script.name}"), []
    for suffix in (".py", ".data"):  # Earlier releases kept large inputs in a .data file.
        if (file := script.with_suffix(suffix)).is_file() and not file.is_symlink():
            copy.parent.mkdir(exist_ok=True)
            files.append(shutil.copyfile(file, copy.with_suffix(suffix)))
    is_short = len(files) == 1 and files[0].stat().st_size <= _MAX_SHOWN_SCRIPT_BYTES
    text = files[0].read_text(encoding="utf-8", errors="replace") if is_short else ""
    return {**finding, "files": files, "script": text, "doubt": repro_doubt(finding)}

"""`harness compare`. It needs no torch."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from reports import comparison_report, text
from reports.comparison import compare as line_up
from reports.review import Review
from reports.tables import Side

from ..config import dtype_named, load_settings, names_in
from ..errors import HarnessError
from ..regression import reviews
from ..results.sides import configured_impl, hides_reference_runs, side_named
from ..store import Run, writing_to
from ..vendors.facts import VENDORS
from .reporting import SHOWN_ROWS, described, show_review, warn
from .terminal import print_json, say, show_table


def _review(baseline: Side, target: Side) -> Review | None:
    """The nightly's verdicts, if both sides are of one device."""
    sides = (baseline, target)
    runs = [[Run.open(source.folder) for source in side.sources] for side in sides]
    kinds = {(r.vendor, r.header.device, r.header.evidence) for own in runs for r in own}
    if len(kinds) > 1 or kinds.pop()[2] not in ("measured", "emulated"):
        return None
    if baseline.table.empty or target.table.empty:
        return None
    before, now = (
        (own[-1], side.table["impl"].iloc[0], list(side.table["record"]))
        for own, side in zip(runs, sides, strict=True)
    )
    return reviews.review_of(reviews.pair(before, now), now[0], now[1], baseline.label)


def _rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    return json.loads(table.replace(float("inf"), "inf").to_json(orient="records"))


def compare(
    as_json: bool,
    sides: Sequence[tuple[str, str | None]],
    op: list[str] | None,
    dtype: list[str] | None,
    store: str | None,
    out: Path | None,
) -> int:
    settings = load_settings(store=store)
    folder, warnings = Path(settings.store), list[str]()
    if all(name in VENDORS and not impl for name, impl in sides):
        configured = configured_impl(folder, settings.impl)
        sides = [(name, configured) for name, _ in sides]
    ops = names_in(op)
    baseline, target = (side_named(folder, name, impl, ops, warnings) for name, impl in sides)
    warn(warnings)
    names = [set(side.table["impl"]) for side in (baseline, target)]
    if all(names) and names[0] != names[1] and not any(impl for _, impl in sides):
        raise HarnessError(
            f"the baseline holds {names[0].pop()} and the target {names[1].pop()}; "
            "to pair them, give --baseline-impl and --target-impl"
        )
    if dtypes := [dtype_named(name) for name in names_in(dtype)]:
        baseline, target = (
            dataclasses.replace(side, table=side.table[side.table["dtype"].isin(dtypes)])
            for side in (baseline, target)
        )
    result, review = line_up(baseline, target), _review(baseline, target)
    result.warnings.extend(
        f"The store has runs for {side.label}, so its reference runs do not stand in; "
        "with an empty --store they do."
        for side in (baseline, target)
        if not result.shared and hides_reference_runs(side)
    )
    out = (
        out or folder / "compare" / text.folder_name(f"{baseline.label}-{target.label}")
    ).resolve()
    with writing_to(out):
        page = comparison_report.write_comparison(result, review, out)

    breaks = result.changed("breaks")
    both_timed = result.latency[["baseline_speedup", "target_speedup"]].notna().all(axis=1).any()
    finished = all(source.complete for side in (baseline, target) for source in side.sources)
    status = 0 if finished and (result.shared or both_timed) else 2
    status = (
        1 if (review.failing if review else any(breaks["target_status"] == "fault")) else status
    )
    if as_json:
        origins = {
            role: {"label": side.label, "runs": [_run_of(source) for source in side.sources]}
            for role, side in (("baseline", baseline), ("target", target))
        }
        tables = {"breaks": breaks, "mended": result.changed("mended"), "errors": result.errors}
        tables |= {"latency": result.latency, "one_sided": result.one_sided()}
        facts = {"shared_cases": result.shared, "warnings": result.warnings + warnings}
        facts["reviews"] = [described(review)] if review else []
        listed = {name: _rows(table) for name, table in tables.items()}
        print_json({**origins, **facts, **listed, "report": str(page), "exit_status": status})
        return status

    say("\n".join(comparison_report.opening_lines(result)))
    if review:
        show_review(described(review))
    else:
        say(f"\n{comparison_report.verdict(result)}", "bold red" if status else "bold green")
    for section in comparison_report.sections(result):
        say(f"\n{section.title}", "bold")
        for line in section.lines:
            say(line)
        if section.table is not None:
            shown = section.table.head(SHOWN_ROWS)
            texts = sum(not pd.api.types.is_numeric_dtype(kind) for kind in shown.dtypes)
            show_table(
                [text.title_of(column) for column in shown.columns], text.cells(shown), texts
            )
            if (more := len(section.table) - len(shown)) > 0:
                say(f"and {more} more, on the page")
    say(f"\nreport: {page}", "bold")
    return status


def _run_of(source: Any) -> dict[str, Any]:
    return {name: getattr(source, name) for name in ("run", "device", "evidence", "reference")}

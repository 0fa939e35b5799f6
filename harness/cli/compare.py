"""`harness compare`. It needs no torch, unless it is to make runs."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec.structs import replace

from reports import comparison_report, text
from reports.causes import causes_of
from reports.comparison import Comparison
from reports.comparison import compare as line_up
from reports.review import Review
from reports.tables import Side

from ..devices.vendors.facts import VENDORS
from ..model.errors import HarnessError
from ..model.settings import Settings
from ..project.config import dtype_named, load_settings, names_in, op_named
from ..project.implementations import resolve
from ..runs.regression import reviews
from ..runs.results import compared
from ..runs.results.sides import (
    configured_impl,
    hides_reference_runs,
    names_a_device,
    other_implementations,
    side_named,
)
from ..store.folder import Run, writing_to
from .reporting import SHOWN_ROWS, described, show_review, warn
from .streams import print_json
from .terminal import progress_bars, say, show_table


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
        (
            own[-1],
            side.table["impl"].iloc[0],
            list(side.table["record"][~side.table["earlier_version"]]),
        )
        for own, side in zip(runs, sides, strict=True)
    )
    return reviews.review_of(reviews.pair(before, now), now[0], now[1], baseline.label)


def _rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    return json.loads(table.replace(float("inf"), "inf").to_json(orient="records"))


def _source_of(name: str, impl: str | None) -> str | None:
    return resolve([impl])[0].version().source_hash if impl and name in VENDORS else None


def _run_missing(
    settings: Settings, sides: Sequence[tuple[str, str | None]], any_profile: bool
) -> list[str]:
    from ..runs.stages.missing import make_missing

    plain = replace(settings, against="", ray="", devices="", cases="", shape=(), dim="")

    def make(name: str, impl: str | None, explains: Any) -> list[str]:
        if name not in VENDORS or not impl:
            return []
        with progress_bars() as bars:
            own = replace(plain, vendor=name, impl=(impl,))
            return list(make_missing(own, any_profile, explains, bars))

    # Shrinking is slow, and only what breaks on the target is shown with a repro.
    warnings = make(*sides[0], lambda case_id, kind: False)
    table = side_named(Path(settings.store), *sides[0], (), [], _source_of(*sides[0])).table
    known = {(r["case_id"], f["kind"]) for r in table["record"] for f in r.get("faults", ())}
    return warnings + make(*sides[1], lambda *fault: fault not in known)


def _other_code(result: Comparison, sides: Sequence[tuple[str, str | None]]) -> list[str]:
    """A run that is given by its id or folder is meant as it is, whatever its code."""
    devices = [
        (side, impl)
        for side, (name, impl) in zip((result.baseline, result.target), sides, strict=True)
        if names_a_device(name, side)
    ]
    doubts = [doubt for side, impl in devices for doubt in compared.other_code(side, impl)]
    if not doubts and len(devices) == 2 and sides[0][1] == sides[1][1]:
        return list(compared.other_code_than_each_other(result.baseline, result.target))
    return doubts


def compare(
    as_json: bool,
    sides: Sequence[tuple[str, str | None]],
    run_missing: bool,
    out: Path | None,
    **flags: Any,
) -> int:
    settings, op, dtype = load_settings(**flags), flags["op"], flags["dtype"]
    folder, warnings, unmade = Path(settings.store), list[str](), list[str]()
    if run_missing:
        if len(settings.impl) > 1 and not all(impl for _, impl in sides):
            raise HarnessError("the settings name several implementations: choose with --impl")
        sides = [(n, impl or (settings.impl[0] if n in VENDORS else None)) for n, impl in sides]
        unmade = _run_missing(settings, sides, not flags["profile"])
    elif needless := [name for name in ("profile", "spec", "jobs") if flags[name]]:
        raise HarnessError(f"--{needless[0]} is for the runs that --run-missing makes")
    if all(name in VENDORS and not impl for name, impl in sides):
        configured = configured_impl(folder, settings.impl)
        sides = [(name, configured) for name, _ in sides]
    ops, dtypes = list(map(op_named, names_in(op))), list(map(dtype_named, names_in(dtype)))
    baseline, target = (
        side_named(folder, *side, ops, warnings, _source_of(*side) if run_missing else None, dtypes)
        for side in sides
    )
    warn(warnings)
    names = [set(side.table["impl"]) for side in (baseline, target)]
    if all(names) and names[0] != names[1] and not any(impl for _, impl in sides):
        raise HarnessError(
            f"the baseline holds {names[0].pop()} and the target {names[1].pop()}; "
            "to pair them, give --baseline-impl and --target-impl"
        )
    result, review = line_up(baseline, target), _review(baseline, target)
    result.warnings.extend(unmade)
    result.doubts.extend([*_other_code(result, sides), *compared.missed_on_target(result)])
    chosen = any(impl or name not in VENDORS for name, impl in sides)
    if not chosen and (others := other_implementations(folder)):
        result.warnings.append(
            f"These are the results of ops. The store also has runs of {', '.join(others)}: "
            "choose with --impl."
        )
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

    breaks, causes = result.changed("breaks"), causes_of(result)
    verdict = comparison_report.verdict(result, review)
    status, review = verdict.status, review and dataclasses.replace(review, doubts=verdict.doubts)
    if as_json:
        origins = {
            role: {"label": side.label, "runs": [_run_of(source) for source in side.sources]}
            for role, side in (("baseline", baseline), ("target", target))
        }
        tables = {"breaks": breaks, "mended": result.changed("mended"), "errors": result.errors}
        tables |= {"latency": result.latency, "one_sided": result.one_sided()}
        facts = {"shared_cases": result.shared, "warnings": result.warnings + warnings}
        facts |= {"causes": causes, "verdict": str(verdict)}
        facts["reviews"] = [described(review)] if review else []
        listed = {name: _rows(table) for name, table in tables.items()}
        print_json({**origins, **facts, **listed, "report": str(page), "exit_status": status})
        return status

    for line in comparison_report.reference_lines(result):
        say(line)
    if review:
        show_review(described(review))
    else:
        say(str(verdict), "bold red" if status else "bold green")
    for section in comparison_report.sections(result):
        say(f"\n{section.title}", "bold")
        for line in section.lines:
            say(line)
        if section.table is not None:
            shown = section.table[text.shown_columns(section.table)].head(SHOWN_ROWS)
            texts = sum(not pd.api.types.is_numeric_dtype(kind) for kind in shown.dtypes)
            show_table(
                [text.title_of(column) for column in shown.columns], text.cells(shown), texts
            )
            if (more := len(section.table) - len(shown)) > 0:
                say(f"and {more} more, on the page")
    say(f"\nreport: {page}", "bold")
    return status


def _run_of(source: Any) -> dict[str, Any]:
    names = ("run", "device", "evidence", "reference", "profile")
    return {name: getattr(source, name) for name in names}

"""Standing results as the table that the reports draw."""

import collections
from collections.abc import Sequence
from typing import Any

import msgspec
import pandas as pd

from reports.tables import Side, Source, Subject
from reports.verdict import title_of

from ...devices.vendors.facts import VENDORS
from ...model.case import arguments_text, shape_text
from ...model.faults import Status
from ...model.record import NAMES, NUMBERS, Evidence
from ...store.folder import REFERENCE_RUNS, Run
from .standing import Result, Standing

_CASE_COLUMNS = ("dtype", "shape", "arguments", "layouts", "values", "seed")
_SWITCHES = ["gates", "earlier_version"]
_ORIGIN = ("run", "vendor", "device", "source_hash", "record")
_COLUMNS = [*NAMES, *_CASE_COLUMNS, "kind", "detail", *_ORIGIN, *_SWITCHES]


def _row(result: Result) -> dict[str, Any]:
    run, record = result.run, result.record
    faults = record.get("faults", ())
    details = [f["came"] + (f"; expected: {f['due']}" if f.get("due") else "") for f in faults]
    row = {
        **record,
        "record": record,
        "kind": " ".join(fault["kind"] for fault in faults),
        "detail": " | ".join(filter(None, [*details, record.get("reason")])),
        "flags": " ".join(record.get("flags", ())),
        "dispatches": " ".join(record.get("dispatches", ())),
        "source_hash": run.header.implementations[record["impl"]].source_hash,
        "run": run.header.id,
        "vendor": run.header.vendor,
        "device": run.header.device,
        "gates": result.gates,
        "earlier_version": result.earlier,
    }
    if "shape" in (case := record.get("case", {})):
        arguments = arguments_text(case.get("args", {}).items())
        layouts = "+".join(case.get("layouts", ())) or "contiguous"
        shape = shape_text(case["shape"], case.get("names", ()))
        described = (case["dtype"], shape, arguments, layouts, case["values"], case.get("seed", 0))
        row.update(zip(_CASE_COLUMNS, described, strict=True))
    else:
        row["dtype"] = case.get("dtype", "")
    return row


def _column(name: str, rows: Sequence[dict[str, Any]], is_held: bool) -> pd.Series:
    values = [row.get(name) for row in rows] if is_held else [None] * len(rows)
    if name in NUMBERS or name in _SWITCHES:
        return pd.Series(values, dtype=float if name in NUMBERS else bool)
    return pd.Series(["" if value is None else value for value in values], dtype=object)


def side_of(label: str, standings: Sequence[Standing], warnings: list[str]) -> Side:
    rows, by_run = [], collections.defaultdict(list)
    for result in (result for each in standings for result in each.results):
        is_absent = result.record["status"] == Status.NOT_PROVIDED
        if is_absent and not result.run.settings.lists_if_absent(result.record["op"]):
            continue
        try:
            rows.append(_row(result))
            by_run[result.run.header.started, result.run.id].append(result)
        except (AttributeError, KeyError, TypeError, ValueError):
            warnings.append(f"a damaged case in {result.run.folder} was left out")
    held = set().union(*rows)
    table = pd.DataFrame({name: _column(name, rows, name in held) for name in _COLUMNS})
    sources = tuple(_source(by_run[key]) for key in sorted(by_run))
    vendors = (VENDORS.get(each.newest.vendor) for each in standings)
    missing = {dtype for vendor in vendors if vendor for dtype in vendor.missing_dtypes}
    return Side(label, table, sources, tuple(map(_subject, standings)), tuple(sorted(missing)))


def title_for(impl: str, runs: Sequence[Run]) -> str:
    """Of a verdict that draws on `runs`, oldest first."""
    newest = runs[-1]
    no_card = newest.header.evidence in (Evidence.EMULATED, Evidence.COMPILED)
    device = newest.vendor if no_card else newest.header.device or newest.vendor
    evidence = " and ".join(sorted({run.header.evidence for run in runs}))
    profiles = " and ".join(sorted({run.profile for run in runs} - {""}))
    return title_of(impl, device, evidence, profiles, newest.began)


def _subject(each: Standing) -> Subject:
    runs = {r.run.id: r.run for r in each.results if not r.earlier and r.run is not each.newest}
    title = title_for(each.impl, [*runs.values(), each.newest])
    return Subject(each.impl, title, each.newest.id, tuple(each.doubts))


def _source(results: Sequence[Result]) -> Source:
    run = results[0].run
    header, impls = run.header, {result.record["impl"] for result in results}
    versions = [f"{name} {version}" for name, version in header.versions.items()]
    hashes = {n: own.source_hash or "" for n, own in header.implementations.items() if n in impls}
    is_reference = run.folder.parent == REFERENCE_RUNS
    faults = {
        (result.record["impl"], result.record["op"], fault["kind"])
        for result in results
        for fault in result.record.get("faults", ())
    }
    findings = [msgspec.to_builtins(f) for f in header.findings if (f.impl, f.op, f.kind) in faults]
    given = [
        *(("--impl", i) for i in run.settings.impl),
        *(("--spec", s) for s in run.settings.spec),
    ]
    return Source(
        profile=run.profile,
        flags=tuple(word for pair in given for word in pair),
        run=run.id,
        folder=run.folder,
        started=run.began,
        device=header.device,
        evidence=header.evidence,
        versions=", ".join(versions),
        source_hashes=hashes,
        reference=is_reference,
        earlier_version=all(result.earlier for result in results),
        nightly=header.command == "nightly",
        complete=run.complete,
        notes=header.notes,
        findings=tuple(findings),
    )

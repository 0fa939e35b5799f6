"""Choosing which stored results speak for a vendor or a run, and making a table of them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from reports.tables import Side, Source

from ..config import one_of
from ..errors import HarnessError
from ..implementations import OURS, ROOT, name_of, source_hash
from ..model.case import shape_text
from ..model.faults import NOT_PROVIDED
from ..model.record import COMPILED, EMULATED, IMPORTED, MEASURED, NAMES, NUMBERS
from ..model.settings import Settings
from ..store import REFERENCE_RUNS, Run, find_run, runs_in
from ..vendors.facts import VENDORS

_PREFERENCE = {COMPILED: 0, EMULATED: 1, IMPORTED: 2, MEASURED: 3}
_CASE_COLUMNS = ("dtype", "shape", "arguments", "layouts", "values", "seed")
_NUMBERS = sorted(NUMBERS)
_COLUMNS = [
    *NAMES,
    *_CASE_COLUMNS,
    "kind",
    "detail",
    "run",
    "vendor",
    "device",
    "record",
]

Key = tuple[str, str, str]  # implementation, measure, op


def _key(record: dict[str, Any]) -> Key:
    return record["impl"], record["measure"], record["op"]


def _row(record: dict[str, Any], run: Run) -> dict[str, Any]:
    faults = record.get("faults", ())
    details = [f["came"] + (f"; expected: {f['due']}" if f.get("due") else "") for f in faults]
    row = {
        **record,
        "record": record,
        "kind": " ".join(fault["kind"] for fault in faults),
        "detail": " | ".join(filter(None, [*details, record.get("reason")])),
        "flags": " ".join(record.get("flags", ())),
        "dispatches": " ".join(record.get("dispatches", ())),
        **{"run": run.id, "vendor": run.vendor, "device": run.header.device},
    }
    if "shape" in (case := record.get("case", {})):
        given = case.get("args", {}).items()
        arguments = " ".join(f"{n}={tuple(v) if type(v) is list else v}" for n, v in given)
        layouts = "+".join(case.get("layouts", ())) or "contiguous"
        shape = shape_text(case["shape"], case.get("names", ()))
        described = (case["dtype"], shape, arguments, layouts, case["values"], case.get("seed", 0))
        return {**row, **dict(zip(_CASE_COLUMNS, described, strict=True))}
    return {**row, "dtype": record.get("case", {}).get("dtype", "")}


def _side(label: str, chosen: Sequence[tuple[Run, set[Key] | None]], warnings: list[str]) -> Side:
    rows, sources = [], []
    held = {key for _, keys in chosen for key in keys or ()}

    def is_absent(record: dict[str, Any], keys: set[Key]) -> bool:
        chosen_impl = any(key[0] == record["impl"] for key in keys)
        return record["status"] == NOT_PROVIDED and chosen_impl and _key(record) not in held

    for run, keys in chosen:
        records = [
            record
            for record in run.records(warnings)
            if keys is None or _key(record) in keys or is_absent(record, keys)
        ]
        for record in records:
            try:
                rows.append(_row(record, run))
            except (AttributeError, KeyError, TypeError, ValueError):
                warnings.append(f"a damaged case in {run.folder} was left out")
        sources.append(_source(run, {(record["impl"], record["op"]) for record in records}))
    table = pd.DataFrame(rows, columns=_COLUMNS, dtype=object)
    table[_NUMBERS] = table[_NUMBERS].apply(pd.to_numeric, errors="coerce").astype(float)
    texts = [name for name in _COLUMNS if name not in _NUMBERS]
    table[texts] = table[texts].where(table[texts].notna(), "")
    return Side(label, table, tuple(sources))


def _source(run: Run, held: set[tuple[str, str]]) -> Source:
    header, impls = run.header, {impl for impl, _ in held}
    versions = [f"{name} {version}" for name, version in header.versions.items()]
    hashes = {n: own.source_hash or "" for n, own in header.implementations.items() if n in impls}
    is_reference = run.folder.parent == REFERENCE_RUNS
    findings = [msgspec.to_builtins(f) for f in header.findings if (f.impl, f.op) in held]
    settings = header.settings or Settings()
    given = [*(("--impl", each) for each in settings.impl), *(("--spec", s) for s in settings.spec)]
    return Source(
        profile="" if settings.own_cases else header.profile or "",
        flags=tuple(word for pair in given for word in pair),
        run=run.id,
        folder=run.folder,
        started=header.started[:16].replace("T", " "),
        device=header.device,
        evidence=header.evidence,
        versions=", ".join(versions),
        source_hashes=hashes,
        reference=is_reference,
        stale=is_reference and hashes.get(OURS) != source_hash(ROOT / OURS),
        complete=run.complete,
        notes=header.notes,
        findings=tuple(findings),
    )


def newest(runs: Sequence[Run], impl: str | None, ops: Sequence[str] = ()) -> list[tuple[Run, Any]]:
    """For each implementation, measure and op: the newest complete run of the best evidence."""
    best: dict[Key, Run] = {}
    for run in sorted(runs, key=lambda run: _PREFERENCE.get(run.header.evidence, 0)):
        for name, measures in run.header.ops.items() if run.complete else ():
            for measure, held in measures.items() if impl in (None, name) else ():
                best.update({(name, measure, op): run for op in held if not ops or op in ops})
    chosen = [(run, {key for key, owner in best.items() if owner is run}) for run in runs]
    return [(run, keys) for run, keys in chosen if keys]


def vendor_sides(store: Path, warnings: list[str]) -> list[Side]:
    runs, sides = runs_in(store, warnings), []
    for vendor in sorted({run.vendor for run in runs}):
        own = [run for run in runs if run.vendor == vendor]
        chosen = newest(own, None) or [(own[-1], None)]  # better an unfinished run than nothing
        if not own[-1].complete and chosen[-1][0] is not own[-1]:
            warnings.append(f"run {own[-1].id} is incomplete, so the report leaves it out")
        sides.append(_side(vendor, chosen, warnings))
    return sides


def _ops(by_measure: dict[str, list[str]]) -> set[str]:
    return {op for ops in by_measure.values() for op in ops}


def configured_impl(store: Path, given: Sequence[str]) -> str | None:
    """The one implementation of the user's settings, if the store has results of it."""
    name = name_of(given[0]) if len(given) == 1 else OURS
    held = name != OURS and any(name in run.header.ops for run in runs_in(store, []))
    return name if held else None


def other_implementations(store: Path) -> list[str]:
    held = (name for run in runs_in(store, []) if run.complete for name in run.header.ops)
    return sorted(set(held) - {OURS})


def hides_reference_runs(side: Side) -> bool:
    """Whether it is a vendor whose runs in the store keep shipped ones from standing in."""
    shipped = any(run.vendor == side.label for run in runs_in(REFERENCE_RUNS, []))
    ours = OURS in set(side.table["impl"])
    return shipped and ours and not any(source.reference for source in side.sources)


def is_of_source(run: Run, impl: str, source: str | None) -> bool:
    return (own := run.header.implementations.get(impl)) is not None and own.source_hash == source


def with_reference_runs(own: Sequence[Run], vendor: str, impl: str) -> list[Run]:
    """Compile results give no verdicts, and so stand beside the reference runs."""
    held = any(r.complete and impl in r.header.ops and r.header.evidence != COMPILED for r in own)
    shipped = [] if held else runs_in(REFERENCE_RUNS, [])
    return [*(run for run in shipped if run.vendor == vendor), *own]


def side_named(
    store: Path,
    name: str,
    impl: str | None,
    ops: Sequence[str],
    warnings: list[str],
    source: str | None = None,
) -> Side:
    """A vendor, a run id or a run folder. `impl` None is ours, or a run's only one.

    With a `source` hash, a vendor's runs of other versions are left out.
    """
    direct = name not in VENDORS and (Path(name) / "run.json").is_file()
    stored = [Run.open(Path(name))] if direct else runs_in(store, warnings)
    if impl and not any(impl in run.header.implementations for run in stored):
        impl = name_of(impl)  # it was given as a path
    if name in VENDORS or any(run.vendor == name for run in stored):
        impl = impl or OURS
        own = [run for run in stored if run.vendor == name]
        own = [run for run in own if not source or is_of_source(run, impl, source)]
        every = [*stored, *runs_in(REFERENCE_RUNS, warnings)]
        known = {op for run in every for held in run.header.ops.values() for op in _ops(held)}
        for op in ops:
            one_of("results for the op", op, sorted(known))
        if chosen := newest(with_reference_runs(own, name, impl), impl, ops):
            return _side(name, chosen, warnings)
        others = sorted({other for run in own if run.complete for other in run.header.ops} - {impl})
        advice = "add --run-missing to make it"
        if others:
            advice = f"it has {', '.join(others)}: choose with --impl, or {advice}"
        about = f" for {', '.join(ops)}" if ops else ""
        raise HarnessError(f"{store} has no complete run of {impl} on {name}{about}; {advice}")

    run = find_run(store, name)
    if run is None:
        raise HarnessError(
            f"{name!r} is no vendor ({', '.join(sorted(VENDORS))}), run id or run folder"
        )
    names = list(run.header.implementations)
    impl = impl or (names[0] if len(names) == 1 else OURS)
    if impl not in names:
        raise HarnessError(f"run {run.id} holds {', '.join(names)}, not {impl}: choose with --impl")
    side = _side(run.id, [(run, None)], warnings)
    wanted = (side.table["impl"] == impl) & side.table["op"].isin(ops or side.table["op"])
    return dataclasses.replace(side, table=side.table[wanted])

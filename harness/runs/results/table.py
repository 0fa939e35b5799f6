"""Current results as the table that the reports draw. Records become plain values here.

A *side* is the table of one vendor, device or run, such as either half of a comparison. Its
*sources* are the runs that its rows come from.
"""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import pandas as pd

from reports.groups import falls_back
from reports.tables import LARGE, STRIDED, UNUSUAL, Side, SideImplementation, Source
from reports.verdict import title_of

from ...devices.vendors.facts import VENDORS
from ...model.case import ATEN, arguments_text, shape_text
from ...model.faults import Fault, Status
from ...model.groups import LARGEST_TILE, SPECIAL_VALUES, TILE
from ...model.record import FIELDS, NUMERIC_FIELDS, Record
from ...project.implementations import BASE, COMPILED_ATEN, EAGER_ATEN
from ...store.folder import REFERENCE_RUNS, Run
from .current import CurrentResults, StoredResult, had_no_device
from .invariants import invariant_results

_CASE_COLUMNS = ("dtype", "shape", "arguments", "layouts", "values", "seed")
_BOOLEAN_COLUMNS = ("gates", "earlier_version", "fell_back")
_ENUM_COLUMNS = ("measure", "evidence", "status", "obstacle", "limit")
# The columns that `_derived_cells` fills. Every other column is a field of the record.
_DERIVED_COLUMNS = (
    *("flags", "dispatches", *_CASE_COLUMNS, "kind", "detail", "sorts", "kernels", "invariant"),
    *("run", "vendor", "device", "source_hash", "record", "source_record", *_BOOLEAN_COLUMNS),
)


def records_in(rows: pd.DataFrame) -> list[Record]:
    """Return the records behind some rows of a side's table."""
    return list(rows["source_record"])


def _plain_fault(fault: Fault) -> dict[str, Any]:
    return {**msgspec.to_builtins(fault), "class": fault.kind.fault_class.value}


def _input_labels(case: Mapping[str, Any]) -> frozenset[str]:
    """Return the labels of a stored case's input, such as large, strided or "NaN in the input"."""
    size = max(case.get("shape", ()), default=0)
    return _cached_labels(
        size > TILE, size > LARGEST_TILE, bool(case.get("layouts")), case.get("values", "")
    )


@functools.cache
def _cached_labels(
    is_large: bool, is_very_large: bool, is_strided: bool, values: str
) -> frozenset[str]:
    """Return the labels for `_input_labels`. `values` names the case's input distribution."""
    distribution = values.rpartition(":")[2]
    special = [each.name for each in SPECIAL_VALUES if distribution in each.distributions]
    # The distribution "ends" gives integers their lowest and highest valid values.
    others = {LARGE: is_large, STRIDED: is_strided, UNUSUAL: special or distribution == "ends"}
    others[f"sizes above {LARGEST_TILE:,}"] = is_very_large
    return frozenset([*special, *(sort for sort, holds in others.items() if holds)])


def _fallbacks(records: Sequence[Record]) -> Iterator[bool]:
    """Yield whether PyTorch did the work of each record's call, in place of the implementation.

    That is so if the call ran no kernel of its own (`own_kernel`), or if the aten ops that it
    called (`dispatches`) include the one that it implements. A library that never runs a kernel
    composes aten's ops from others by design, so only the second test applies to it.

    Gradient cases, and PyTorch's own implementations (eager and compiled), never count.
    """
    with_kernels = {record.impl for record in records if record.own_kernel}
    for record in records:
        if record.impl.removesuffix(BASE) in (EAGER_ATEN, COMPILED_ATEN) or record.is_gradient:
            yield False
        else:
            needs_kernel = record.impl in with_kernels or not record.op.startswith(ATEN)
            has_no_kernel = needs_kernel and record.own_kernel is False
            yield has_no_kernel or bool(
                record.dispatches and falls_back(record.op, record.dispatches)
            )


def _derived_cells(result: StoredResult) -> dict[str, Any]:
    """Return the table cells that are computed from a record and its run's header."""
    header, record = result.run.header, result.record
    row = {
        "record": {"faults": list(map(_plain_fault, record.faults))},  # all that the reports read
        "source_record": record,
        "kind": " ".join(fault.kind for fault in record.faults),
        "detail": " | ".join(filter(None, [*map(str, record.faults), record.reason])),
        "flags": " ".join(record.flags),
        "dispatches": " ".join(record.dispatches),
        "kernels": msgspec.to_builtins(record.kernels),
        "source_hash": header.implementations[record.impl].source_hash,
        "run": header.id,
        "vendor": header.vendor,
        "device": header.device,
        "gates": result.gates,
        "earlier_version": result.earlier_version,
        "dtype": record.dtype,
        "invariant": record.invariant,
        "sorts": _input_labels(record.case or {}),  # the sorts of input, by which reports group
    }
    if (case := record.case) and "shape" in case:
        row["dtype"] = case["dtype"]
        row["shape"] = shape_text(case["shape"], case.get("names", ()))
        row["arguments"] = arguments_text(case.get("args", {}).items())
        row["layouts"] = "+".join(case.get("layouts", ())) or "contiguous"
        row["values"] = case["values"]
        row["seed"] = case.get("seed", 0)
    return row


def _column(name: str, values: Sequence[Any]) -> pd.Series:
    """Return a column with the dtype that its name calls for. In text, None becomes ""."""
    if name in NUMERIC_FIELDS:
        return pd.Series(values, dtype=float)
    if name in _BOOLEAN_COLUMNS:
        return pd.Series(values, dtype=bool)
    if name in _ENUM_COLUMNS:
        values = msgspec.to_builtins(values)
    return pd.Series(["" if value is None else value for value in values], dtype=object)


def side_of(label: str, parts: Sequence[CurrentResults], warnings: list[str]) -> Side:
    """Return the results of one or more implementations as one side of a report or comparison."""
    rows, by_run = [], collections.defaultdict(list)
    for result in (result for part in parts for result in part.results):
        run, record = result.run, result.record
        # A user who gave `--spec` and no `--op` is not told of the built-in ops that are missing.
        if record.status == Status.NOT_PROVIDED and not run.settings.lists_if_absent(record.op):
            continue
        try:
            rows.append(_derived_cells(result))
            by_run[run.header.started, run.id].append(result)
        except (AttributeError, KeyError, TypeError, ValueError):
            warnings.append(f"a damaged case in {run.folder} was left out")
    records = [row["source_record"] for row in rows]
    for row, fell_back in zip(rows, _fallbacks(records), strict=True):
        row["fell_back"] = fell_back
    columns = {name: _column(name, list(map(attrgetter(name), records))) for name in FIELDS}
    columns |= {name: _column(name, [row.get(name) for row in rows]) for name in _DERIVED_COLUMNS}
    sources = tuple(_source(by_run[key]) for key in sorted(by_run))
    vendors = (VENDORS.get(part.newest.vendor) for part in parts)
    missing_dtypes = {dtype for vendor in vendors if vendor for dtype in vendor.missing_dtypes}
    implementations = tuple(map(_side_implementation, parts))
    current = (row["source_record"] for row in rows if not row["earlier_version"])
    invariants = tuple(msgspec.to_builtins(list(invariant_results(current))))
    table = pd.DataFrame(columns)
    return Side(label, table, sources, implementations, tuple(sorted(missing_dtypes)), invariants)


def title_for(impl: str, runs: Sequence[Run]) -> str:
    """Return the title of a verdict that rests on `runs`, which come oldest first."""
    newest = runs[-1]
    device = newest.vendor if had_no_device(newest) else newest.header.device or newest.vendor
    evidence = " and ".join(sorted({run.header.evidence for run in runs}))
    profiles = " and ".join(sorted({run.profile for run in runs} - {""}))
    return title_of(impl, device, evidence, profiles, newest.began)


def _side_implementation(current: CurrentResults) -> SideImplementation:
    """Describe one implementation for the reports, with any reasons why it is inconclusive."""
    older_runs = {
        result.run.id: result.run
        for result in current.results
        if not result.earlier_version and result.run is not current.newest
    }
    title = title_for(current.impl, [*older_runs.values(), current.newest])
    # In a run with `--against`, only the end of its name marks the older version.
    is_base = current.impl.endswith(BASE)
    return SideImplementation(
        current.impl, title, current.newest.id, tuple(current.doubts), is_base
    )


def _source(results: Sequence[StoredResult]) -> Source:
    """Describe the run that all of `results` come from, with its reports of the bugs in them."""
    run = results[0].run
    header, records = run.header, [result.record for result in results]
    impls = {record.impl for record in records}
    faults = {(r.impl, r.op, fault.kind) for r in records for fault in r.faults}
    findings = tuple(f for f in header.findings if (f.impl, f.op, f.kind) in faults)
    flags = [word for impl in run.settings.impl for word in ("--impl", impl)]
    flags += [word for spec in run.settings.spec for word in ("--spec", spec)]
    return Source(
        profile=run.profile,
        flags=tuple(flags),
        run=run.id,
        folder=run.folder,
        started=run.began,
        device=header.device,
        evidence=header.evidence,
        versions=", ".join(f"{name} {version}" for name, version in header.versions.items()),
        source_hashes={
            impl: version.source_hash or ""
            for impl, version in header.implementations.items()
            if impl in impls
        },
        reference=run.folder.parent == REFERENCE_RUNS,
        earlier_version=all(result.earlier_version for result in results),
        nightly=header.command == "nightly",
        complete=run.complete,
        notes=header.notes,
        findings=tuple(
            {**msgspec.to_builtins(f), "sorts": _input_labels(f.case)} for f in findings
        ),
        left_out={impl: ops for impl, ops in (header.left_out or {}).items() if impl in impls},
    )

"""Choosing the stored results that represent a vendor, a device or a run: a side of a report.

A *side* is one table of results, such as either half of a comparison. A run's *evidence* says how
its results were obtained: measured on the device, which is the strongest, imported from another
tool, or else emulated or only compiled. *Reference runs* are those that ship with the harness.
"""

import collections
import dataclasses
import fnmatch
import functools
from collections.abc import Sequence
from pathlib import Path

from reports.tables import Side

from ...devices.vendors.facts import VENDORS
from ...model.errors import HarnessError
from ...model.faults import Status
from ...model.record import Evidence
from ...model.settings import DEFAULT_IMPL, Settings
from ...project.config import one_of
from ...project.implementations import name_of
from ...store.folder import REFERENCE_RUNS, Run, calls_of, find_run, runs_in
from .current import CurrentResults, current_results, device_key, results_of_run
from .table import side_of

_EVIDENCE_STRENGTH: dict[str, int] = {Evidence.MEASURED: 2, Evidence.IMPORTED: 1}  # all else is 0


def _compiled_nothing(run: Run) -> bool:
    """Return whether it is a finished `harness compile` of code that launches no kernel."""
    header = run.header
    return header.evidence == Evidence.COMPILED and header.records is not None and not header.ops


def _group_by_device(runs: Sequence[Run]) -> list[list[Run]]:
    """Return each device's runs. The strongest evidence comes first, then the newest device."""
    groups: dict[object, list[Run]] = collections.defaultdict(list)
    for run in reversed(runs):
        if not _compiled_nothing(run):
            groups[device_key(run)].insert(0, run)
    return sorted(
        groups.values(), key=lambda group: -_EVIDENCE_STRENGTH.get(group[0].header.evidence, 0)
    )


def _runs_with(runs: Sequence[Run], impl: str) -> list[Run]:
    return [run for run in runs if impl in run.header.implementations]


def vendor_sides(store: Path, warnings: list[str]) -> list[Side]:
    """Return a side for each device in the store, labelled with its vendor's name."""
    sides = []
    for runs in _group_by_device(runs_in(store, warnings)):
        impls = sorted({impl for run in runs for impl in run.header.implementations})
        parts = [current_results(_runs_with(runs, impl), impl, warnings) for impl in impls]
        sides.append(side_of(runs[0].vendor, parts, warnings))
    return sorted(sides, key=lambda side: side.label)


def configured_impl(store: Path, configured: Sequence[str]) -> str | None:
    """Return the one implementation that the settings name, if the store has results of it.

    Return None if they name several, or the default one.
    """
    if len(configured) != 1 or (name := name_of(configured[0])) == DEFAULT_IMPL:
        return None
    return name if any(name in run.header.ops for run in runs_in(store, [])) else None


def other_implementations(store: Path) -> list[str]:
    """Return the implementations in the store's complete runs, apart from the default one."""
    stored = {name for run in runs_in(store, []) if run.complete for name in run.header.ops}
    return sorted(stored - {DEFAULT_IMPL})


def hides_reference_runs(side: Side) -> bool:
    """Return whether the side's runs in the store are used in place of shipped reference runs."""
    is_shipped = any(
        run.vendor == side.label and not set(side.table["impl"]).isdisjoint(run.header.ops)
        for run in runs_in(REFERENCE_RUNS, [])
    )
    return is_shipped and not any(source.reference for source in side.sources)


def names_a_device(name: str, side: Side) -> bool:
    """Return whether the side was asked for as a vendor or a GPU, and not as one run."""
    return name in VENDORS or any(name == source.device for source in side.sources)


def has_source_hash(run: Run, impl: str, source_hash: str | None) -> bool:
    version = run.header.implementations.get(impl)
    return version is not None and version.source_hash == source_hash


def with_reference_runs(stored: Sequence[Run], vendor: str, impl: str) -> list[Run]:
    """Return `stored`, preceded by the vendor's reference runs.

    Those are left out if a stored run did more than compile `impl`.
    """
    if any(run.header.evidence != Evidence.COMPILED for run in _runs_with(stored, impl)):
        return list(stored)
    return [*(run for run in runs_in(REFERENCE_RUNS, []) if run.vendor == vendor), *stored]


def _select(current: CurrentResults, ops: Sequence[str], dtypes: Sequence[str]) -> CurrentResults:
    """Keep the results of these ops and dtypes. An empty list keeps all."""
    chooses = functools.cache(Settings(op=tuple(ops)).chooses)
    results = [
        result
        for result in current.results
        if not ops or chooses(result.record.op)
        if not dtypes or result.record.dtype in ("", *dtypes)
    ]
    return dataclasses.replace(current, results=results)


def _best_evidence(
    runs: Sequence[Run], impl: str, ops: Sequence[str], dtypes: Sequence[str], warnings: list[str]
) -> list[CurrentResults]:
    """Return the results of the device with the strongest evidence, and then of weaker ones.

    Weaker evidence only adds what the stronger lacks, such as an op's accuracy or its latency. Of
    several devices with the same evidence, only the newest is used.
    """
    parts: list[CurrentResults] = []
    covered: set[tuple[str, str]] = set()
    for group in _group_by_device(_runs_with(runs, impl)):
        header = group[-1].header
        if parts and header.evidence == parts[-1].newest.header.evidence:
            warnings.append(
                f"{header.vendor} stands for {parts[-1].newest.header.device}, its newest device. "
                f"For {header.device}, give that name in its place"
            )
            continue
        current = _select(current_results(group, impl, warnings), ops, dtypes)
        added = [r for r in current.results if (r.record.measure, r.record.op) not in covered]
        if parts and not added and any(result.gates for result in current.results):
            warnings.append(f"the {header.evidence} run {header.id} has faults, and is left out")
        if provided := [r.record for r in added if r.record.status != Status.NOT_PROVIDED]:
            covered |= {(record.measure, record.op) for record in provided}
            parts.append(dataclasses.replace(current, results=added))
    return parts


def _require_results(ops: Sequence[str], runs: Sequence[Run]) -> None:
    """Raise HarnessError, with a suggestion, if a pattern in `ops` matches no op of any run."""
    # `header.ops` lists a run's ops by implementation and then by measure.
    by_measure = (measures for run in runs for measures in run.header.ops.values())
    known = sorted({op for measures in by_measure for names in measures.values() for op in names})
    for op in ops:
        if not fnmatch.filter(known, op):
            one_of("results for the op", op, known)


def side_named(
    store: Path,
    name: str,
    impl: str | None,
    ops: Sequence[str],
    warnings: list[str],
    source_hash: str | None = None,
    dtypes: Sequence[str] = (),
    captured: Path | None = None,
) -> Side:
    """Return the side of a comparison that the user has named.

    Parameters:
        name: A vendor, a device's name, a run id or a run folder.
        impl: The implementation. None means a run's only one, or else the default one.
        ops, dtypes: Keep only these, if any are given.
        source_hash: Leave out a vendor's or device's runs of any other version.
        captured: Keep only a vendor's or device's runs of the program calls in this folder.
    """
    is_folder = name not in VENDORS and (Path(name) / "run.json").is_file()
    stored = [Run.open(Path(name))] if is_folder else runs_in(store, warnings)
    if impl and not _runs_with(stored, impl):
        impl = name_of(impl)  # it was given as a path
    matching = [run for run in stored if name in (run.vendor, run.header.device)]
    if name in VENDORS or matching:
        impl = impl or DEFAULT_IMPL
        if captured:
            matching = [run for run in matching if calls_of(store, run) == captured]
        if source_hash:
            matching = [run for run in matching if has_source_hash(run, impl, source_hash)]
        _require_results(ops, [*stored, *runs_in(REFERENCE_RUNS, warnings)])
        runs = matching if captured else with_reference_runs(matching, name, impl)
        if parts := _best_evidence(runs, impl, ops, dtypes, warnings):
            return side_of(name, parts, warnings)
        others = {other for run in matching if run.complete for other in run.header.ops} - {impl}
        advice = "add --run-missing to make it"
        if others:
            advice = f"it has {', '.join(sorted(others))}: choose with --impl, or {advice}"
        about = f" for {', '.join([*ops, *dtypes])}" if ops or dtypes else ""
        about += " with the program's calls" if captured else ""
        raise HarnessError(f"{store} has no complete run of {impl} on {name}{about}; {advice}")

    run = find_run(store, name)
    if run is None:
        raise HarnessError(
            f"{name!r} is no vendor ({', '.join(sorted(VENDORS))}), device, run id or run folder"
        )
    names = list(run.header.implementations)
    impl = impl or (names[0] if len(names) == 1 else DEFAULT_IMPL)
    if impl not in names:
        raise HarnessError(f"run {run.id} holds {', '.join(names)}, not {impl}: choose with --impl")
    return side_of(run.id, [_select(results_of_run(run, impl, warnings), ops, dtypes)], warnings)

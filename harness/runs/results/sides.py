"""Choosing which stored results speak for a vendor or a run."""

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
from ...model.record import Evidence, dtype_of
from ...model.settings import Settings
from ...project.config import one_of
from ...project.implementations import OURS, name_of
from ...store.folder import REFERENCE_RUNS, Run, find_run, runs_in
from .standing import Standing, of_run, place_of, standing
from .table import side_of

_PREFERENCE: dict[str, int] = {
    Evidence.COMPILED: 0,
    Evidence.EMULATED: 0,
    Evidence.IMPORTED: 1,
    Evidence.MEASURED: 2,
}


def _compiled_nothing(run: Run) -> bool:
    """It ended, and what it was given launches no kernel."""
    header = run.header
    return header.evidence == Evidence.COMPILED and header.records is not None and not header.ops


def _by_place(runs: Sequence[Run]) -> list[list[Run]]:
    """The best evidence first, and of that the newest."""
    places: dict[object, list[Run]] = collections.defaultdict(list)
    for run in (run for run in reversed(runs) if not _compiled_nothing(run)):
        places[place_of(run)].insert(0, run)
    return sorted(places.values(), key=lambda own: -_PREFERENCE.get(own[0].header.evidence, 0))


def _holding(runs: Sequence[Run], impl: str) -> list[Run]:
    return [run for run in runs if impl in run.header.implementations]


def vendor_sides(store: Path, warnings: list[str]) -> list[Side]:
    """One for each device of each vendor, under the vendor's name."""
    sides = []
    for runs in _by_place(runs_in(store, warnings)):
        impls = sorted({impl for run in runs for impl in run.header.implementations})
        standings = [standing(_holding(runs, impl), impl, warnings) for impl in impls]
        sides.append(side_of(runs[0].vendor, standings, warnings))
    return sorted(sides, key=lambda side: side.label)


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


def names_a_device(name: str, side: Side) -> bool:
    """Return whether the side was asked for as a vendor or a GPU, and not as one run."""
    return name in VENDORS or any(name == source.device for source in side.sources)


def is_of_source(run: Run, impl: str, source: str | None) -> bool:
    return (own := run.header.implementations.get(impl)) is not None and own.source_hash == source


def with_reference_runs(own: Sequence[Run], vendor: str, impl: str) -> list[Run]:
    """Compile results give no verdicts, and so stand beside the reference runs."""
    held = any(run.header.evidence != Evidence.COMPILED for run in _holding(own, impl))
    shipped = [] if held else runs_in(REFERENCE_RUNS, [])
    return [*(run for run in shipped if run.vendor == vendor), *own]


def _chosen(whole: Standing, ops: Sequence[str], dtypes: Sequence[str]) -> Standing:
    chooses = functools.cache(Settings(op=tuple(ops)).chooses)
    results = [
        result
        for result in whole.results
        if not ops or chooses(result.record["op"])
        if not dtypes or dtype_of(result.record) in ("", *dtypes)
    ]
    return dataclasses.replace(whole, results=results)


def _best_evidence(
    runs: Sequence[Run], impl: str, ops: Sequence[str], dtypes: Sequence[str], warnings: list[str]
) -> list[Standing]:
    """Of one card, and of lesser evidence for each measure and op that the card has not run."""
    chosen, taken = list[Standing](), set[tuple[str, str]]()
    for own in _by_place(_holding(runs, impl)):
        header = own[-1].header
        if chosen and header.evidence == chosen[-1].newest.header.evidence:
            warnings.append(
                f"{header.vendor} stands for {chosen[-1].newest.header.device}, its newest card. "
                f"For {header.device}, give that name in its place"
            )
            continue
        whole = _chosen(standing(own, impl, warnings), ops, dtypes)
        rest = [r for r in whole.results if (r.record["measure"], r.record["op"]) not in taken]
        if not rest and chosen and any(result.gates for result in whole.results):
            warnings.append(f"the {header.evidence} run {header.id} has faults, and is left out")
        provided = [r.record for r in rest if r.record["status"] != Status.NOT_PROVIDED]
        taken |= {(record["measure"], record["op"]) for record in provided}
        chosen += [dataclasses.replace(whole, results=rest)] if provided else []
    return chosen


def side_named(
    store: Path,
    name: str,
    impl: str | None,
    ops: Sequence[str],
    warnings: list[str],
    source: str | None = None,
    dtypes: Sequence[str] = (),
) -> Side:
    """A vendor, a card's name, a run id or a run folder. `impl` None is ours, or a run's only one.

    With a `source` hash, a vendor's runs of other versions are left out.
    """
    direct = name not in VENDORS and (Path(name) / "run.json").is_file()
    stored = [Run.open(Path(name))] if direct else runs_in(store, warnings)
    if impl and not _holding(stored, impl):
        impl = name_of(impl)  # it was given as a path
    own = [run for run in stored if name in (run.vendor, run.header.device)]
    if name in VENDORS or own:
        impl = impl or OURS
        own = [run for run in own if not source or is_of_source(run, impl, source)]
        every = [*stored, *runs_in(REFERENCE_RUNS, warnings)]
        held = (held for run in every for held in run.header.ops.values())
        known = sorted({op for measures in held for each in measures.values() for op in each})
        for op in (op for op in ops if not fnmatch.filter(known, op)):
            one_of("results for the op", op, known)
        runs = with_reference_runs(own, name, impl)
        if chosen := _best_evidence(runs, impl, ops, dtypes, warnings):
            return side_of(name, chosen, warnings)
        others = sorted({other for run in own if run.complete for other in run.header.ops} - {impl})
        advice = "add --run-missing to make it"
        if others:
            advice = f"it has {', '.join(others)}: choose with --impl, or {advice}"
        about = f" for {', '.join([*ops, *dtypes])}" if ops or dtypes else ""
        raise HarnessError(f"{store} has no complete run of {impl} on {name}{about}; {advice}")

    run = find_run(store, name)
    if run is None:
        raise HarnessError(
            f"{name!r} is no vendor ({', '.join(sorted(VENDORS))}), card, run id or run folder"
        )
    names = list(run.header.implementations)
    impl = impl or (names[0] if len(names) == 1 else OURS)
    if impl not in names:
        raise HarnessError(f"run {run.id} holds {', '.join(names)}, not {impl}: choose with --impl")
    return side_of(run.id, [_chosen(of_run(run, impl, warnings), ops, dtypes)], warnings)

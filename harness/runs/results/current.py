"""Which of an implementation's stored results are current, on one device.

For the newest version of the code, that is the newest result of each case. A result of an earlier
version stays, marked as such, until a later run has covered its op and dtype.

A result *gates* if it makes the command fail. A record's *measure* is what it is about, such as
accuracy or latency. A *profile* is a standard set of cases, as opposed to the user's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reports.verdict import counted

from ...model.faults import Status
from ...model.record import Evidence, Record
from ...store.folder import Run
from .verdict import doubts_about

_NO_VERDICT = (Status.ERROR, Status.NOT_CHECKED)


class StoredResult(NamedTuple):
    run: Run
    record: Record
    gates: bool
    earlier_version: bool = False


@dataclass(frozen=True)
class CurrentResults:
    """The current results of one implementation, which may come from several runs."""

    impl: str
    newest: Run
    results: Sequence[StoredResult]
    damage: Sequence[str] = ()  # why parts of the newest run could not be read

    @property
    def doubts(self) -> list[str]:
        """Why the results cannot be a pass, even if none of them gates."""
        records = [result.record for result in self.results if not result.earlier_version]
        doubts = doubts_about(self.newest, records, self.damage)
        fail_on = self.newest.settings.fail_on
        if old := [r for r in self.results if r.earlier_version and r.record.gates(fail_on)]:
            doubts.append(
                f"{counted(len(old), 'case')} failed in an earlier version of the code, and no "
                f"run has judged them since; `--cases {old[0].run.id}` does"
            )
        return doubts


def had_no_device(run: Run) -> bool:
    return run.header.evidence in (Evidence.EMULATED, Evidence.COMPILED)


def device_key(run: Run) -> tuple[str, str, str]:
    """Return a key that runs of one device share. A vendor's runs with no device share one too."""
    if had_no_device(run):
        return run.vendor, "", ""
    return run.vendor, run.header.device, run.header.evidence


def results_of_run(run: Run, impl: str, warnings: list[str]) -> CurrentResults:
    """Return the results of one run alone.

    Here and in `current_results`, any damage to a run's files is described in `warnings` too.
    """
    records, damage = run.read(warnings)
    fail_on = run.settings.fail_on
    results = [StoredResult(run, r, r.gates(fail_on)) for r in records if r.impl == impl]
    return CurrentResults(impl, run, results, damage)


def current_results(runs: Sequence[Run], impl: str, warnings: list[str]) -> CurrentResults:
    """Merge `runs`, which hold `impl`, have one `device_key`, and come oldest first.

    Each case keeps its newest result, unless `_keeps_older` says otherwise. A record that an op is
    not provided is dropped if the op also has results.
    """
    newest, newest_damage = runs[-1], list[str]()
    fail_on = newest.settings.fail_on
    by_case: dict[tuple[str, ...], StoredResult] = {}
    later_runs: list[Run] = []  # those that are complete and undamaged
    for run in reversed(runs):
        later_versions = [later for later in later_runs if not _is_same_version(later, run, impl)]
        # Both tests read only headers, which spares reading a year of nightly runs.
        if _is_outdated(run, impl, later_versions):
            continue
        if any(_is_repeated_by(run, later, impl) for later in later_runs):
            continue
        records, damage = run.read(warnings)
        if run is newest:
            newest_damage = damage
        earlier_version = not _is_same_version(newest, run, impl)
        for record in records:
            if record.impl != impl or any(
                _covers(later, run, impl, record.measure, record.op, record.dtype)
                for later in later_versions
            ):
                continue
            gates = not earlier_version and record.gates(fail_on)
            result = StoredResult(run, record, gates, earlier_version)
            key = (record.measure, record.op, record.case_id, record.kernel, record.architecture)
            if key not in by_case or _keeps_older(result, by_case[key]):
                by_case[key] = result
        if run.complete and not damage:
            later_runs.append(run)
    provided = {key[:2] for key, r in by_case.items() if r.record.status != Status.NOT_PROVIDED}
    results = [
        result
        for key, result in by_case.items()
        if result.record.status != Status.NOT_PROVIDED or key[:2] not in provided
    ]
    return CurrentResults(impl, newest, results, newest_damage)


def _keeps_older(older: StoredResult, newer: StoredResult) -> bool:
    """Return whether the older result of a case is kept in place of the newer.

    That needs both to be current, or both outdated, and the older to have a verdict. It is then
    kept if the newer has no verdict, or if the newer is no fault and only the older's run finished.
    """
    if older.record.status in _NO_VERDICT or older.earlier_version != newer.earlier_version:
        return False
    if newer.record.status in _NO_VERDICT:
        return True
    return older.run.complete and not newer.run.complete and newer.record.status != Status.FAULT


def _is_same_version(one: Run, other: Run, impl: str) -> bool:
    """Return whether two runs had the same source of `impl`, specs and function names."""
    hashes = {run.header.implementations[impl].source_hash for run in (one, other)}
    specs = set(one.settings.spec) & set(other.settings.spec)
    same_specs = all(one.header.files.get(n) == other.header.files.get(n) for n in specs)
    return len(hashes) == 1 and same_specs and one.settings.names == other.settings.names


def _covers(later: Run, run: Run, impl: str, measure: str, op: str, dtype: str | None) -> bool:
    """Return whether `later` replaces what `run` found for this measure, op and dtype.

    It does if it ran a profile's cases for them, or if its settings chose the op and the code no
    longer had it. A `dtype` of None means every dtype.
    """
    settings, ops = later.settings, later.header.ops.get(impl, {}).get(measure, ())
    if not ops or later.has_users_cases or (settings.dtype and dtype not in settings.dtype):
        return False
    if op in ops:
        return True
    has_its_specs = set(run.settings.spec) <= set(settings.spec)
    return later.header.settings is not None and settings.chooses(op) and has_its_specs


def _measured_ops(run: Run, impl: str) -> set[tuple[str, str]]:
    """Return each pair of a measure and an op for which the run has records of `impl`."""
    return {(measure, op) for measure, ops in run.header.ops.get(impl, {}).items() for op in ops}


def _is_outdated(run: Run, impl: str, later_versions: Sequence[Run]) -> bool:
    """Return whether runs of later versions cover everything in `run`, in every dtype."""
    return run.complete and all(
        any(_covers(later, run, impl, measure, op, None) for later in later_versions)
        for measure, op in _measured_ops(run, impl)
    )


def _is_repeated_by(run: Run, later: Run, impl: str) -> bool:
    """Return whether `run` found no bug, and `later` ran the same cases again."""
    return (
        run.complete
        and not run.header.findings
        and later.header.settings is not None
        and later.header.settings == run.header.settings
        and later.header.files == run.header.files
        and _measured_ops(run, impl) <= _measured_ops(later, impl)
    )

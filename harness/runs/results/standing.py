"""Which of an implementation's stored results stand, on one device.

For the newest version of the code, that is the newest result of each case. A result of an earlier
version stays, marked, until a later run has covered its op and dtype.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reports.verdict import counted

from ...model.faults import Status
from ...model.record import Evidence, Seen, dtype_of
from ...store.folder import Run
from .coverage import gates
from .verdict import doubts_about


class Result(NamedTuple):
    run: Run
    record: Seen
    gates: bool
    earlier: bool = False  # it is of an earlier version of the code


@dataclass(frozen=True)
class Standing:
    impl: str
    newest: Run
    results: Sequence[Result]
    damage: Sequence[str] = ()

    @property
    def doubts(self) -> list[str]:
        current = [result.record for result in self.results if not result.earlier]
        doubts = doubts_about(self.newest, current, self.damage)
        fail_on = self.newest.settings.fail_on
        if old := [r for r in self.results if r.earlier and gates(r.record, fail_on)]:
            doubts.append(
                f"{counted(len(old), 'case')} failed in an earlier version of the code, and no "
                f"run has judged them since; `--cases {old[0].run.id}` does"
            )
        return doubts


def place_of(run: Run) -> tuple[str, str, str]:
    """What is emulated or compiled for a vendor is of one place, whatever the host."""
    no_card = run.header.evidence in (Evidence.EMULATED, Evidence.COMPILED)
    return (run.vendor, "", "") if no_card else (run.vendor, run.header.device, run.header.evidence)


def of_run(run: Run, impl: str, warnings: list[str]) -> Standing:
    records, damage = run.read(warnings)
    own = (record for record in records if record["impl"] == impl)
    return Standing(
        impl, run, [Result(run, r, gates(r, run.settings.fail_on)) for r in own], damage
    )


def standing(runs: Sequence[Run], impl: str, warnings: list[str]) -> Standing:
    """`runs` hold `impl`, are of one place, and come oldest first."""
    newest, newest_damage = runs[-1], list[str]()
    held: dict[tuple[object, ...], Result] = {}
    whole: list[Run] = []
    for run in reversed(runs):
        others = [later for later in whole if not _is_same_version(later, run, impl)]
        if _is_outdated(run, impl, others) or any(_repeats(later, run, impl) for later in whole):
            continue
        records, damage = run.read(warnings)
        newest_damage = damage if run is newest else newest_damage
        earlier = not _is_same_version(newest, run, impl)
        for record in (record for record in records if record["impl"] == impl):
            about = (record["measure"], record["op"], dtype_of(record))
            if not (others and any(_covers(later, run, impl, *about) for later in others)):
                gating = not earlier and gates(record, newest.settings.fail_on)
                result, key = Result(run, record, gating, earlier), _key(record)
                if key not in held or _outranks(result, held[key]):
                    held[key] = result
        whole += [run] if run.complete and not damage else []
    provided = {key[:2] for key, r in held.items() if r.record["status"] != Status.NOT_PROVIDED}
    results = [
        result
        for key, result in held.items()
        if result.record["status"] != Status.NOT_PROVIDED or key[:2] not in provided
    ]
    return Standing(impl, newest, results, newest_damage)


def _key(record: Seen) -> tuple[object, ...]:
    get = record.get
    return get("measure"), get("op"), get("case_id", ""), get("kernel", ""), get("architecture", "")


def _outranks(older: Result, newer: Result) -> bool:
    """No verdict gives way to the lack of one, or to a pass in a run that did not finish."""
    if older.record["status"] in (Status.ERROR, Status.NOT_CHECKED):
        return False
    if newer.record["status"] in (Status.ERROR, Status.NOT_CHECKED):
        return older.earlier == newer.earlier
    finished_first = older.run.complete and not newer.run.complete
    return (
        finished_first and older.earlier == newer.earlier and newer.record["status"] != Status.FAULT
    )


def _is_same_version(one: Run, other: Run, impl: str) -> bool:
    hashes = {run.header.implementations[impl].source_hash for run in (one, other)}
    specs = set(one.settings.spec) & set(other.settings.spec)
    same_specs = all(one.header.files.get(n) == other.header.files.get(n) for n in specs)
    return len(hashes) == 1 and same_specs and one.settings.names == other.settings.names


def _covers(later: Run, run: Run, impl: str, measure: str, op: str, dtype: str | None) -> bool:
    """Whether `later` ran a profile for this op and dtype, or found that the op is gone."""
    its, ops = later.settings, later.header.ops.get(impl, {}).get(measure, ())
    sought = later.header.settings and its.chooses(op) and {*run.settings.spec} <= {*its.spec}
    chosen = not its.dtype or dtype in its.dtype
    return bool(ops and (op in ops or sought) and chosen and not later.has_own_cases)


def _held(run: Run, impl: str) -> set[tuple[str, str]]:
    return {(measure, op) for measure, ops in run.header.ops.get(impl, {}).items() for op in ops}


def _is_outdated(run: Run, impl: str, others: Sequence[Run]) -> bool:
    """As far as the headers tell, which spares reading a year of nights."""
    return run.complete and all(
        any(_covers(later, run, impl, measure, op, None) for later in others)
        for measure, op in _held(run, impl)
    )


def _repeats(later: Run, run: Run, impl: str) -> bool:
    """Likewise: whether `later` ran the same cases as a run that found nothing."""
    alike = later.header.settings and later.header.settings == run.header.settings
    clean = run.complete and not run.header.findings and later.header.files == run.header.files
    return bool(alike and clean and _held(run, impl) <= _held(later, impl))

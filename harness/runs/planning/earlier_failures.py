"""The failures of earlier checks, which later checks try first.

`found/` in the store keeps each implementation's *shrunk* failures, the smallest cases that still
showed each bug, so that a bug that comes back shows at once. `--failed` takes its cases from the
stored runs instead.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ...model.case import Case
from ...model.errors import HarnessError
from ...model.faults import JUDGED, Status
from ...model.header import Finding
from ...model.record import Measure
from ...model.settings import Settings
from ...store.folder import Run, calls_of, runs_in, writing_to

_MAX_REMEMBERED = 200
_CHECKING_COMMANDS = ("check", "run", "nightly", "pytest")


def _file(settings: Settings, impl: str) -> Path:
    return Path(settings.store, "found", f"{hashlib.sha256(impl.encode()).hexdigest()[:12]}.jsonl")


def remembered_failures(settings: Settings, impl: str) -> list[Case]:
    """Return the shrunk failures that `remember` has stored for this implementation."""
    cases = []
    with contextlib.suppress(OSError):
        for line in _file(settings, impl).read_bytes().splitlines()[-_MAX_REMEMBERED:]:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                cases.append(Case.from_json(json.loads(line)))
    return cases


def remember(settings: Settings, impl: str, cases: Iterable[Case]) -> None:
    """Store shrunk failures for later checks, unless they are stored already."""
    known, path = set(remembered_failures(settings, impl)), _file(settings, impl)
    if lines := [json.dumps(case.to_json()) + "\n" for case in cases if case not in known]:
        with writing_to(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.writelines(lines)


class LastFailures(NamedTuple):
    """The cases that `--failed` runs again."""

    cases: list[Case]  # the shrunk ones first
    shrunk: dict[Case, Finding]  # the shrunk ones, each with the report of its bug


def _checks_of(settings: Settings, impl: str) -> list[Run]:
    """Return the implementation's checks on the chosen vendor, or else on its latest vendor.

    Runs of a program's captured calls are left out.
    """
    runs = [
        run
        for run in runs_in(Path(settings.store), [])
        if impl in run.header.implementations
        and settings.vendor in ("", run.vendor)
        and run.header.command in _CHECKING_COMMANDS
        and not (run.header.program or calls_of(Path(settings.store), run))
    ]
    return [run for run in runs if run.vendor == runs[-1].vendor]


def last_failures(settings: Settings, impl: str) -> LastFailures:
    """Return the cases that failed in or after the last full check, and have not passed since."""
    newest_status: dict[Case, Status] = {}
    findings: dict[Case, Finding] = {}
    for run in reversed(_checks_of(settings, impl)):
        for finding in run.header.findings:
            if finding.impl == impl and not finding.is_remark:  # a remark has severity `info`
                case = Case.from_json(finding.case)
                if newest_status.setdefault(case, Status.FAULT) == Status.FAULT:
                    findings.setdefault(case, finding)
        for record in run.records([]):
            if (
                record.impl == impl
                and record.measure == Measure.ACCURACY
                and record.status in JUDGED
            ):
                newest_status.setdefault(record.to_case(), record.status)
        # A run is a full check if it finished, and the user did not choose its cases.
        if run.complete and not run.has_users_cases:
            break
    failing = [case for case, status in newest_status.items() if status == Status.FAULT]
    cases = [case for case in dict.fromkeys([*findings, *failing]) if settings.chooses(case.op)]
    if not cases:
        raise HarnessError(
            f"--failed: {settings.store} has no failing case of {impl}; run a whole check"
        )
    return LastFailures(cases, findings)

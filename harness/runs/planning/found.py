"""`found/` in the store: the shrunk failures of earlier checks, which later ones try first."""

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
from ...store.folder import runs_in, writing_to

_REMEMBERED = 200
_CHECKS = ("check", "run", "nightly", "pytest")


def _file(settings: Settings, impl: str) -> Path:
    return Path(settings.store, "found", f"{hashlib.sha256(impl.encode()).hexdigest()[:12]}.jsonl")


def found_before(settings: Settings, impl: str) -> list[Case]:
    cases = []
    with contextlib.suppress(OSError):
        for line in _file(settings, impl).read_bytes().splitlines()[-_REMEMBERED:]:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                cases.append(Case.from_json(json.loads(line)))
    return cases


class Failed(NamedTuple):
    cases: list[Case]  # the shrunk ones first
    shrunk: dict[Case, Finding]


def failed_last(settings: Settings, impl: str) -> Failed:
    """In the last whole check, as far as narrower ones since have not seen it pass."""
    statuses, findings = dict[Case, str](), dict[Case, Finding]()
    runs = [run for run in runs_in(Path(settings.store), []) if impl in run.header.implementations]
    runs = [
        run for run in runs if settings.vendor in ("", run.vendor) and run.header.command in _CHECKS
    ]
    for run in (run for run in reversed(runs) if run.vendor == runs[-1].vendor):
        for finding in (each for each in run.header.findings if each.impl == impl):
            if (
                statuses.setdefault(case := Case.from_json(finding.case), Status.FAULT)
                == Status.FAULT
            ):
                findings.setdefault(case, finding)
        for record in run.records([]):
            if (record["impl"], record["measure"]) == (impl, Measure.ACCURACY) and record[
                "status"
            ] in JUDGED:
                statuses.setdefault(Case.from_json(record["case"]), record["status"])
        if run.complete and not run.has_own_cases:
            break
    failing = [*findings, *(case for case, status in statuses.items() if status == Status.FAULT)]
    if not (cases := [case for case in dict.fromkeys(failing) if settings.chooses(case.op)]):
        raise HarnessError(
            f"--failed: {settings.store} has no failing case of {impl}; run a whole check"
        )
    return Failed(cases, findings)


def remember(settings: Settings, impl: str, cases: Iterable[Case]) -> None:
    known, path = set(found_before(settings, impl)), _file(settings, impl)
    if lines := [json.dumps(case.to_json()) + "\n" for case in cases if case not in known]:
        with writing_to(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.writelines(lines)

"""`bisect.json` in a night's folder: the commits behind its changes."""

import contextlib
from collections.abc import Sequence

import msgspec

from ...store.folder import Run, writing_to
from .verdicts import CaseVerdict

_FILE = "bisect.json"


class Culprit(msgspec.Struct, frozen=True, kw_only=True):
    """The commit that made some cases wrong or slower."""

    impl: str
    commit: str | None  # None if no commit was found; `reason` then says why
    subject: str = ""
    verdict: CaseVerdict
    cases: tuple[str, ...]
    or_skipped: tuple[str, ...] = ()  # commits that could not be judged, and may be the one
    reason: str = ""


def _read(run: Run) -> list[Culprit]:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode((run.folder / _FILE).read_bytes(), type=list[Culprit])
    return []


def culprits_of(run: Run, impl: str) -> list[Culprit]:
    return [culprit for culprit in _read(run) if culprit.impl == impl]


def save(run: Run, culprits: Sequence[Culprit]) -> None:
    """Store the culprits with the run. Those that are already stored for other cases stay."""
    renewed = {(culprit.impl, case) for culprit in culprits for case in culprit.cases}
    kept = [old for old in _read(run) if any((old.impl, c) not in renewed for c in old.cases)]
    with writing_to(run.folder):
        (run.folder / _FILE).write_bytes(msgspec.json.encode([*culprits, *kept]))

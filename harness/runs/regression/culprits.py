"""`bisect.json` in a night's folder: the commits behind its changes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec

from ...store.folder import Run, writing_to

_FILE = "bisect.json"


class Culprit(msgspec.Struct, frozen=True, kw_only=True):
    impl: str
    commit: str | None  # None if no commit was found; `reason` then says why
    subject: str = ""
    verdict: str
    cases: tuple[str, ...]
    or_skipped: tuple[str, ...] = ()  # commits that could not be judged, and may be the one
    reason: str = ""


def _read(run: Run) -> list[Culprit]:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode((run.folder / _FILE).read_bytes(), type=list[Culprit])
    return []


def culprits_of(run: Run, impl: str) -> list[dict[str, Any]]:
    return [msgspec.to_builtins(each) for each in _read(run) if each.impl == impl]


def keep(run: Run, found: Sequence[Culprit]) -> None:
    """What is known of other cases stays."""
    renewed = {(each.impl, case) for each in found for case in each.cases}
    kept = [old for old in _read(run) if not all((old.impl, c) in renewed for c in old.cases)]
    with writing_to(run.folder):
        (run.folder / _FILE).write_bytes(msgspec.json.encode([*found, *kept]))

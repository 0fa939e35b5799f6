"""`nights/` in the store: the last nightly run (a *night*) that each host started.

A night that dies before its first record leaves no run. Without this note, the report would go on
showing the night before as if all were well. A *series* is the nights of one implementation on one
device.
"""

import contextlib
import datetime
import hashlib
import socket
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ...store.folder import Run


class NightlyAttempt(msgspec.Struct, frozen=True):
    """The note that a night has started, and later of how it ended."""

    started: str
    impls: tuple[str, ...]
    vendor: str = ""
    devices: tuple[str, ...] = ()  # of this host's last night that ended
    error: str = ""
    ended: bool = False  # it ran to its end, whatever its verdict

    def __str__(self) -> str:
        state = f"failed: {self.error}" if self.error else "has not finished"
        return f"The nightly run of {self.started[:16].replace('T', ' ')} UTC {state}"

    def continues(self, run: Run, impl: str, nights: Sequence[Run]) -> bool:
        """Return whether this attempt was a night of the same series as `impl` in `run`.

        If none of `nights` has any of the attempt's implementations, their names may have been
        mistyped, so the attempt then matches every implementation.
        """
        known = any(name in night.header.implementations for night in nights for name in self.impls)
        same_device = not self.devices or run.header.device in self.devices
        return same_device and self.vendor in ("", run.vendor) and (impl in self.impls or not known)

    def is_unresolved(self, nights: Sequence[Run]) -> bool:
        """Return whether the attempt never ended, and no later night of its series replaces it.

        An attempt that failed with an error is replaced only by a complete night.
        """
        later = (night for night in nights if night.header.started > self.started)
        return not self.ended and not any(
            self.continues(night, impl, nights)
            for night in later
            if night.complete or not self.error
            for impl in night.header.implementations
        )


def _read(path: Path) -> NightlyAttempt | None:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=NightlyAttempt)
    return None


def unresolved_attempts(store: Path, nights: Sequence[Run]) -> list[NightlyAttempt]:
    attempts = map(_read, sorted(store.glob("nights/*.json")))
    return [attempt for attempt in attempts if attempt and attempt.is_unresolved(nights)]


class AttemptWriter:
    """Writes tonight's attempt, if the store exists. A new store has no report to go stale."""

    def __init__(self, store: Path, impls: Sequence[str], vendor: str) -> None:
        name = hashlib.sha256(repr((socket.gethostname(), impls, vendor)).encode()).hexdigest()
        self._path = store / "nights" / f"{name[:12]}.json"
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="microseconds")
        last = _read(self._path)
        self.attempt = NightlyAttempt(now, tuple(impls), vendor, last.devices if last else ())
        self.update()

    def update(self, **fields: object) -> None:
        self.attempt = msgspec.structs.replace(self.attempt, **fields)
        with contextlib.suppress(OSError, UnicodeError):
            self._path.parent.mkdir(exist_ok=True)
            self._path.write_bytes(msgspec.json.encode(self.attempt))

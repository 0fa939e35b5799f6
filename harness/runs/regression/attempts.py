"""`nights/` in the store: the last nightly run that each host started.

A night that dies before its first record leaves no run. Without this note, the report would go on
showing the night before as if all were well.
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
    started: str
    impls: tuple[str, ...]
    vendor: str = ""
    devices: tuple[str, ...] = ()  # of this host's last night that ended
    error: str = ""
    ended: bool = False

    def __str__(self) -> str:
        state = f"failed: {self.error}" if self.error else "has not finished"
        return f"The nightly run of {self.started[:16].replace('T', ' ')} UTC {state}"

    def continues(self, run: Run, impl: str, nights: Sequence[Run]) -> bool:
        """Return whether this attempt was a night of the same series as `impl` in `run`.

        If none of `nights` has its implementations, they may be mistyped, and match any.
        """
        known = any(name in night.header.implementations for night in nights for name in self.impls)
        same_device = not self.devices or run.header.device in self.devices
        return same_device and self.vendor in ("", run.vendor) and (impl in self.impls or not known)

    def is_unresolved(self, nights: Sequence[Run]) -> bool:
        """Return whether it did not end, and no later run among `nights` stands for it."""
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
    """Writes tonight's attempt. It creates no store, since a new one has no verdict to outdate."""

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

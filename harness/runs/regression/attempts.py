"""`nights/` in the store: the last night that each host began, which may have died with no run."""

import contextlib
import datetime
import hashlib
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from ...store.folder import Run


class Attempt(msgspec.Struct, frozen=True):
    started: str
    impls: tuple[str, ...]
    vendor: str = ""
    devices: tuple[str, ...] = ()  # of this host's last night that ended
    error: str = ""
    ended: bool = False

    def __str__(self) -> str:
        state = f"failed: {self.error}" if self.error else "has not finished"
        return f"The nightly run of {self.started[:16].replace('T', ' ')} UTC {state}"

    def is_for(self, run: Run, impl: str, nights: Sequence[Run]) -> bool:
        """A name that no night has may be a slip for any of them."""
        known = any(name in night.header.implementations for night in nights for name in self.impls)
        device = run.header.device in (self.devices or [run.header.device])
        return device and self.vendor in ("", run.vendor) and (impl in self.impls or not known)

    def is_open(self, nights: Sequence[Run]) -> bool:
        """Whether no run speaks for it, or has ended since."""
        later = (n for n in nights if n.header.started > self.started)
        told = (n for n in later if n.complete or not self.error)
        return not self.ended and not any(
            self.is_for(night, impl, nights)
            for night in told
            for impl in night.header.implementations
        )


def _read(path: Path) -> Attempt | None:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=Attempt)
    return None


def attempts_in(store: Path) -> Iterator[Attempt]:
    return filter(None, map(_read, sorted(store.glob("nights/*.json"))))


class Tonight:
    """A store that does not exist has no verdict to outdate, and is not made for this."""

    def __init__(self, store: Path, impls: Sequence[str], vendor: str) -> None:
        name = hashlib.sha256(repr((socket.gethostname(), impls, vendor)).encode()).hexdigest()
        self._path = store / "nights" / f"{name[:12]}.json"
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="microseconds")
        last = _read(self._path)
        self.attempt = Attempt(now, tuple(impls), vendor, last.devices if last else ())
        self.update()

    def update(self, **fields: object) -> None:
        self.attempt = msgspec.structs.replace(self.attempt, **fields)
        with contextlib.suppress(OSError, UnicodeError):
            self._path.parent.mkdir(exist_ok=True)
            self._path.write_bytes(msgspec.json.encode(self.attempt))

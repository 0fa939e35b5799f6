"""`run.json`: what is known of a run as a whole. docs/formats.md describes each field."""

from typing import Any

import msgspec

from .settings import Settings

FORMAT = 3  # of the runs that are written; `migrations` reads the older ones
GUESS = "only a guess: "


class Version(msgspec.Struct, frozen=True):
    """What tells one version of an implementation from another."""

    path: str = ""
    commit: str | None = None
    dirty: bool | None = None
    source_hash: str | None = ""


class Place(msgspec.Struct, frozen=True):
    """A line of an implementation's source that a fault is traced to."""

    file: str
    line: int
    kernel: str
    why: str
    source: str = ""

    @property
    def is_guess(self) -> bool:
        return self.why.startswith(GUESS)


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """One cause of failures, with the smallest call that shows it."""

    impl: str
    op: str
    kind: str
    category: str = msgspec.field(name="class", default="")
    meaning: str = ""
    call: str = ""
    case_id: str = ""
    case: dict[str, Any] = {}
    actual: str = msgspec.field(name="came", default="")
    expected: str = msgspec.field(name="due", default="")
    suggests: str = ""
    dtypes: tuple[str, ...] = ()
    cases: int = 1
    cause: str = ""
    also: tuple[str, ...] = ()  # other kinds of fault that its line gives
    where: tuple[Place, ...] = ()  # the likeliest first
    where_note: str = ""  # why there is none
    repro: str  # relative to the run's folder; empty if the run ended before it was written
    repro_status: int | None = None  # the script's exit status when it was tried


class Header(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    id: str
    started: str
    harness: str = ""
    command: str = ""
    complete: bool = False
    vendor: str
    evidence: str = ""
    device: str = ""
    driver: str | None = None
    torch: str | None = None
    triton: str | None = None
    python: str | None = None
    implementations: dict[str, Version]
    ops: dict[str, dict[str, list[str]]]  # implementation, measure
    records: int | None = None  # how many it held when it ended
    seed: int | None = None
    profile: str | None = None
    timing_method: str | None = None
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    settings: Settings | None = None
    cwd: str | None = None
    files: dict[str, str] = {}
    source: dict[str, str] | None = None

    @property
    def versions(self) -> dict[str, str]:
        named = {"driver": self.driver, "torch": self.torch, "triton": self.triton}
        return {name: version for name, version in named.items() if version is not None}

    @property
    def explained(self) -> set[tuple[str, str, str]]:
        """Each implementation, op and kind of fault that has a finding."""
        return {(f.impl, f.op, kind) for f in self.findings for kind in (f.kind, *f.also)}

    def to_json(self) -> dict[str, Any]:
        return {k: v for k, v in msgspec.to_builtins(self).items() if v is not None}

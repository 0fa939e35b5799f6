"""`run.json`: what is known of a run as a whole. See docs/reference/formats.md for the fields."""

from typing import Any

import msgspec

from .faults import JSON_KEYS, FaultClass, Kind, Place, Severity
from .program import Program
from .settings import Settings

FORMAT = 3  # of the runs that are written; `migrations` reads the older ones
GUESS = "only a guess: "  # opens the `why` of a place that is not certain


class Version(msgspec.Struct, frozen=True):
    """What tells one version of an implementation from another."""

    path: str = ""
    commit: str | None = None
    dirty: bool | None = None  # whether it has uncommitted changes
    source_hash: str | None = ""


class Finding(msgspec.Struct, frozen=True, kw_only=True, rename=JSON_KEYS):
    """One cause of failures, with the smallest call that shows it.

    For example, 40 failing cases of a softmax that ignores the columns past 4,096 are one finding,
    whose `case` is a single row of 4,097 elements.
    """

    impl: str
    op: str
    kind: Kind
    category: FaultClass
    severity: Severity | None = None  # None in a run of format 1 or 2
    gates: bool = True  # whether it fails the command
    ordinary_input: bool = False  # whether it shows on input with nothing unusual about it
    relative_error: float | None = None  # the largest error, as a share of the result's RMS
    size: str = ""  # that error in words, as in "12% of the result's RMS"
    meaning: str = ""  # what its `kind` means, in words
    call: str = ""  # the smallest call, as Python
    case_id: str = ""
    case: dict[str, Any] = {}  # as `Case.to_json`
    actual: str = ""
    expected: str = ""
    exception: str = ""  # this and the next five are as in `Fault`
    pattern: str = ""
    launch: str = ""
    may_race: bool = False
    config: str = ""
    precision: str = ""
    suggests: str = ""  # what the failures have in common
    dtypes: tuple[str, ...] = ()  # of the failing cases
    cases: int = 1  # how many fail for this cause
    cause: str = ""  # a short label, which findings in other ops share
    also: tuple[Kind, ...] = ()  # other kinds of fault that are traced to the same line
    where: tuple[Place, ...] = ()  # the likeliest first
    where_note: str = ""  # why `where` is empty
    repro: str  # the script's path in the run's folder; empty if the run ended too early
    repro_status: int | None = None  # the script's exit status when it was tried
    # In a check of a program, these describe the first call that was wrong.
    module: str = ""  # the qualified name of the `nn.Module` that made the call
    called_from: Place | None = None  # the user's line of Python
    step: int | None = None  # from 1
    phase: str = ""  # "forward", "backward" or "optimizer"
    given: str = ""  # the call before it was shrunk, if that differs from `call`

    @property
    def is_remark(self) -> bool:
        """Whether its severity is `info`, and it does not make the command fail."""
        return self.severity is Severity.INFO and not self.gates


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """What was run, where, and what came of it. It is enough for choosing among runs."""

    format: int
    id: str
    started: str
    harness: str = ""  # the harness's version
    command: str = ""
    complete: bool = False  # whether the run finished
    vendor: str
    evidence: str = ""
    device: str = ""
    driver: str | None = None
    torch: str | None = None
    triton: str | None = None
    python: str | None = None
    implementations: dict[str, Version]
    ops: dict[str, dict[str, list[str]]]  # the ops that it holds, by implementation and measure
    # The aten ops that each implementation registers and the run leaves out, by the reason.
    left_out: dict[str, dict[str, list[str]]] | None = None
    records: int | None = None  # how many it held when it ended
    seed: int | None = None
    profile: str | None = None
    timing_method: str | None = None
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    settings: Settings | None = None
    cwd: str | None = None
    files: dict[str, str] = {}  # the hash of each spec file and cases file
    source: dict[str, str] | None = None  # the file that an imported run was read from
    program: Program | None = None  # of `harness check -- COMMAND`

    @property
    def versions(self) -> dict[str, str]:
        """The versions of the driver, torch and Triton, as far as they are known."""
        named = {"driver": self.driver, "torch": self.torch, "triton": self.triton}
        return {name: version for name, version in named.items() if version is not None}

    @property
    def explained(self) -> set[tuple[str, str, Kind]]:
        """Each `(implementation, op, kind of fault)` that a finding covers."""
        return {(f.impl, f.op, kind) for f in self.findings for kind in (f.kind, *f.also)}

    def to_json(self) -> dict[str, Any]:
        return {k: v for k, v in msgspec.to_builtins(self).items() if v is not None}

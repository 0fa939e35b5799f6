"""What a job is asked to do. docs/cli.md describes each setting."""

import fnmatch
from typing import Any, NamedTuple

import msgspec

from .case import ATEN
from .faults import CLASSES

BUILT_IN_OPS = (
    *("log_softmax", "log_softmax_backward", "logsumexp", "safe_softmax", "prod", "prod_dim"),
    "exponential_",
)


class Profile(NamedTuple):
    generated: int  # cases for each op
    max_elements: int
    # Seconds of one worker for an op: of the catalogue, and any other in the interpreter.
    catalogue_s: float
    interpreted_s: float
    configurations: int  # that an autotuner of a catalogue op tries in a check on a card; 0 is all


PROFILES = {
    "quick": Profile(0, 0, 10, 120, 2),
    "default": Profile(40, 2**16, 35, 600, 3),
    "long": Profile(600, 2**21, 600, 3600, 0),
}


class Settings(msgspec.Struct, frozen=True):
    impl: tuple[str, ...] = ("ops",)
    op: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    spec: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = CLASSES
    vendor: str = ""
    emulate: bool = False
    store: str = "results"
    cases: str = ""
    shape: tuple[str, ...] = ()
    dim: str = ""
    against: str = ""
    devices: str = ""
    ray: str = ""
    require_history: bool = False
    profile: str = "default"
    seed: int = 0
    jobs: int = 0
    timeout: float = 30.0
    budget: float = 0.0
    failed: bool = False
    exitfirst: bool = False
    annotate: bool = False
    names: dict[str, Any] = {}
    supports: dict[str, Any] = {}
    bound_scale: dict[str, Any] = {}
    known_failures: tuple[dict[str, Any], ...] = ()
    known_failures_file: str = ""

    @property
    def own_cases(self) -> bool:
        """Whether the user has chosen the cases."""
        return bool(self.cases or self.shape or self.failed)

    def lists_if_absent(self, op: str) -> bool:
        """Return whether to list an op as not provided. With a spec, built-in ops are not."""
        return not self.spec or bool(self.op) or op not in BUILT_IN_OPS

    def chooses(self, op: str) -> bool:
        """With no `--op`, every op but the catalogue's, or all that the user's cases name."""
        if not self.op:
            return bool(self.cases or self.failed) or not op.startswith(ATEN)
        own = (each for each in self.op if each.startswith(ATEN) == op.startswith(ATEN))
        return any(fnmatch.fnmatchcase(op, pattern) for pattern in own)

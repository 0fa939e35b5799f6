"""What a job is asked to do. docs/reference/settings.md describes each setting."""

import fnmatch
from typing import Any, NamedTuple

import msgspec

from .case import ATEN
from .faults import DEFAULT_FAIL_ON

DEFAULT_IMPL = "ops"  # the package of built-in kernels, which runs when there is no `--impl`

BUILT_IN_OPS = (
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "safe_softmax",
    "prod",
    "prod_dim",
    "exponential_",
)


class Profile(NamedTuple):
    """How thorough a run is."""

    generated: int  # random cases for each op
    max_elements: int  # of a random case
    catalogue_s: float  # the budget of an op of the aten catalogue, in seconds of one worker's time
    interpreted_s: float  # the budget of any other op, when it runs in the interpreter
    configurations: int  # autotune configs tried for a catalogue op on a GPU; 0 means all


PROFILES = {
    "quick": Profile(0, 0, 10, 120, 2),
    "default": Profile(40, 2**16, 35, 600, 3),
    "long": Profile(600, 2**21, 600, 3600, 0),
}


class Settings(msgspec.Struct, frozen=True):
    """The flags and the keys of `[tool.harness]`, as in `Settings(impl=("mine.py",), seed=3)`."""

    impl: tuple[str, ...] = (DEFAULT_IMPL,)
    op: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    spec: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = DEFAULT_FAIL_ON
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
    disk: float = 2.0
    share_tensors: bool = False
    failed: bool = False
    exitfirst: bool = False
    annotate: bool = False
    no_invariants: bool = False
    names: dict[str, Any] = {}
    supports: dict[str, Any] = {}
    bound_scale: dict[str, Any] = {}
    known_failures: tuple[dict[str, Any], ...] = ()
    known_failures_file: str = ""

    @property
    def has_users_cases(self) -> bool:
        """Whether the user has chosen the cases."""
        return bool(self.cases or self.shape or self.failed)

    def lists_if_absent(self, op: str) -> bool:
        """Return whether to report an op as not provided if the implementation lacks it.

        A user who gives `--spec` and no `--op` is not told about missing built-in ops.
        """
        return not self.spec or bool(self.op) or op not in BUILT_IN_OPS

    def chooses(self, op: str) -> bool:
        """Return whether `--op` selects this op.

        With no `--op`, an op of the aten catalogue is selected only by `--cases` or `--failed`. A
        pattern such as `*` matches an op of the catalogue only if it begins with `aten::`.
        """
        if not self.op:
            return bool(self.cases or self.failed) or not op.startswith(ATEN)
        patterns = (name for name in self.op if name.startswith(ATEN) == op.startswith(ATEN))
        return any(fnmatch.fnmatchcase(op, pattern) for pattern in patterns)

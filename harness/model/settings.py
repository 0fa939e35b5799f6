"""What a job is asked to do. docs/cli.md describes each setting."""

from typing import Any, NamedTuple

import msgspec

from .faults import CLASSES


class Profile(NamedTuple):
    generated: int  # cases for each op
    max_elements: int


PROFILES = {"quick": Profile(0, 0), "default": Profile(40, 2**16), "long": Profile(600, 2**21)}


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
    names: dict[str, Any] = {}
    supports: dict[str, Any] = {}
    bound_scale: dict[str, Any] = {}
    known_failures: tuple[dict[str, Any], ...] = ()

    @property
    def own_cases(self) -> bool:
        """Whether the user has chosen the cases."""
        return bool(self.cases or self.shape)

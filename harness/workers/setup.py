"""What a worker is told when it starts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..project.implementations import Implementation


@dataclass(frozen=True)
class Setup:
    implementations: tuple[Implementation, ...]
    vendor: str
    emulate: bool = False
    record_for: str = ""  # an architecture: launches are recorded for it, and never run
    spec_files: tuple[str, ...] = ()
    inferred: Mapping[str, Any] = field(default_factory=dict)  # for each op, by its spec
    catalogue: tuple[str, ...] = ()  # the chosen ops of aten
    names: Mapping[str, str] = field(default_factory=dict)
    brief_autotune: bool = False  # a check needs an autotuner's trials, but not their precision
    configurations: int = 0  # the most that an autotuner tries; 0 is all
    compiling_s: float = math.inf  # a request that has compiled for so long is given up
    threads: int = 1
    environment: tuple[tuple[str, str], ...] = ()  # variables to set, which choose its card
    server: str = "harness.service.server:Server"  # the class that answers the requests
    preload: str = "harness.service.server"  # the module whose `preload` the fork server calls

    @property
    def interpreted(self) -> bool:
        return not self.record_for and (self.emulate or self.vendor == "cpu")

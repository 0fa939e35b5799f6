"""What a worker is told when it starts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..project.implementations import Implementation


@dataclass(frozen=True)
class Setup:
    """Everything that a worker needs to load the user's code and answer requests about it.

    Example:
        Worker(Setup(tuple(resolve(["my_kernels.py"])), "cuda", spec_files=("my_ops.py",)))
    """

    implementations: tuple[Implementation, ...]
    vendor: str
    emulate: bool = False  # whether the interpreter stands in for the vendor's GPU
    record_for: str = ""  # an architecture, for which launches are then recorded and never run
    spec_files: tuple[str, ...] = ()
    inferred: Mapping[str, Any] = field(default_factory=dict)  # what was inferred about each op
    catalogue: tuple[str, ...] = ()  # the chosen aten ops
    names: Mapping[str, str] = field(default_factory=dict)  # the function that provides each op
    captured: str = ""  # the folder of a program's calls, which are then the ops' cases
    most_elements: float = math.inf  # such a call is shrunk to this size
    shares_tensors: bool = False  # whether a fault may quote their values
    brief_autotune: bool = False  # a check needs an autotuner's trials, but not precise times
    configurations: int = 0  # the most configs that an autotuner tries; 0 means all
    one_config_ops: tuple[str, ...] = ()  # their autotuners use the first config by default
    compiling_s: float = math.inf  # a request is given up after it has compiled for this long
    threads: int = 1  # for torch's ops on the CPU
    environment: tuple[tuple[str, str], ...] = ()  # variables that choose the worker's GPU
    server: str = "harness.service.server:Server"  # the class that answers the requests
    preload: str = "harness.service.server"  # the module whose `preload` the fork server calls

    @property
    def interpreted(self) -> bool:
        return not self.record_for and (self.emulate or self.vendor == "cpu")

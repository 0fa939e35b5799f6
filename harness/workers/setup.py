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

    implementations: tuple[Implementation, ...]  # the code under test
    vendor: str
    emulate: bool = False  # whether the interpreter stands in for the vendor's GPU
    # An architecture such as "sm_90". If set, launches are collected to be compiled, and never run.
    record_for: str = ""
    spec_files: tuple[str, ...] = ()  # the files that describe the user's ops and their references
    # For each op, what the harness has inferred about the inputs that it accepts.
    inferred: Mapping[str, Any] = field(default_factory=dict)
    catalogue: tuple[str, ...] = ()  # the aten ops that the user has chosen to check
    names: Mapping[str, str] = field(default_factory=dict)  # the function that provides each op
    # The folder of calls that were recorded from a user's program, to be used as inputs.
    captured: str = ""
    # A captured call is shrunk until no tensor has more elements than this.
    most_elements: float = math.inf
    shares_tensors: bool = False  # whether a failure's report may quote captured tensors' values
    # Whether autotuners time each config only briefly. A check needs no precise times.
    brief_autotune: bool = False
    configurations: int = 0  # the most configs that an autotuner tries; 0 means all
    # The ops whose autotuners use their first config, unless another is asked for.
    one_config_ops: tuple[str, ...] = ()
    compiling_s: float = math.inf  # a request is given up after it has compiled for this long
    threads: int = 1  # for torch's ops on the CPU
    environment: tuple[tuple[str, str], ...] = ()  # variables that choose the worker's GPU
    server: str = "harness.service.server:Server"  # the class that answers the requests
    preload: str = "harness.service.server"  # the module whose `preload` the fork server calls

    @property
    def interpreted(self) -> bool:
        """Whether the worker runs kernels in Triton's interpreter."""
        return not self.record_for and (self.emulate or self.vendor == "cpu")

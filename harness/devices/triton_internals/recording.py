"""Recording launches without running them, for `harness compile`."""

import math
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ..vendors import limits
from ..vendors.facts import Vendor
from .building.describing import arguments_of, describe, grid_of
from .building.launch import Recorded
from .patching import patch
from .stand_in import CompiledKernel

RECORDED: list[Recorded] = []


def install(vendor: Vendor, architecture: str) -> None:
    """Make every launch of this process append itself to RECORDED, and run nothing."""

    def run(self: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """Add a launch to RECORDED, with the vendor's limit that it exceeds if there is one."""
        arguments = arguments_of(self, args, kwargs)
        launch = describe(self, arguments, architecture)
        sizes = () if warmup else grid_of(grid, arguments)
        try:
            limits.check_launch(vendor, sizes, launch.warps)
            RECORDED.append(Recorded(launch, math.prod(sizes)))
        except limits.LimitError as error:
            RECORDED.append(Recorded(launch, math.prod(sizes), str(error)))
        # This is a stand-in for what Triton returns, since nothing was compiled.
        return CompiledKernel(self, arguments)

    def try_config(self: Autotuner, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        """Add this config's launch too, since any config may win on a GPU. Return dummy times."""
        self.fn.run(*args, **kwargs, **config.all_kwargs())
        return [1.0] * 3

    patch(JITFunction, "run", run, "args", "grid", "warmup")
    patch(Autotuner, "_bench", try_config, "args", "config")

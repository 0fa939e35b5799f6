"""Autotuning in the interpreter, where times mean nothing and so a hash picks the winner."""

import math
import zlib
from typing import Any

from triton.runtime.autotuner import Autotuner

from ...vendors.facts import Vendor
from ..patching import patch
from .budget import ProgramBudget
from .errors import CompilationError

_TRIAL_PROGRAMS = 4  # nobody reads a trial's results, so a few programs are enough


def install(vendor: Vendor) -> None:
    """Make every autotuner try only one config, if possible within `vendor`'s limit on warps."""

    def winner_first(self: Any, kwargs: Any) -> list[Any]:
        """Sort the configs by a hash of the arguments, so that each shape tries its own config."""
        shapes_and_scalars = [getattr(arg, "shape", arg) for arg in self.nargs.values()]
        shapes_and_scalars += [arg.shape for arg in kwargs.values() if hasattr(arg, "shape")]

        def score(config: Any) -> tuple[bool, int]:
            """Return a sort key that puts configs with too many warps for the vendor last."""
            refused = config.num_warps > (vendor.limits.warps or math.inf)
            return refused, zlib.crc32(f"{shapes_and_scalars} {config}".encode())

        self._tried = False
        return sorted(prune(self, kwargs), key=score)

    def one_trial(self: Any, *args: Any, **kwargs: Any) -> list[float]:
        """Run the first config that compiles, and give it the best time.

        Later configs are not run, and get a worse time. The one trial is really run because, as on
        a GPU, it then exposes a kernel that adds to a buffer which the autotuner does not reset.
        """
        if getattr(self, "_tried", False):
            return [2.0] * 3
        self.do_bench = lambda call, **_: call()
        budget = ProgramBudget.current  # a trial spends from a copy
        try:
            with ProgramBudget(budget.programs_left, budget.tiles_left, _TRIAL_PROGRAMS):
                bench(self, *args, **kwargs)
        except CompilationError as error:
            if not error.is_static_assert:
                raise
            return [math.inf] * 3  # as on a GPU, the next config is tried
        self._tried = True
        return [1.0] * 3

    prune = patch(Autotuner, "prune_configs", winner_first, "kwargs")
    bench = patch(Autotuner, "_bench", one_trial, "args", "config")

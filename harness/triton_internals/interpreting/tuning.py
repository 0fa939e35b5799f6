"""Autotuning with no clock."""

import math
import zlib
from typing import Any

from triton.runtime.autotuner import Autotuner

from ...vendors.facts import Vendor
from ..patching import patch
from .state import STATE


def install(vendor: Vendor) -> None:
    def winner_alone(self: Any, kwargs: Any) -> list[Any]:
        """It varies with the problem, so that the cases visit every configuration."""
        problem = [getattr(arg, "shape", arg) for arg in self.nargs.values()]

        def score(config: Any) -> tuple[bool, int]:
            refused = config.num_warps > (vendor.limits.warps or math.inf)
            return refused, zlib.crc32(f"{problem} {config}".encode())

        self._tried = False
        # Twice, since from Triton 3.8 on a single one gets no trial.
        return [min(prune(self, kwargs), key=score)] * 2

    def one_trial(self: Any, *args: Any, **kwargs: Any) -> list[float]:
        """A trial leaves its mark on what the kernel adds to, unless the tuner resets that."""
        if not getattr(self, "_tried", False):
            left, self._tried = (STATE.programs_left, STATE.tiles_left), True
            self.do_bench = lambda call, **_: call()
            STATE.in_trial = True
            try:
                bench(self, *args, **kwargs)
            finally:
                STATE.in_trial = False
            STATE.programs_left, STATE.tiles_left = left
        return [1.0] * 3

    prune = patch(Autotuner, "prune_configs", winner_alone, "kwargs")
    bench = patch(Autotuner, "_bench", one_trial, "args", "config")

"""Autotuning with no clock."""

import math
import zlib
from typing import Any

from triton.runtime.autotuner import Autotuner

from ...vendors.facts import Vendor
from ..patching import patch
from .state import STATE, CompilationError


def install(vendor: Vendor) -> None:
    def winner_first(self: Any, kwargs: Any) -> list[Any]:
        """It varies with the problem, so that the cases visit every configuration."""
        problem = [getattr(arg, "shape", arg) for arg in self.nargs.values()]

        def score(config: Any) -> tuple[bool, int]:
            refused = config.num_warps > (vendor.limits.warps or math.inf)
            return refused, zlib.crc32(f"{problem} {config}".encode())

        self._tried = False
        return sorted(prune(self, kwargs), key=score)

    def one_trial(self: Any, *args: Any, **kwargs: Any) -> list[float]:
        """A trial leaves its mark on what the kernel adds to, unless the tuner resets that."""
        if getattr(self, "_tried", False):
            return [2.0] * 3
        left, self.do_bench = (STATE.programs_left, STATE.tiles_left), lambda call, **_: call()
        STATE.in_trial = True
        try:
            bench(self, *args, **kwargs)
        except CompilationError as error:
            if not str(error).startswith("static_assert"):
                raise
            return [math.inf] * 3  # as on a card, the next one is tried
        finally:
            STATE.in_trial, (STATE.programs_left, STATE.tiles_left) = False, left
        self._tried = True
        return [1.0] * 3

    prune = patch(Autotuner, "prune_configs", winner_first, "kwargs")
    bench = patch(Autotuner, "_bench", one_trial, "args", "config")

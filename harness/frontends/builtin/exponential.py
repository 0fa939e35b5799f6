"""`exponential_(x, lambd=1.0, *, generator=None)`."""

from collections.abc import Iterator
from typing import Any

import torch

from ...inputs.call import GeneratorArg
from ...inputs.parameters import Choice
from ...judging.oracles.exponential import ExponentialDistribution
from ...judging.oracles.known_distribution import KnownDistributionOracle
from ...judging.oracles.oracle import Oracle, Tolerance
from ...judging.prepared_case import PreparedCase
from ...model.case import EXTREMES, FLOATS, OTHER_DEVICE, STREAMS, Case
from ..rows import table, timed_table
from .op import BuiltInOp


class Exponential(BuiltInOp):
    name = "exponential_"
    positional = ("lambd",)
    distributions = ("zeros",)
    options = (
        Choice("lambd", (None, 1.0, 0.5, 3.0, 0.01, 100.0, 2), is_option=True),
        Choice("generator", (None, True), is_option=True),
    )
    overwrites_input = True
    raises_version = True  # it must increment the tensor's version counter, as an in-place op does
    needs_whole_rows = False

    def reference(
        self, x: torch.Tensor, lambd: float = 1.0, *, generator: torch.Generator | None = None
    ) -> torch.Tensor:
        return x.exponential_(lambd, generator=generator)

    def argument(self, case: Case, choice: Choice) -> Any:
        if choice.name == "generator":
            return GeneratorArg() if case.arg("generator") else None
        return super().argument(case, choice)

    def oracle(self, prepared: PreparedCase, tolerance: Tolerance) -> Oracle:
        """Return a statistical test of the call's draws."""
        distribution = ExponentialDistribution(float(prepared.case.arg("lambd", 1.0)))
        return KnownDistributionOracle(distribution, prepared.case, max_calls=2)

    def extra_cases(self) -> Iterator[Case]:
        """Yield the op's hand-picked cases. `EXTREMES` forces the random bits to their extremes.

        `self.case` takes a shape, a dim (which this op ignores) and a dtype.
        """
        for dtype in FLOATS:
            yield self.case((2**17,), 0, dtype)
            yield self.case((5003,), 0, dtype).replace(lambd=0.3, generator=True)
            yield self.case((2**24 + 3,), 0, dtype).replace(lambd=1.5)
            if dtype != "float16":  # in float16, a correct draw may round to zero
                yield self.case((4096,), 0, dtype).replace(scenario=EXTREMES)
        # Rounded to the dtype, this rate is 0.4% off.
        yield self.case((2**24 + 3,), 0, "bfloat16").replace(lambd=2 + 2**-7)
        yield from (self.case((size + 1,)) for size in (2**19, 2**20))
        for generator in (None, True):  # a seed of 64 bits, as `torch.seed()` gives
            yield self.case((300,)).replace(seed=2**63 + 2**31, generator=generator)
        for size in (1, 2, 3, 5, 64, 255, 1024, 1025, 4097, 32768):
            yield self.case((size,))
        yield self.case((32768,)).replace(generator=True)
        for lambd in (0.01, 0.5, 2, 100.0):
            yield self.case((16384,)).replace(lambd=lambd)
        for lambd in (1e-8, 1e8):  # these show a clamp on the draws that ignores the rate
            yield self.case((1027,)).replace(lambd=lambd)
        for extreme in (0.0, -1.0, "nan", "inf"):
            yield self.case((64,)).replace(lambd=extreme)
        yield from table.layout_cases(self)
        yield from table.degenerate_cases(self)
        # A kernel that wrongly draws 0 three times in 10^8 does so about 30 times in this case.
        yield self.case((2**30 + 5,))
        # These have offsets past 2^31 and 2^32.
        yield from (self.case((rows + 8, 4096), 0, "bfloat16") for rows in (2**19, 2**20))
        yield from (self.case((2**16,)).replace(scenario=how) for how in (STREAMS, OTHER_DEVICE))
        yield self.case((70001, 2))  # more rows than a grid may have

    def standard_cases(self) -> Iterator[Case]:
        """Yield the cases that every benchmark of this op times."""
        return timed_table.standard_flat_cases(self)

"""Judging a problem whose reference has a long Python loop, without tracing every workload.

The oracle replays each of the reference's ops several times. That takes half a minute for a
reference that loops over 64 sequences and 32 heads, and a problem may list dozens of such
workloads. So a call with a long trace that the oracle has passed becomes a *precedent*: it shows
how far this solution's rounding differs from the reference's. A later call that differs little more
passes too. Any other call goes to the oracle, so a precedent never makes a solution wrong.
"""

import torch

from ...frontends.problems.op import PreparedProblemCase
from ...inputs.domains import PLAIN
from ...judging.oracles.bound import as_tensor
from ...judging.oracles.oracle import Results

LONG_TRACE = 2**13  # aten calls
_MARGIN = 2  # a call may differ this many times as much as the precedents


def _differences(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the largest and the RMS difference of one result's elements.

    Each difference is a share of the element's own size plus the RMS of its row, so a large row
    hides nothing in a small one. It is infinite where an integer, a zero, an infinity or NaN is
    not matched exactly.
    """
    actual, expected = torch.atleast_1d(actual, expected.to(actual.device))
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    shares = torch.full_like(is_same, torch.inf, dtype=torch.float64)
    if expected.is_floating_point():
        sizes = expected.double().nan_to_num(0, 0, 0).abs()
        scales = (sizes + sizes.square().mean(-1, keepdim=True).sqrt()) * (sizes > 0)
        shares = (actual.double() - expected.double()).abs() / scales
    shares = shares.nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0)
    return torch.stack([shares.max(), shares.square().mean().sqrt()]).cpu()


class Precedents:
    """How far one solution's results were from the reference's, in the calls that are precedents.

    Attributes:
        uses: The number of calls that have passed by precedent.
    """

    def __init__(self) -> None:
        self._largest: dict[str, torch.Tensor] = {}  # `_differences`, by the result's name
        self.uses = 0

    def _measured(self, prepared: PreparedProblemCase, results: Results) -> dict[str, torch.Tensor]:
        """Return the `_differences` of each result, or nothing if the call cannot be compared so.

        That takes the generator's own values, and results in dtypes that torch can compute with.
        """
        expected = {name: as_tensor(x) for name, x in prepared.device_results().items()}
        has_float8 = any(x.is_floating_point() and x.itemsize == 1 for x in expected.values())
        if prepared.case.values != PLAIN or has_float8:
            return {}
        return {name: _differences(results[name], x) for name, x in expected.items() if x.numel()}

    def add(self, prepared: PreparedProblemCase, results: Results) -> None:
        """Make a call that the oracle has passed a precedent."""
        for name, differences in self._measured(prepared, results).items():
            finite = differences.nan_to_num(0, 0)  # an exact value that differs excuses no other
            self._largest[name] = finite.maximum(self._largest.get(name, finite))

    def let_pass(self, prepared: PreparedProblemCase, results: Results) -> bool:
        """Return whether every result of a call is as close to the reference's as is required."""
        measured = self._measured(prepared, results) if self._largest else {}
        passes = bool(measured) and all(
            bool((differences <= _MARGIN * self._largest.get(name, 0)).all())
            for name, differences in measured.items()
        )
        self.uses += passes
        return passes

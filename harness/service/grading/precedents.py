"""Judging a problem whose reference has a long Python loop, without tracing every workload.

The oracle replays each of the reference's ops several times. That takes half a minute for a
reference that loops over 64 sequences and 32 heads, and a problem may list dozens of such
workloads. So a call with a long trace that the oracle has passed becomes a *precedent*: it shows
how far this solution's rounding differs from the reference's. A later workload that differs little
more passes too. Any other call goes to the oracle, so only the oracle ever rejects a call.
"""

import math

import torch

from ...frontends.problems.op import PreparedProblemCase
from ...judging.oracles.bound import as_tensor
from ...judging.oracles.oracle import Results

LONG_TRACE = 2**13  # aten calls
_MARGIN = 2  # a call may differ this many times as much as the precedents
# Whatever the precedents show, the largest and the RMS difference may be at most so many times the
# dtype's eps. Otherwise one ill-conditioned row would excuse errors in all the others.
_CEILINGS_IN_HALF, _CEILINGS = (2.0, 0.5), (64.0, 16.0)
_CHUNK = 2**22  # elements that are compared at once


def _differences(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the largest and the RMS difference of one result's elements.

    Each difference is a share of the element's own size plus the RMS of its row, so a large row
    hides nothing in a small one. It is infinite where an integer, a zero, an infinity or NaN is
    not matched exactly.
    """
    length = expected.shape[-1] if expected.dim() else 1
    rows = (x.reshape(-1, length).split(math.ceil(_CHUNK / length)) for x in (actual, expected))
    largest = sum_of_squares = 0.0
    for one, other in zip(*rows, strict=True):
        other = other.to(one.device)
        is_same = (one == other) | (one.isnan() & other.isnan())
        shares = torch.full_like(is_same, math.inf, dtype=torch.float64)
        if other.is_floating_point():
            sizes = other.double().nan_to_num(0, 0, 0).abs()
            scales = (sizes + sizes.square().mean(-1, keepdim=True).sqrt()) * (sizes > 0)
            shares = (one.double() - other.double()).abs() / scales
        shares = shares.nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)
        largest = max(largest, float(shares.max()))
        sum_of_squares += float(shares.square().sum())
    return torch.tensor([largest, math.sqrt(sum_of_squares / expected.numel())], device="cpu")


def _ceilings(dtype: torch.dtype) -> torch.Tensor:
    """Return the most that `_differences` may give in a call that passes by precedent."""
    eps = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    return eps * torch.tensor(_CEILINGS_IN_HALF if dtype.itemsize == 2 else _CEILINGS, device="cpu")


def _measured(prepared: PreparedProblemCase, results: Results) -> dict[str, torch.Tensor]:
    """Return the `_differences` of each result, or nothing if the call cannot be compared so.

    It must be one of the problem's workloads, with results in dtypes that torch can compute with.
    """
    expected = {name: as_tensor(x) for name, x in prepared.device_results().items()}
    has_float8 = any(x.is_floating_point() and x.itemsize == 1 for x in expected.values())
    if has_float8 or not prepared.spec.inputs.is_listed(prepared.case):
        return {}
    return {name: _differences(results[name], x) for name, x in expected.items() if x.numel()}


class Precedents:
    """What one solution's precedents allow in its later calls.

    Attributes:
        uses: The number of calls that have passed by precedent.
    """

    def __init__(self) -> None:
        self._allowed: dict[str, torch.Tensor] = {}  # `_differences`, by the result's name
        self._least_elements = math.inf  # of a precedent's largest input
        self.uses = 0

    def add(self, prepared: PreparedProblemCase, results: Results) -> None:
        """Make a call that the oracle has passed a precedent."""
        for name, differences in _measured(prepared, results).items():
            allowed = (_MARGIN * differences).minimum(_ceilings(results[name].dtype))
            self._allowed[name] = allowed.maximum(self._allowed.get(name, allowed))
            self._least_elements = min(self._least_elements, prepared.elements)

    def cover(self, prepared: PreparedProblemCase, results: Results) -> bool:
        """Return whether a call is as large as a precedent, and differs as little as is allowed.

        A smaller call may have a tighter bound.
        """
        is_as_large = prepared.elements >= self._least_elements
        measured = _measured(prepared, results) if is_as_large else {}
        return bool(measured) and all(
            bool((differences <= self._allowed.get(name, 0)).all())
            for name, differences in measured.items()
        )

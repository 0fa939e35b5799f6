"""Running a failing case once more, as it is or with a change to try.

A `KernelTrace` records every operation that runs in Triton's interpreter.
"""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ...devices.triton_internals.interpreting.kernel_trace import KernelTrace, TooLongError
from ...devices.triton_internals.interpreting.overrides import Overrides
from ...devices.triton_internals.interpreting.progress import InterpreterProgress
from ...model.faults import CaseEndedError
from ..checks.calls import FunctionUnderTest
from ..checks.guarded_caller import CallReport, GuardedCaller
from ..checks.guards import Poison
from ..oracles.bound import Expected, error_ratios
from ..oracles.closeness import typical_size
from ..oracles.noise import finite
from ..oracles.values import ValueOracle
from ..prepared_case import PreparedCase
from .accesses import addresses_of

_FAR_BELOW = 20  # an error is far below another that is this many times as large
# The largest error, as a share of a typical element, that is put down to a kernel's using another
# algorithm than the reference.
_FINE_NOISE, _COARSE_NOISE = 1e-3, 5e-2  # in float32, and with any lower precision


class WrongElements(NamedTuple):
    """The wrong elements of the first result that has any, the worst first."""

    result: str  # its name, or "" if no element is wrong
    indices: np.ndarray  # into the flattened result
    addresses: np.ndarray
    error: float  # the largest error, as a share of the largest expected value
    dtype: torch.dtype
    lacks_nan: bool = False  # whether the worst element should have been NaN


class Rerun:
    """Makes one guarded call, recording it in `trace` if one is given, and holds the outcome.

    `report` has the results, or is None if the call did not return. `ended` is the exception that
    ended the case early, if one did. `seconds` is the CPU time of the call and of judging it.
    """

    def __init__(
        self,
        under_test: FunctionUnderTest,
        prepared: PreparedCase,
        poison: Poison,
        trace: KernelTrace | None = None,
    ) -> None:
        self.under_test, self.prepared = under_test, prepared
        self.caller = GuardedCaller(under_test, prepared)
        self.poison = poison
        self.report: CallReport | None = None
        self.ended: CaseEndedError | None = None
        began = time.thread_time()
        try:
            with trace.recording() if trace else contextlib.nullcontext():
                self.report = self.caller.call(poison, prepared.values)
            self.faults = list(self.report.faults)
            if self.report.results is not None and self.oracle:
                # `fresh` is the byte in new memory, by which unwritten elements show.
                (tally,) = self.oracle.check([self.report.results], [poison.fresh])
                self.faults += tally.faults.values()
        except CaseEndedError as ended:
            self.ended, self.faults = ended, list(ended.outcome.faults)
        self.seconds = time.thread_time() - began

    @functools.cached_property
    def oracle(self) -> ValueOracle | None:
        """Return the oracle, or None if the reference raises or the results are random."""
        if self.prepared.contract.raises:
            return None
        oracle = self.under_test.oracle(self.prepared)
        return oracle if isinstance(oracle, ValueOracle) else None

    @property
    def passed(self) -> bool:
        return not (self.ended or self.faults)

    @property
    def read_only(self) -> list[int]:
        """Return the indices of the input tensors that the call may not change."""
        changes, tensors = self.prepared.contract.effects.changes, self.caller.tensors
        kept = (index for index, x in enumerate(tensors) if not self.caller.is_in_scratch(x))
        return [index for index in kept if index not in changes]

    @property
    def is_second_backward(self) -> bool:
        """Return whether the case runs the backward pass a second time on one graph."""
        return getattr(self.prepared, "is_second_backward", False)

    @property
    def raced(self) -> bool:
        """Return whether a program read what another program of the same launch wrote."""
        return bool(self.report and self.report.raced)

    @functools.cached_property
    def bounds(self) -> list[tuple[str, Expected]]:
        """Return each tensor result's bound, widened to leave out errors far below the fault's.

        A kernel with an algorithm of its own is a little outside the bound even where it is right.
        """
        results = (self.report and self.report.results) or {}
        bounds = [
            (name, expected)
            for name, expected in (self.oracle.final() if results and self.oracle else ())
            if torch.is_tensor(results[name]) and expected.values.numel()
        ]
        if self.under_test.tolerance.is_strict:
            return bounds
        typical_sizes, largest_error = {}, 0.0 if self.faults else math.inf
        for name, expected in bounds:
            actual = results[name].detach()[expected.piece]
            # A result with a `table` holds indices, as that of argmax does.
            if actual.is_floating_point() and expected.table is None and not expected.unordered:
                typical_sizes[name] = typical_size(expected.values)
                errors = (actual.double() - expected.values).abs().nan_to_num(math.inf, math.inf)
                worst = float(errors.masked_fill(error_ratios(actual, expected) <= 1, 0).max())
                largest_error = max(largest_error, worst / (typical_sizes[name] or 1.0))
        has_narrow_dtype = self.prepared.case.dtype not in ("float32", "float64")
        # `precisions` are the lower ones, such as tf32, that the kernels were seen to use.
        is_low_precision = self.under_test.precisions or has_narrow_dtype
        share = min(largest_error / _FAR_BELOW, _COARSE_NOISE if is_low_precision else _FINE_NOISE)
        widened = []
        for name, expected in bounds:
            if name in typical_sizes:
                allowed = expected.allowed.clamp(min=share * typical_sizes[name])
                expected = dataclasses.replace(expected, allowed=allowed)
            widened.append((name, expected))
        return widened

    @functools.cached_property
    def wrong(self) -> WrongElements:
        """Return the elements that lie outside `bounds`. Its arrays are empty if there are none."""
        results = (self.report and self.report.results) or {}
        for name, expected in self.bounds:
            actual = results[name].detach()[expected.piece]
            ratios = error_ratios(actual, expected).reshape(-1)
            if count := int(ratios.gt(1).sum()):
                worst = ratios.argsort(descending=True, stable=True)[:count].numpy()
                flat = torch.arange(results[name].numel()).view(results[name].shape)
                indices = flat[expected.piece].reshape(-1).numpy()[worst]
                addresses = addresses_of(actual).reshape(-1)[worst]
                error = finite(actual.double() - expected.values).abs().reshape(-1)[worst].max()
                share = float(error / finite(expected.values).abs().max())
                lacks_nan = bool(expected.values.reshape(-1)[worst[0]].isnan())
                return WrongElements(name, indices, addresses, share, actual.dtype, lacks_nan)
        none = np.zeros(0, np.int64)
        return WrongElements("", none, none, 0.0, getattr(torch, self.prepared.case.dtype))


@contextlib.contextmanager
def overriding(overrides: Overrides, deadline: float) -> Iterator[None]:
    """Run the block with edited kernels or other constants. Raise TooLongError at `deadline`."""
    progress = InterpreterProgress.current

    def on_step() -> None:
        progress.on_step()
        if time.thread_time() > deadline:
            raise TooLongError

    with overrides, dataclasses.replace(progress, on_step=on_step):
        yield

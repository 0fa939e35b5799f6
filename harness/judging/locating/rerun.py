"""Running a failing case once more, as it is or with a change to try."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ...devices.triton_internals.interpreting.overrides import Overrides
from ...devices.triton_internals.interpreting.progress import InterpreterProgress
from ...devices.triton_internals.interpreting.tape import Tape, TooLongError
from ...model.faults import CaseEndedError
from ..checks.calls import Subject
from ..checks.guarded_caller import CallReport, GuardedCaller
from ..checks.guards import Poison
from ..oracles.bound import error_ratios
from ..oracles.noise import finite
from ..oracles.values import ValueOracle
from ..problem import Problem
from .accesses import addresses_of


class WrongElements(NamedTuple):
    """The wrong elements of the first result that has any, the worst first."""

    result: str  # its name, or "" if no element is wrong
    indices: np.ndarray  # into the flattened result
    addresses: np.ndarray
    error: float  # the worst one, as a share of the largest expected value
    dtype: torch.dtype


class Rerun:
    """Makes one guarded call, on a `tape` if one is given, and holds what came of it."""

    def __init__(
        self, subject: Subject, problem: Problem, poison: Poison, tape: Tape | None = None
    ) -> None:
        self.subject, self.problem, self.caller = subject, problem, GuardedCaller(subject, problem)
        self.report: CallReport | None = None
        self.ended: CaseEndedError | None = None
        try:
            with tape.recording() if tape else contextlib.nullcontext():
                self.report = self.caller.call(poison, problem.values)
            self.faults = list(self.report.faults)
            if self.report.results is not None and self.oracle:
                (tally,) = self.oracle.check([self.report.results], [poison.fresh])
                self.faults += tally.faults.values()
        except CaseEndedError as ended:
            self.ended, self.faults = ended, list(ended.outcome.faults)

    @functools.cached_property
    def oracle(self) -> ValueOracle | None:
        """Return the oracle, or None if one call's values are not right or wrong, as with draws."""
        if self.problem.contract.raises:
            return None
        oracle = self.subject.oracle(self.problem)
        return oracle if isinstance(oracle, ValueOracle) else None

    @property
    def passed(self) -> bool:
        return not (self.ended or self.faults)

    @property
    def raced(self) -> bool:
        return bool(self.report and self.report.raced)

    @functools.cached_property
    def wrong(self) -> WrongElements:
        """Return the elements that lie outside the bound."""
        results = (self.report and self.report.results) or {}
        for name, expected in self.oracle.final() if results and self.oracle else ():
            if not torch.is_tensor(results[name]):
                continue
            actual = results[name].detach()[expected.piece]
            ratios = error_ratios(actual, expected).reshape(-1)
            if count := int(ratios.gt(1).sum()):
                worst = ratios.argsort(descending=True, stable=True)[:count].numpy()
                flat = torch.arange(results[name].numel()).view(results[name].shape)
                indices = flat[expected.piece].reshape(-1).numpy()[worst]
                addresses = addresses_of(actual).reshape(-1)[worst]
                error = finite(actual.double() - expected.values).abs().reshape(-1)[worst].max()
                share = float(error / finite(expected.values).abs().max())
                return WrongElements(name, indices, addresses, share, actual.dtype)
        none = np.zeros(0, np.int64)
        return WrongElements("", none, none, 0.0, getattr(torch, self.problem.case.dtype))


@contextlib.contextmanager
def trying(overrides: Overrides, deadline: float) -> Iterator[None]:
    """Run the block with edited kernels or other constants. Raise TooLongError at `deadline`."""
    progress = InterpreterProgress.current

    def on_step() -> None:
        progress.on_step()
        if time.monotonic() > deadline:
            raise TooLongError

    with overrides, dataclasses.replace(progress, on_step=on_step):
        yield

"""One more call of a failing case, as it stands or with a change to try."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...devices.triton_internals.interpreting.state import STATE
from ...devices.triton_internals.interpreting.tape import Tape, TooLongError
from ...model.faults import CaseEndedError
from ..checks.calls import Subject
from ..checks.guards import Poison
from ..checks.trial import Called, Trial
from ..oracles.bound import error_ratios
from ..oracles.noise import finite
from ..oracles.values import ValueOracle
from ..problem import Problem
from .accesses import addresses_of


class Wrong(NamedTuple):
    """The wrong elements of the first result that has any, the worst first."""

    result: str
    indices: np.ndarray  # as if it were flat
    addresses: np.ndarray
    error: float  # as a share of the largest value
    dtype: torch.dtype


class Attempt:
    def __init__(
        self, subject: Subject, problem: Problem, poison: Poison, tape: Tape | None = None
    ) -> None:
        self.subject, self.problem, self.trial = subject, problem, Trial(subject, problem)
        self.called: Called | None = None
        self.ended: CaseEndedError | None = None
        try:
            with tape.recording() if tape else contextlib.nullcontext():
                self.called = self.trial.call(poison, problem.values)
            self.faults = list(self.called.faults)
            if self.called.results is not None and self.oracle:
                (tally,) = self.oracle.check([self.called.results], [poison.fresh])
                self.faults += tally.faults.values()
        except CaseEndedError as ended:
            self.ended, self.faults = ended, list(ended.outcome.faults)

    @functools.cached_property
    def oracle(self) -> ValueOracle | None:
        """None where one call has no values that are right or wrong, as with a sampler."""
        if self.problem.contract.raises:
            return None
        oracle = self.problem.oracle(self.subject.tolerance)
        return oracle if isinstance(oracle, ValueOracle) else None

    @property
    def passed(self) -> bool:
        return not (self.ended or self.faults)

    @property
    def raced(self) -> bool:
        return bool(self.called and self.called.raced)

    @functools.cached_property
    def wrong(self) -> Wrong:
        results = (self.called and self.called.results) or {}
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
                return Wrong(name, indices, addresses, share, actual.dtype)
        none = np.zeros(0, np.int64)
        return Wrong("", none, none, 0.0, getattr(torch, self.problem.case.dtype))


@contextlib.contextmanager
def trying(deadline: float, **changes: Any) -> Iterator[None]:
    """`changes` are the interpreter's `edited` kernels or other `constants`."""

    def on_progress() -> None:
        beat()
        if time.monotonic() > deadline:
            raise TooLongError

    beat = STATE.on_progress
    vars(STATE).update(changes, on_progress=on_progress)
    try:
        yield
    finally:
        vars(STATE).update(on_progress=beat, edited={}, constants={})

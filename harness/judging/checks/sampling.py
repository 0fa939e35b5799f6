"""Judges a random call. Its oracle draws as often as it likes, and guards watch every draw.

The oracle holds the statistical tests, and a draw is one call of the function under test (the
`FunctionUnderTest`) on one test case (the `PreparedCase`). The guards fill the memory around and in
new tensors with known bytes, called poison. A `Tally` is the oracle's finding on one call.
"""

from collections.abc import Sequence

import torch

from ...model.faults import CaseEndedError, Fault, Outcome
from ..oracles.oracle import RandomOracle, Results, Tally
from ..prepared_case import PreparedCase
from .calls import FunctionUnderTest
from .guarded_caller import GuardedCaller, Work
from .guards import NAN
from .values import outcome_from

_CHECKED_CALLS = 8  # the oracle checks this many calls one by one; later ones only feed statistics


class _GuardedSampler:
    """A `Sampler` that calls the implementation under guard, and collects the faults it sees."""

    def __init__(
        self, under_test: FunctionUnderTest, prepared: PreparedCase, oracle: RandomOracle
    ) -> None:
        self._under_test, self._prepared, self._oracle = under_test, prepared, oracle
        self.default_generator = under_test.adapter.default_generator()
        self.generator = (
            under_test.adapter.new_generator() if prepared.call.takes_generator else None
        )
        self.faults: list[Fault] = []
        self._tallies: list[Tally] = []
        self._work: list[Work] = []

    def draw(self, values: Sequence[torch.Tensor] | None = None) -> Results:
        """Return the results of one more call, or end the case if they are plainly wrong.

        The inputs are `values`, or the case's own if that is None.
        """
        prepared, inputs = self._prepared, values
        is_read = [bool(arg.values) for arg in prepared.call.tensors]
        if inputs is None:
            inputs = prepared.values if any(is_read) else []
        called = GuardedCaller(self._under_test, prepared).call(NAN, inputs, self.generator)
        self._work.append(called.work)
        self.faults += called.faults
        if called.results is None:
            raise CaseEndedError(self.outcome())
        if values is None and len(self._tallies) < _CHECKED_CALLS:
            # An argument that the op only overwrites starts out filled like its guard bands.
            poison = [NAN.fresh] if all(is_read) else [NAN.fresh, NAN.around]
            (tally,) = self._oracle.check([called.results], poison)
            self._tallies.append(tally)
            self.faults += tally.faults.values()
            if tally.faults:
                raise CaseEndedError(self.outcome())
        return called.results

    def outcome(self) -> Outcome:
        return outcome_from(self.faults, self._tallies, self._work)


def judge_sampling(
    under_test: FunctionUnderTest, prepared: PreparedCase, oracle: RandomOracle
) -> Outcome:
    """Return the verdict on a case whose results are random."""
    sampler = _GuardedSampler(under_test, prepared, oracle)
    faults = list(oracle.examine(sampler))
    sampler.faults += faults
    return sampler.outcome()

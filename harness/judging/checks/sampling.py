"""Judging an op whose results are random, with guarded memory in every call.

The oracle holds the statistical tests, and calls the function under test as often as it needs. A
`Tally` holds the errors that the oracle found in one call.
"""

from collections.abc import Sequence

import torch

from ...model.faults import CaseEndedError, Fault, Outcome
from ..oracles.oracle import RandomOracle, Results, Tally
from ..prepared_case import PreparedCase
from .calls import FunctionUnderTest
from .guarded_caller import ComputedBy, GuardedCaller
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
        self._computed_by: list[ComputedBy] = []  # for each call: aten's ops, kernels, or both

    def draw(self, values: Sequence[torch.Tensor] | None = None) -> Results:
        """Return the results of one more call, or end the case if they are plainly wrong.

        The inputs are `values`, or the case's own if that is None.
        """
        prepared, inputs = self._prepared, values
        # An argument that the op only writes, such as `out`, has no input distribution (`values`).
        is_read = [bool(arg.values) for arg in prepared.call.tensors]
        if inputs is None:
            inputs = prepared.values if any(is_read) else []
        report = GuardedCaller(self._under_test, prepared).call(NAN, inputs, self.generator)
        self._computed_by.append(report.computed_by)
        self.faults += report.faults
        if report.results is None:
            raise CaseEndedError(self.outcome())
        if values is None and len(self._tallies) < _CHECKED_CALLS:
            # New memory is filled with the byte `fresh`. An argument that the op only overwrites
            # starts out filled like its guard bands, with the byte `around`.
            poison = [NAN.fresh] if all(is_read) else [NAN.fresh, NAN.around]
            (tally,) = self._oracle.check([report.results], poison)
            self._tallies.append(tally)
            self.faults += tally.faults.values()
            if tally.faults:
                raise CaseEndedError(self.outcome())
        return report.results

    def outcome(self) -> Outcome:
        """Return the verdict from all the calls that have been made so far."""
        return outcome_from(self.faults, self._tallies, self._computed_by)


def judge_sampling(
    under_test: FunctionUnderTest, prepared: PreparedCase, oracle: RandomOracle
) -> Outcome:
    """Return the verdict on a case whose results are random."""
    sampler = _GuardedSampler(under_test, prepared, oracle)
    faults = list(oracle.examine(sampler))
    sampler.faults += faults
    return sampler.outcome()

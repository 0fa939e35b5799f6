"""Judging a random call: its oracle draws as often as it likes, and each draw is under guard."""

from collections.abc import Sequence

import torch

from ...model.faults import CaseEndedError, Fault, Outcome
from ..oracles.oracle import Distribution, Results, Tally
from ..problem import Problem
from .calls import Subject
from .guards import NAN
from .trial import Trial, Work
from .values import outcome_from

_CHECKED_DRAWS = 8  # the later ones serve the statistics alone


class _GuardedSampler:
    def __init__(self, subject: Subject, problem: Problem, oracle: Distribution) -> None:
        self._subject, self._problem, self._oracle = subject, problem, oracle
        self.default_generator = subject.adapter.default_generator()
        self.generator = subject.adapter.new_generator() if problem.call.takes_generator else None
        self.faults: list[Fault] = []
        self.tallies: list[Tally] = []
        self.work: list[Work] = []

    def draw(self, values: Sequence[torch.Tensor] | None = None) -> Results:
        problem, given = self._problem, values
        if given is None:
            given = problem.values if any(arg.values for arg in problem.call.tensors) else []
        called = Trial(self._subject, problem).call(NAN, given, self.generator)
        self.work.append(called.work)
        self.faults += called.faults
        if called.results is None:
            raise CaseEndedError(self.outcome())
        if values is None and len(self.tallies) < _CHECKED_DRAWS:
            self.tallies += self._oracle.check([called.results], [NAN.fresh, *self._blank])
            self.faults += self.tallies[-1].faults.values()
            if self.tallies[-1].faults:
                raise CaseEndedError(self.outcome())
        return called.results

    @property
    def _blank(self) -> list[int]:
        """What an argument that is to be overwritten holds until then."""
        return [NAN.around for arg in self._problem.call.tensors if not arg.values]

    def outcome(self) -> Outcome:
        return outcome_from(self.faults, self.tallies, self.work)


def judge_sampling(subject: Subject, problem: Problem, oracle: Distribution) -> Outcome:
    sampler = _GuardedSampler(subject, problem, oracle)
    complaints = list(oracle.examine(sampler))
    sampler.faults += complaints
    return sampler.outcome()

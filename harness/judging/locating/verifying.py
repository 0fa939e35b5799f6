"""Judging an edited kernel in real, guarded calls: on the failing case, and on others like it.

A `Rerun` is one call on a case. `NAN` and the finite `HUGE` are the two poisons.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...devices.triton_internals.interpreting.kernel_trace import TooLongError
from ...devices.triton_internals.interpreting.statements import Source
from ...devices.triton_internals.interpreting.stepping import Replacement, Stepper
from ...model.case import Case
from ...model.faults import FaultClass
from ..checks.guards import HUGE, NAN, Poison
from ..prepared_case import PreparedCase
from .other_cases import similar_cases
from .rerun import Rerun, overriding

_MAX_OTHER_CASES = 12
# Seconds of CPU time; a slower case is left out, unless the failing one is slow too.
_OTHER_CASE_S = 0.7


class Verification(NamedTuple):
    """How an edit fares in real calls."""

    cases_passed: int  # counting the failing case itself
    is_fix: bool  # whether some other case passes, and none speaks against the edit


class Verifier:
    """Judges edits of `sources`, the Triton functions that the failing call `rerun` ran.

    `unshrunk` are larger cases that fail for the same cause. `deadline` is a `time.thread_time()`.
    """

    def __init__(
        self, rerun: Rerun, sources: Mapping[Any, Source], unshrunk: Sequence[Case], deadline: float
    ) -> None:
        self._rerun, self._sources, self._deadline = rerun, sources, deadline
        self._remaining = similar_cases(rerun.prepared, unshrunk)
        self._others: list[PreparedCase] = []
        self._passes_unedited: dict[PreparedCase, bool] = {}
        self._unjudged: set[PreparedCase] = set()

    def others(self) -> Iterator[PreparedCase]:
        """Yield the other cases. Each is made when it is first needed."""
        yield from list(self._others)
        for prepared in itertools.islice(self._remaining, _MAX_OTHER_CASES - len(self._others)):
            self._others.append(prepared)
            yield prepared

    def verify(self, edit: Replacement) -> Verification:
        """Try an edit on the failing case, with two sets of values, and then on the others."""
        prepared, passed = self._rerun.prepared, 1
        if not (self._passes(prepared, NAN, edit) and self._passes(prepared.reseeded, HUGE, edit)):
            return Verification(0, False)
        for other in self.others():
            if passes := self._passes(other, NAN, edit):
                passed += 1
            elif passes is not None and self._must_pass(other):
                self._others.sort(key=lambda x: x is not other)  # try it first next time
                return Verification(passed, False)
        return Verification(passed, passed > 1)

    def _must_pass(self, other: PreparedCase) -> bool:
        """Return whether an edit is to be rejected if the case `other` fails with it.

        It is not if `other` has other arguments or another input distribution than the failing
        case, and fails without the edit too. Such a case may show a second bug.
        """
        case = self._rerun.prepared.case
        if (other.case.args, other.case.values) == (case.args, case.values):
            return True
        if other not in self._passes_unedited:
            self._passes_unedited[other] = bool(self._passes(other, NAN, None))
        return self._passes_unedited[other]

    def _passes(
        self, prepared: PreparedCase, poison: Poison, edit: Replacement | None
    ) -> bool | None:
        """Return whether a call passes, or None if it cannot be judged in the time that is left.

        With None for `edit`, the kernels run unchanged. Faults of the class "contract", such as a
        result of the wrong dtype, are ignored.
        """
        if time.thread_time() > self._deadline or prepared in self._unjudged:
            return None
        function = edit.statement.function if edit else next(iter(self._sources))
        stepper = Stepper([self._sources[function]], edit)
        end = min(time.thread_time() + max(_OTHER_CASE_S, 5 * self._rerun.seconds), self._deadline)
        with contextlib.suppress(Exception, TooLongError), overriding(stepper.overrides, end):
            rerun = Rerun(self._rerun.under_test, prepared, poison)
            # A call that was cut short (`ended`) is judged only if it showed a fault in time.
            if not (rerun.ended and (time.thread_time() > end or not rerun.faults)):
                return all(x.kind.fault_class is FaultClass.CONTRACT for x in rerun.faults)
        self._unjudged.add(prepared)
        return None

"""From many failing cases to a few causes, each with its smallest input.

The simplest failure is *shrunk* first: made smaller and simpler for as long as it still fails. The
unusual properties that remain, such as "a strided x" or a large size, are what the failure *needs*.
Every other failure that has those properties, and that fails in the same way, is put down to the
same cause without being shrunk. A *finding* is the report of one cause.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import UNSET

from ...inputs.op_inputs import OpInputs
from ...inputs.shrinker import shrink
from ...inputs.traits import Trait, explains, is_ordinary, needs
from ...model.case import Case
from ...model.faults import Fault, Kind, Outcome
from ...model.header import Finding
from .labels import label_of
from .severity import severity_of, size_in_words

_SHRINK_S = 20.0  # for one case
# Two errors can have one cause if their patterns (the messages without numbers and names) begin
# with this many equal characters.
_PATTERN_CHARS = 50
_VALUE_KINDS = (Kind.WRONG_VALUE, Kind.NON_FINITE)  # the kinds of fault in a result's values
_MAX_CAUSES = 8  # for one op and kind of fault
_MAX_CAUSES_PAST_DEADLINE = 3  # after the time for shrinking; a new type of error is exempt


@dataclass(eq=False)
class Cause:
    """Failing cases that one shrunk case explains."""

    case: Case  # the shrunk case
    fault: Fault  # of the shrunk case
    needs: list[Trait]  # what the shrunk case could not do without, as in "a strided x"
    failures: dict[Case, Fault] = field(default_factory=dict)
    # The calls that must come first for the fault to show; None if it shows only by chance.
    earlier_calls: Sequence[Case] | None = ()

    @property
    def cases(self) -> list[Case]:
        return list(self.failures)

    def _conditions(self) -> str:
        """Describe what it takes for the fault to show."""
        calls = self.earlier_calls
        if calls is None:
            return "it does not come on every call, so it may be a race or state that is kept"
        if calls:
            which = calls[0].id if len(calls) == 1 else f"{len(calls)} other cases"
            return f"it comes only after {which}, so some state is kept between calls"
        return f"needs {', '.join(need.text for need in self.needs)}" if self.needs else ""

    def finding(self, impl: str, inputs: OpInputs, repro: str, gates: bool = True) -> Finding:
        """Return the cause as a finding, with no line of source yet.

        `repro` is the path of its script, and `gates` says whether it makes the command fail.

        The severity depends on whether any failing case is ordinary, which means that it has no
        special values and no rare layout, dtype or scenario. The size of the error comes from those
        cases, if there are any.
        """
        case, fault, kind = self.case, self.fault, Kind(self.fault.kind)
        failures = {**self.failures, case: fault}
        faults_on_ordinary_input = [
            f for failing, f in failures.items() if is_ordinary(inputs, failing)
        ]
        error = (
            max(f.relative_error or 0.0 for f in faults_on_ordinary_input or failures.values())
            or None
        )
        return Finding(
            impl=impl,
            op=case.op,
            kind=kind,
            category=kind.fault_class,
            severity=severity_of(kind, bool(faults_on_ordinary_input), bool(fault.excused)),
            gates=gates,
            ordinary_input=bool(faults_on_ordinary_input),
            relative_error=error,
            size=size_in_words(error),
            meaning=kind.meaning,
            call=inputs.call_text(case),
            case_id=case.id,
            case=case.to_json(),
            actual=fault.actual,
            expected=fault.expected,
            exception=fault.exception or "",
            pattern=fault.pattern or "",
            launch=fault.launch or "",
            may_race=bool(fault.may_race),
            config=fault.config or "",
            precision=fault.precision or "",
            suggests="; ".join(filter(None, [fault.hint, self._conditions()])),
            dtypes=tuple(sorted({failing.dtype for failing in self.cases})),
            cases=len(self.cases),
            where_note="not looked for, since the case was not shrunk",
            repro=repro,
            cause=label_of(fault, self.needs),
        )


def same_cause(
    inputs: OpInputs, shrunk: Case, shrunk_fault: Fault, case: Case, fault: Fault
) -> bool:
    """Return whether `case` fails in the same way as `shrunk`, and has all that `shrunk` needs."""
    if fault.kind in (Kind.NONDETERMINISTIC, Kind.BATCH_VARIANT):  # these all look alike
        return True
    return _symptoms(shrunk_fault) == _symptoms(fault) and explains(inputs, shrunk, case)


def same_fault_in(outcome: Outcome, fault: Fault) -> Fault | None:
    """Return the fault in `outcome` that can have the same cause as `fault`, or None.

    `outcome` is that of the same call in another dtype. A wrong value may become an infinity in a
    narrower dtype, so those two kinds match each other. Any other kind matches only itself. The
    faults must also have the same error message, and be in the same result of the call.
    """
    kinds = _VALUE_KINDS if fault.kind in _VALUE_KINDS else (fault.kind,)
    alike = (other for kind in (fault.kind, *kinds) if (other := outcome.fault(kind)))
    return next(
        (other for other in alike if _symptoms(other)[:2] == _symptoms(fault)[:2]),
        None,
    )


def _symptoms(fault: Fault) -> tuple[object, ...]:
    """Return what two faults of one kind must share to have one cause, whatever their inputs.

    In order, that is the start of the error message, which of the call's results is wrong, the
    lower precision (such as tf32) that would explain the error, and whether the fault is excused
    because the op did not have to take the input.
    """
    pattern = (fault.pattern or "")[:_PATTERN_CHARS]
    return pattern, fault.result, fault.precision, fault.excused


def _error_type(fault: Fault) -> tuple[object, ...]:
    """Return the fault's exception message and the precision that explains it, if any."""
    return (fault.pattern or "")[:_PATTERN_CHARS], fault.precision


def find_causes(
    inputs: OpInputs,
    failures: Mapping[Case, Fault],
    judge: Callable[[Case], Outcome],
    seconds: float,
) -> list[Cause]:
    """Group failures by their cause, and shrink one case of each group.

    Parameters:
        failures: The failing cases of one op, each with its fault. The faults are of one kind.
        judge: Returns the outcome of any other case.
        seconds: The time for shrinking. After it, a cause keeps its first case unshrunk.
    """
    causes: list[Cause] = []
    deadline = time.monotonic() + seconds

    def known_cause(case: Case, fault: Fault) -> Cause | None:
        return next((c for c in causes if same_cause(inputs, c.case, c.fault, case, fault)), None)

    # Simple cases go first, since they explain the most others. Empty ones show little.
    cases = sorted(failures, key=lambda c: (not c.numel, len(needs(inputs, c)), c.numel, c.id))
    # One case of each type of error goes ahead of the rest, so that no type is crowded out.
    first_of_its_type = {_error_type(failures[c]): c for c in reversed(cases)}.values()
    for case in sorted(cases, key=lambda c: c not in first_of_its_type):
        fault = failures[case]
        cause = known_cause(case, fault)
        left_s = deadline - time.monotonic()
        may_add_more = left_s > 0 or case in first_of_its_type
        max_causes = _MAX_CAUSES if may_add_more else _MAX_CAUSES_PAST_DEADLINE
        if cause is None and len(causes) < max_causes:
            shrunk, shrunk_fault = _shrink(inputs, case, fault, judge, min(_SHRINK_S, left_s))
            cause = known_cause(shrunk, shrunk_fault)
            if cause is None:
                cause = Cause(shrunk, shrunk_fault, needs(inputs, shrunk))
                causes.append(cause)
        # If there is no room for another cause, the case joins the last one of its type.
        alike = [c for c in causes if _error_type(c.fault) == _error_type(fault)]
        (cause or (alike or causes)[-1]).failures[case] = fault
    for cause in list(causes):
        others = (other for other in causes if other is not cause)
        if simpler := next((other for other in others if _subsumes(inputs, other, cause)), None):
            simpler.failures |= cause.failures
            causes.remove(cause)
    return causes


def as_one_cause(
    inputs: OpInputs,
    failures: Mapping[Case, Fault],
    judge: Callable[[Case], Outcome],
    seconds: float,
) -> Cause:
    """Return all the imprecise cases of one op as one cause, shown by the simplest of them."""
    case = min(failures, key=lambda c: (len(needs(inputs, c)), c.numel, c.id))
    shrunk, fault = _shrink(inputs, case, failures[case], judge, seconds)
    return Cause(shrunk, fault, needs(inputs, shrunk), dict(failures))


def _subsumes(inputs: OpInputs, simpler: Cause, other: Cause) -> bool:
    """Return whether `other` is a special case of `simpler`: it fails alike, but needs more."""
    fault = other.fault
    # A term that is dropped from a long sum can look like a lower precision, such as tf32. So the
    # precision that `other` seems to show is ignored if the simpler case shows none.
    if not simpler.fault.precision:
        fault = fault.replace(precision=UNSET)
    is_explained = same_cause(inputs, simpler.case, simpler.fault, other.case, fault)
    return is_explained and not explains(inputs, other.case, simpler.case)


def _shrink(
    inputs: OpInputs, case: Case, fault: Fault, judge: Callable[[Case], Outcome], budget_s: float
) -> tuple[Case, Fault]:
    """Return the smallest case that fails in the same way, with its fault."""
    failing = {case: fault}

    def fails(candidate: Case) -> bool:
        new_fault = judge(candidate).fault(fault.kind)
        if new_fault and _symptoms(new_fault) == _symptoms(fault):
            failing[candidate] = new_fault
        return candidate in failing

    smallest = shrink(inputs, case, fails, budget_s)
    return smallest, failing[smallest]

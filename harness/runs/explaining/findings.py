"""From many failing cases to a few causes, each with its smallest input."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ...inputs.shrinker import explains, needs, shrink
from ...judging.spec import Calls
from ...model.case import Case
from ...model.faults import KINDS, Fault, Kind, Outcome
from ...model.header import Finding
from .labels import label_of

_SHRINK_S = 20.0
_MOST_CAUSES = 8


@dataclass(eq=False)
class Cause:
    case: Case
    fault: Fault
    needs: list[str]
    cases: list[Case] = field(default_factory=list)
    after: Sequence[Case] | None = ()  # the earlier calls that it takes; None if it is by chance

    def _wants(self) -> str:
        if self.after is None:
            return "it does not come on every call, so it may be a race or state that is kept"
        if self.after:
            calls = self.after[0].id if len(self.after) == 1 else f"{len(self.after)} other cases"
            return f"it comes only after {calls}, so some state is kept between calls"
        return f"needs {', '.join(self.needs)}" if self.needs else ""

    def finding(self, impl: str, calls: Calls, repro: str) -> Finding:
        case, fault = self.case, self.fault
        return Finding(
            impl=impl,
            op=case.op,
            kind=fault.kind,
            category=KINDS[fault.kind][0],
            meaning=KINDS[fault.kind][1],
            call=calls.call_text(case),
            case_id=case.id,
            case=case.to_json(),
            actual=fault.actual,
            expected=fault.expected,
            suggests="; ".join(filter(None, [fault.hint, self._wants()])),
            dtypes=tuple(sorted({each.dtype for each in self.cases})),
            cases=len(self.cases),
            repro=repro,
            cause=label_of(fault, self.needs),
        )


def same_cause(calls: Calls, shrunk: Case, its_fault: Fault, case: Case, fault: Fault) -> bool:
    return _gist(its_fault) == _gist(fault) and explains(calls, shrunk, case)


def _gist(fault: Fault) -> tuple[object, ...]:
    """Faults in other results, or with other words, have other causes, whatever the input."""
    worded = fault.kind in (Kind.RAISED, Kind.LAUNCH_LIMIT, Kind.COMPILE_ERROR)
    words = re.sub(r"[\d,]+|'.*?'|torch\.\w+", "", fault.actual)[:50] if worded else ""
    return words, *re.findall(r"^in (the gradient of .*?),", fault.actual), *_precisions(fault)


def _precisions(fault: Fault) -> list[str]:
    return re.findall(r'declare the precision "(\w+)"', fault.hint)


def find_causes(
    calls: Calls, failures: Mapping[Case, Fault], judge: Callable[[Case], Outcome], seconds: float
) -> list[Cause]:
    """`failures` are of one op and kind. `judge` says what is wrong with any other case.

    After `seconds`, causes are named unshrunk.
    """
    causes: list[Cause] = []
    deadline = time.monotonic() + seconds

    def cause_of(case: Case, fault: Fault) -> Cause | None:
        return next((f for f in causes if same_cause(calls, f.case, f.fault, case, fault)), None)

    # Plain cases first, since what they show explains the most; the empty ones show little.
    for case in sorted(failures, key=lambda c: (not c.numel, len(needs(calls, c)), c.numel, c.id)):
        fault = failures[case]
        cause = cause_of(case, fault)
        if cause is None and len(causes) < (_MOST_CAUSES if time.monotonic() < deadline else 3):
            budget_s = min(_SHRINK_S, deadline - time.monotonic())
            shrunk, its_fault = _shrunk(calls, case, fault, judge, budget_s)
            if (cause := cause_of(shrunk, its_fault)) is None:
                causes.append(cause := Cause(shrunk, its_fault, needs(calls, shrunk)))
        (cause or causes[-1]).cases.append(case)
    for cause in list(causes):
        plainer = (c for c in causes if c is not cause and _accounts_for(calls, c, cause))
        if found := next(plainer, None):
            found.cases += cause.cases
            causes.remove(cause)
    return causes


def _accounts_for(calls: Calls, plainer: Cause, other: Cause) -> bool:
    """A term that is dropped from a long sum can pass for lost precision."""
    fault = other.fault if _precisions(plainer.fault) else other.fault.replace(hint="")
    same = same_cause(calls, plainer.case, plainer.fault, other.case, fault)
    return same and not explains(calls, other.case, plainer.case)


def _shrunk(
    calls: Calls, case: Case, fault: Fault, judge: Callable[[Case], Outcome], budget_s: float
) -> tuple[Case, Fault]:
    seen = {case: fault}

    def fails(candidate: Case) -> bool:
        found = judge(candidate).fault(fault.kind)
        if found and _gist(found) == _gist(fault):
            seen[candidate] = found
        return candidate in seen

    smallest = shrink(calls, case, fails, budget_s)
    return smallest, seen[smallest]

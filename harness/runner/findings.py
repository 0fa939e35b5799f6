"""From many failing cases to a few findings: one for each cause, with its smallest input."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..model.case import Case
from ..model.faults import KINDS, Fault, Outcome
from ..specs.rows.row_spec import Spec
from .shrinking import explains, needs, shrink

_SHRINK_S = 20.0
_GROUP_S = 45.0  # for all the causes of one op and kind; after it, causes are named unshrunk
_MOST_CAUSES = 8


@dataclass
class Finding:
    impl: str
    case: Case
    fault: Fault
    needs: list[str]
    cases: list[Case] = field(default_factory=list)
    repro: str = ""  # relative to the run's folder
    after: Sequence[Case] | None = ()  # the earlier calls that it takes; None if it is by chance

    def _wants(self) -> str:
        if self.after is None:
            return "it does not come on every call, so it may be a race or state that is kept"
        if self.after:
            calls = self.after[0].id if len(self.after) == 1 else f"{len(self.after)} other cases"
            return f"it comes only after {calls}, so some state is kept between calls"
        return f"takes {', '.join(self.needs)}" if self.needs else ""

    def to_json(self, spec: Spec) -> dict[str, Any]:
        category, meaning = KINDS[self.fault.kind]
        return {
            **{"impl": self.impl, "op": self.case.op, "kind": self.fault.kind, "class": category},
            **{"meaning": meaning, "call": call_text(spec, self.case), "case_id": self.case.id},
            **{"case": self.case.to_json(), "came": self.fault.came, "due": self.fault.due},
            "suggests": "; ".join(filter(None, [self.fault.hint, self._wants()])),
            "dtypes": sorted({case.dtype for case in self.cases}),
            **{"cases": len(self.cases), "repro": self.repro},
        }


def call_text(spec: Spec, case: Case) -> str:
    tensors = []
    for index, (name, shape) in enumerate(zip(spec.tensors, spec.input_shapes(case), strict=True)):
        notes = [case.layout(index)] * (case.layout(index) != "contiguous")
        notes += [] if spec.random else [spec.recipe_of(case, index)]
        described = f"{case.dtype}[{', '.join(map(str, shape))}]"
        tensors.append(f"{name}: {' '.join([described, *notes])}")
    return f"{case.op}({', '.join([*tensors, *(f'{k}={v}' for k, v in case.args)])})"


def same_cause(spec: Spec, shrunk: Case, its_fault: Fault, case: Case, fault: Fault) -> bool:
    return _gist(its_fault) == _gist(fault) and explains(spec, shrunk, case)


def _gist(fault: Fault) -> str:
    """Exceptions and limits with other words have other causes, whatever the input."""
    worded = fault.kind in ("raised", "launch_limit", "compile_error")
    return re.sub(r"[\d,]+|'.*?'|torch\.\w+", "", fault.came)[:50] if worded else ""


def find_causes(
    impl: str, spec: Spec, failures: Mapping[Case, Fault], judge: Callable[[Case], Outcome]
) -> list[Finding]:
    """`failures` are of one op and kind. `judge` says what is wrong with any other case."""
    findings: list[Finding] = []
    deadline = time.monotonic() + _GROUP_S

    def cause_of(case: Case, fault: Fault) -> Finding | None:
        return next((f for f in findings if same_cause(spec, f.case, f.fault, case, fault)), None)

    # Plain cases first, since what they show explains the most; the empty ones show little.
    for case in sorted(failures, key=lambda c: (not c.numel, len(needs(spec, c)), c.numel, c.id)):
        fault = failures[case]
        finding = cause_of(case, fault)
        if finding is None and len(findings) < _MOST_CAUSES:
            budget_s = min(_SHRINK_S, deadline - time.monotonic())
            shrunk, its_fault = _shrunk(spec, case, fault, judge, budget_s)
            if (finding := cause_of(shrunk, its_fault)) is None:
                findings.append(finding := Finding(impl, shrunk, its_fault, needs(spec, shrunk)))
        (finding or findings[-1]).cases.append(case)
    return findings


def _shrunk(
    spec: Spec, case: Case, fault: Fault, judge: Callable[[Case], Outcome], budget_s: float
) -> tuple[Case, Fault]:
    seen = {case: fault}

    def fails(candidate: Case) -> bool:
        found = judge(candidate).fault(fault.kind)
        if found and _gist(found) == _gist(fault):
            seen[candidate] = found
        return candidate in seen

    smallest = shrink(spec, case, fails, budget_s)
    return smallest, seen[smallest]

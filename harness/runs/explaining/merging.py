"""One wrong line can give NaN in one case, and a stray read in another. That is one finding."""

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ...inputs.shrinker import explains
from ...judging.spec import Calls, Spec
from ...model.case import Case
from ...model.faults import Kind
from ...model.header import Finding

# A fault of memory says more of its cause than the values that follow from it.
_ORDER = (
    Kind.STRAY_WRITE,
    Kind.UNWRITTEN,
    Kind.STRAY_READ,
    Kind.MASKED_LOAD,
    Kind.WRONG_VALUE,
    Kind.NON_FINITE,
)


def _has_one_cause(calls: Calls, one: Finding, other: Finding) -> bool:
    if not (one.where and other.where and {one.kind, other.kind} <= set(_ORDER)):
        return False
    here, there = one.where[0], other.where[0]
    if (here.file, here.line) != (there.file, there.line) or here.is_guess or there.is_guess:
        return False
    if re.sub(r"\d", "", here.why) == re.sub(r"\d", "", there.why):
        return True
    return explains(calls, Case.from_json(one.case), Case.from_json(other.case))


def merged(findings: Sequence[Finding], specs: Mapping[str, Spec]) -> list[Finding]:
    """In their order. Those that are traced to one line, for the same reason, become one."""
    kept: dict[str, list[Finding]] = {}
    for new in sorted(findings, key=lambda f: _ORDER.index(f.kind) if f.kind in _ORDER else 0):
        own, calls = kept.setdefault(new.op, []), specs[new.op].inputs
        if old := next((each for each in own if _has_one_cause(calls, each, new)), None):
            own[own.index(old)] = replace(
                old,
                cases=old.cases + new.cases,
                dtypes=tuple(sorted({*old.dtypes, *new.dtypes})),
                also=tuple(sorted({*old.also, new.kind} - {old.kind})),
            )
        else:
            own.append(new)
    by_script = {finding.repro: finding for own in kept.values() for finding in own}
    return [by_script[finding.repro] for finding in findings if finding.repro in by_script]

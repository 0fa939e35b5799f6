"""Merging findings of different kinds that have one cause.

One wrong line can give NaN in one case and a stray read in another. The user should see it once.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ...inputs.op_inputs import OpInputs
from ...inputs.traits import explains
from ...judging.spec import Spec
from ...model.case import Case
from ...model.faults import Kind
from ...model.header import Finding

# The kinds that can merge. The earliest names the merged finding, since a fault of memory says
# more about its cause than the wrong values that follow from it.
_MERGEABLE = (
    Kind.STRAY_WRITE,
    Kind.UNWRITTEN,
    Kind.STRAY_READ,
    Kind.MASKED_LOAD,
    Kind.WRONG_VALUE,
    Kind.NON_FINITE,
)


def _rank(finding: Finding) -> int:
    return _MERGEABLE.index(finding.kind) if finding.kind in _MERGEABLE else 0


def _have_one_cause(inputs: OpInputs, one: Finding, other: Finding) -> bool:
    if not (one.where and other.where and one.kind in _MERGEABLE and other.kind in _MERGEABLE):
        return False
    if one.precision != other.precision:  # a loss of precision must not hide a wrong result
        return False
    here, there = one.where[0], other.where[0]
    if (here.file, here.line) != (there.file, there.line) or not (here.certain and there.certain):
        return False
    if here.clue and here.clue == there.clue:
        return True
    return explains(inputs, Case.from_json(one.case), Case.from_json(other.case))


def merge_findings(findings: Sequence[Finding], specs: Mapping[str, Spec]) -> list[Finding]:
    """Return the findings in order. Those traced to one line, for the same reason, become one."""
    by_op: dict[str, list[Finding]] = {}
    for new in sorted(findings, key=_rank):
        kept, inputs = by_op.setdefault(new.op, []), specs[new.op].inputs
        if old := next(
            (finding for finding in kept if _have_one_cause(inputs, finding, new)), None
        ):
            kept[kept.index(old)] = replace(
                old,
                cases=old.cases + new.cases,
                dtypes=tuple(sorted({*old.dtypes, *new.dtypes})),
                also=tuple(sorted({*old.also, new.kind} - {old.kind})),
            )
        else:
            kept.append(new)
    by_script = {finding.repro: finding for kept in by_op.values() for finding in kept}
    return [by_script[finding.repro] for finding in findings if finding.repro in by_script]

"""Merging the findings of one op that have one cause.

One wrong line can give NaN in one case and a stray read in another, and a launch that passes no
strides is wrong for each of its tensors. The user should see each cause once.

A *finding* reports one kind of fault, with its smallest failing case. It *gates* if it makes the
command fail. Its `precision` names a lower precision, such as tf32, that would explain its error.
One case `explains` another if the other has all its unusual properties, such as "a strided x", and
sizes at least as large.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ...inputs.op_inputs import OpInputs
from ...inputs.traits import Topic, explains, traits_of
from ...judging.spec import Spec
from ...model.case import Case
from ...model.faults import KINDS_WITH_ERROR_MESSAGE, Kind, Severity
from ...model.header import Finding
from .severity import worst_first

# The kinds that can merge with each other. The earliest names the merged finding, since a fault of
# memory says more about its cause than the wrong values that follow from it.
_MERGEABLE_KINDS = (
    Kind.STRAY_WRITE,
    Kind.UNWRITTEN,
    Kind.STRAY_READ,
    Kind.MASKED_LOAD,
    Kind.WRONG_VALUE,
    Kind.NON_FINITE,
)
# The faults that a kernel may give if it ignores strides.
_IGNORED_STRIDES_KINDS = (Kind.STRAY_WRITE, Kind.STRAY_READ, Kind.WRONG_VALUE, Kind.NON_FINITE)
_MAX_ERROR_GROWTH = 4  # a lower precision may give this many times the error in a larger case


def _merge_order(finding: Finding) -> tuple[object, ...]:
    """Return a sort key that puts first the finding into which others should be merged."""
    by_kind = _MERGEABLE_KINDS.index(finding.kind) if finding.kind in _MERGEABLE_KINDS else 0
    return (
        not finding.gates,
        finding.kind is not Kind.OFFSET_OVERFLOW,
        (finding.severity or Severity.MAJOR).rank,
        by_kind,
        not finding.precision,
    )


def _strided_tensors(inputs: OpInputs, finding: Finding) -> list[str]:
    """Return a phrase such as "a strided x" for each strided tensor of the finding's case.

    The list is empty if the case is also unusual in another way that could cause the fault, such as
    NaN in its input. Half precision does not count as unusual.
    """
    traits = traits_of(inputs, Case.from_json(finding.case))
    if any(trait.topic not in (Topic.STRIDES, Topic.HALF, None) for trait in traits):
        return []
    return [trait.text for trait in traits if trait.topic is Topic.STRIDES]


def _lose_the_same_digits(one: Finding, other: Finding) -> bool:
    """Return whether both need large or tiny values, and one's first line is among the other's.

    For example, a variance that cancels gives wrong values, and NaN once it is negative.
    """
    lines, others = ([(place.file, place.line) for place in f.where] for f in (one, other))
    share_a_line = lines[0] in others or others[0] in lines
    return share_a_line and one.cause == other.cause == Topic.MAGNITUDES


def _have_one_cause(inputs: OpInputs, kept: Finding, new: Finding) -> bool:
    """Return whether `new` reports the same bug as `kept`, which `_merge_order` puts first.

    A finding's `where` lists the source lines that it is traced to, the likeliest first, and its
    `cause` is a short label such as "half precision".
    """
    # On a GPU, an overflow also breaks the ordinary cases that are large enough.
    if kept.kind is Kind.OFFSET_OVERFLOW:
        return inputs.span(Case.from_json(new.case)) > 2**31 and new.kind is not Kind.LAUNCH_LIMIT
    if new.kind is Kind.IMPRECISE:  # rounding may give a wrong value in another case
        is_rounding = bool(kept.precision) or kept.cause == Topic.MAGNITUDES
        return kept.kind is Kind.IMPRECISE or (kept.kind is Kind.WRONG_VALUE and is_rounding)
    if kept.kind in KINDS_WITH_ERROR_MESSAGE:
        # These quote an error message, and `pattern` is that message without numbers and names.
        is_same_line = kept.where[:1] == new.where[:1] and bool(kept.where)
        return new.kind is kept.kind and (kept.pattern == new.pattern or is_same_line)
    if kept.kind not in _MERGEABLE_KINDS or new.kind not in _MERGEABLE_KINDS:
        return (kept.kind, kept.actual, kept.expected) == (new.kind, new.actual, new.expected)
    if kept.precision != new.precision:  # a loss of precision must not hide a far larger error
        if new.precision or not (kept.relative_error and new.relative_error):
            return False
        is_alike = new.relative_error <= _MAX_ERROR_GROWTH * kept.relative_error
        return is_alike and explains(inputs, Case.from_json(kept.case), Case.from_json(new.case))
    if kept.precision:  # the same lower precision explains both
        return True
    # A kernel that ignores strides fails for each strided tensor, and in several ways.
    is_alike = kept.kind is new.kind or {kept.kind, new.kind} <= set(_IGNORED_STRIDES_KINDS)
    if (
        is_alike
        and kept.severity is new.severity
        and all(_strided_tensors(inputs, f) for f in (kept, new))
    ):
        return True
    kept_case, new_case = Case.from_json(kept.case), Case.from_json(new.case)
    if not (kept.where and new.where):
        # Code that is wrong on ordinary values also puts NaN in the wrong places.
        is_symptom = (kept.kind, new.kind) == (Kind.WRONG_VALUE, Kind.NON_FINITE)
        # `where_note` says why no line was found.
        is_same_place = (kept.where, kept.where_note) == (new.where, new.where_note)
        is_explained = kept.ordinary_input and explains(inputs, kept_case, new_case)
        return is_symptom and is_same_place and is_explained
    if {kept.kind, new.kind} == {Kind.WRONG_VALUE, Kind.NON_FINITE} and _lose_the_same_digits(
        kept, new
    ):
        return True
    kept_line, new_line = kept.where[0], new.where[0]
    if (kept_line.file, kept_line.line) != (new_line.file, new_line.line):
        return False
    # `clue` is what was seen to go wrong on the line, without its numbers.
    is_wrong_in_the_same_way = kept_line.clue and kept_line.clue == new_line.clue
    if kept_line.certain and new_line.certain and is_wrong_in_the_same_way:
        return True
    return explains(inputs, kept_case, new_case) or explains(inputs, new_case, kept_case)


def _merged(inputs: OpInputs, kept: Finding, new: Finding, shared_cases: int) -> Finding:
    """Return `kept` with the cases of `new`, and with any other tensor whose strides matter.

    `shared_cases` is the number of cases that both have, since a case may have several faults.
    `suggests` is the text on what the failures have in common, and `also` lists the other kinds.
    """
    others = [text for text in _strided_tensors(inputs, new) if text not in kept.suggests]
    suggests = kept.suggests
    if others and _strided_tensors(inputs, kept):
        suggests += f"; also with {' and '.join(others)}"
    return replace(
        kept,
        suggests=suggests,
        cases=kept.cases + new.cases - shared_cases,
        dtypes=tuple(sorted({*kept.dtypes, *new.dtypes})),
        also=tuple(sorted({*kept.also, new.kind} - {kept.kind})),
    )


def merge_findings(
    findings: Sequence[Finding],
    specs: Mapping[str, Spec],
    failing: Mapping[str, Sequence[Case]] | None = None,
) -> list[Finding]:
    """Return one finding for each cause, the worst first.

    `failing` has each finding's cases, by the path of its script, so that none is counted twice.
    """
    cases = {f.repro: set((failing or {}).get(f.repro, ())) for f in findings}
    by_op: dict[str, list[Finding]] = {}
    for new in sorted(findings, key=_merge_order):
        kept, inputs = by_op.setdefault(new.op, []), specs[new.op].inputs
        old = next((f for f in kept if _have_one_cause(inputs, f, new)), None)
        if old is None:
            kept.append(new)
        # The cases of an `info` finding are no failures, and are not added to a worse finding's.
        elif new.severity is not Severity.INFO or old.severity is Severity.INFO:
            shared_cases = len(cases[old.repro] & cases[new.repro])
            kept[kept.index(old)] = _merged(inputs, old, new, shared_cases)
            cases[old.repro] |= cases[new.repro]
    by_script = {finding.repro: finding for kept in by_op.values() for finding in kept}
    return worst_first(by_script[f.repro] for f in findings if f.repro in by_script)

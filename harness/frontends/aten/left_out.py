"""Why a check leaves out some of the aten ops that a library registers."""

import collections
from collections.abc import Mapping, Sequence

from reports.groups import abbreviated_list
from reports.verdict import counted

from ...model.settings import Settings
from . import catalogue, schemas

NOT_CHOSEN = "--op does not choose it"
_NOT_LISTED = "the chosen cases do not call it"


def _reason(op: str, settings: Settings) -> str:
    """Return why the run has no case for this aten overload."""
    if settings.op and not settings.chooses(op):
        return NOT_CHOSEN
    if schemas.overload(op) is None:
        return "this version of torch has no such overload"
    if settings.cases or settings.failed or not settings.op:  # `--cases`, `--failed`, or no `--op`
        return _NOT_LISTED
    if reason := catalogue.index().left_out.get(op):
        return f"the catalogue leaves it out: {reason}"
    if settings.dtype:
        return f"it has no case in {' or '.join(settings.dtype)}"
    return "the library's declarations leave it no case"


def by_reason(ops: Sequence[str], settings: Settings) -> dict[str, list[str]]:
    """Group registered ops that have no case in a check by the reason for that."""
    groups = collections.defaultdict(list)
    for op in ops:
        groups[_reason(op, settings)].append(op)
    return dict(groups)


def notes(impl: str, groups: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a note on the ops that the user asked for but that have no case, if there are any.

    `groups` is the result of `by_reason`.
    """
    unrequested_reasons = (NOT_CHOSEN, _NOT_LISTED)
    ops = sorted(
        op
        for reason, members in groups.items()
        if reason not in unrequested_reasons
        for op in members
    )
    if not ops:
        return []
    return [
        f"{impl} also registers {counted(len(ops), 'op')} with no case here: "
        f"{abbreviated_list(ops, 4)}. The report gives the reason for each."
    ]

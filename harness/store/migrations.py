"""Reading stored runs of earlier formats. This is the only code that knows those formats.

A run has a record for each case (one input for one op). A fault is one way in which a case failed,
and a finding is the report of one bug, with the places in the source that may cause it.

Format 2 added fields to format 1 and changed none. Format 3 gives a case that was not checked an
`obstacle`, a code for the reason, where the earlier ones have only a `reason` in words. It also
gives each place of a finding the flag `certain`, where the earlier ones mark a guess only by the
opening words of its `why`.

A fault or a finding that quotes an error now has the fields `exception`, `launch` and `pattern`
(the message without its numbers and names). In older runs, these are read from the message, which
is a fault's `actual` and a finding's `came`.
"""

import re
from typing import Any

from ..model.faults import KINDS_WITH_ERROR_MESSAGE, Fault, Kind, Obstacle, Status
from ..model.foreign_messages import pattern_of
from ..model.record import Record

# The reasons as formats 1 and 2 worded them. The first pattern that matches wins.
_REASONS_BEFORE_3 = {
    r"--budget gives more": Obstacle.BUDGET,
    r"has hung \d+ times": Obstacle.HANGS,
    r"^too little memory": Obstacle.MEMORY,
    r"^needs (two cards|a card: (streams|over 2\^21))": Obstacle.NO_GPU,
    r"than the interpreter can bear": Obstacle.TOO_MANY_PROGRAMS,
    r"^needs a card": Obstacle.NOT_EMULATED,
    r"^(the reference|its functional form) raises": Obstacle.REFERENCE_REFUSES,
    r"leaves every value open|may pick any of|depends on its rounding": Obstacle.NO_SINGLE_ANSWER,
    r"^gradients were not checked": Obstacle.NO_BACKWARD,
}


def upgrade_header(header: dict[str, Any]) -> dict[str, Any]:
    """Bring the contents of a `run.json` to the present format, in place, and return them."""
    for finding in header.get("findings", ()):
        if finding["kind"] in KINDS_WITH_ERROR_MESSAGE and "pattern" not in finding:
            finding["came"], fields = _split_error(finding["kind"], finding.get("came", ""))
            finding.update(fields)
        for place in finding.get("where", ()):
            place.setdefault("certain", not place["why"].startswith("only a guess: "))
    return header


def upgrade_records(records: list[Record], version: int) -> list[Record]:
    """Return the records of a run of that format version as the present format has them."""
    records = [_with_error_fields(record) if record.faults else record for record in records]
    return records if version >= 3 else list(map(_with_obstacle, records))


def _split_error(kind: str, text: str) -> tuple[str, dict[str, str]]:
    """Split the text of an old fault into its message and the fields that are now stored apart.

    Those are `pattern` and, where they apply, `launch` (a kernel launch in words) and `exception`.
    """
    message, _, launch = text.partition("; the launch is ")
    fields = {"pattern": pattern_of(message)}
    if launch:
        fields["launch"] = launch
    if kind == Kind.RAISED:
        fields["exception"] = message.partition(":")[0].rpartition(".")[2]
    return message, fields


def _with_error_fields(record: Record) -> Record:
    """Return the record with `pattern`, `exception` and `launch` added to faults that lack them."""

    def upgraded(fault: Fault) -> Fault:
        if fault.kind not in KINDS_WITH_ERROR_MESSAGE or isinstance(fault.pattern, str):
            return fault
        message, fields = _split_error(fault.kind, fault.actual)
        return fault.replace(actual=message, **fields)

    return record.replace(faults=tuple(map(upgraded, record.faults)))


def _with_obstacle(record: Record) -> Record:
    """Return the record, with an `obstacle` read from its `reason` if it was not checked."""
    if record.status != Status.NOT_CHECKED or record.obstacle:
        return record
    for pattern, obstacle in _REASONS_BEFORE_3.items():
        if re.search(pattern, record.reason):
            return record.replace(obstacle=obstacle)
    return record.replace(obstacle=Obstacle.HARNESS)

"""Reading the runs of earlier formats. This is the only code that knows them.

Format 2 added fields to format 1 and changed none. Format 3 gives a case that was not checked an
`obstacle`, where the earlier ones have only a `reason` in words. It also gives each place of a
finding `certain`, where the earlier ones mark a guess only by the opening of its `why`.

A fault or a finding that quotes an error and has no `pattern` dates from when its text alone held
the exception and the launch, so these are read from the text.
"""

import re
from typing import Any

from ..model.faults import KINDS_WITH_ERROR, Fault, Kind, Obstacle, Status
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
        if finding["kind"] in KINDS_WITH_ERROR and "pattern" not in finding:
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
    """Return an old fault's message without its launch, and the fields that its text implies."""
    message, _, launch = text.partition("; the launch is ")
    fields = {"pattern": pattern_of(message)}
    if launch:
        fields["launch"] = launch
    if kind == Kind.RAISED:
        fields["exception"] = message.partition(":")[0].rpartition(".")[2]
    return message, fields


def _with_error_fields(record: Record) -> Record:
    def upgraded(fault: Fault) -> Fault:
        if fault.kind not in KINDS_WITH_ERROR or isinstance(fault.pattern, str):
            return fault
        message, fields = _split_error(fault.kind, fault.actual)
        return fault.replace(actual=message, **fields)

    return record.replace(faults=tuple(map(upgraded, record.faults)))


def _with_obstacle(record: Record) -> Record:
    if record.status != Status.NOT_CHECKED or record.obstacle:
        return record
    for pattern, obstacle in _REASONS_BEFORE_3.items():
        if re.search(pattern, record.reason):
            return record.replace(obstacle=obstacle)
    return record.replace(obstacle=Obstacle.HARNESS)

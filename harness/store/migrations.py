"""Reading the records of earlier formats. This is the only code that knows them.

Format 2 added fields to format 1 and changed none. Format 3 gives a case that was not checked an
`obstacle`, where the earlier ones have only a `reason` in words.
"""

import re
from typing import Any

from ..model.faults import Obstacle, Status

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


def upgraded(record: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a stored record of that format version as the present format has it."""
    if version >= 3 or record["status"] != Status.NOT_CHECKED or "obstacle" in record:
        return record
    reason = record.get("reason", "")
    found = (each for pattern, each in _REASONS_BEFORE_3.items() if re.search(pattern, reason))
    return {**record, "obstacle": next(found, Obstacle.HARNESS).value}

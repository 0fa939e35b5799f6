"""Facts about a fault that only its wording holds, since `Fault` has no field for them.

Every match of a fault's text is here, so that rewording a message affects only this module.
"""

import re

from ...model.faults import Fault, Kind

_WITH_A_MESSAGE = (Kind.RAISED, Kind.LAUNCH_LIMIT, Kind.COMPILE_ERROR)


def exception_type(fault: Fault) -> str:
    """Return the name of the exception, for a fault that reports one."""
    return fault.actual.partition(":")[0]


def message_pattern(fault: Fault) -> str:
    """Return the start of an error's message, without its numbers, quoted names and dtypes."""
    if fault.kind not in _WITH_A_MESSAGE:
        return ""
    return re.sub(r"[\d,]+|'.*?'|torch\.\w+", "", fault.actual)[:50]


def wrong_gradient(fault: Fault) -> str:
    """Return the name of the gradient that is wrong, or "" if the fault is not in a gradient."""
    match = re.match(r"in (the gradient of .*?),", fault.actual)
    return match[1] if match else ""


def explaining_precisions(fault: Fault) -> tuple[str, ...]:
    """Return the lower precisions, such as "tf32", that would explain the error."""
    return tuple(re.findall(r'declare the precision "(\w+)"', fault.hint))


def without_numbers(text: str) -> str:
    return re.sub(r"[\d,]+", "", text)

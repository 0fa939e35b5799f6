"""Lines of the user's source, as a fault's report shows them."""

import linecache

from ...devices.triton_internals.interpreting.kernel_trace import Line
from ...model.faults import Place


def place_of(line: Line, why: str, is_host_code: bool = False) -> Place:
    """Return a line with its source text and `why` it is suspected, for a fault's report."""
    source = linecache.getline(line.file, line.line).strip()[:200]
    return Place(line.file, line.line, "" if is_host_code else line.function, why, source)

"""The cases that `--shape` chose, as text: each one's time, and what explains it."""

import math
from collections.abc import Iterator, Sequence

import msgspec
import pandas as pd

from reports import kernels, text

from ..model.record import Record
from .summary import ARITHMETIC_FIELDS, TIMING_FIELDS
from .terminal import SHOWN_ROWS, say, show_table


def show_timings(records: Sequence[Record]) -> None:
    """Print a table of the times, and then what explains each of the first few."""
    arithmetic = [f for f in ARITHMETIC_FIELDS if any(getattr(r, f) for r in records)]
    fields = [*TIMING_FIELDS, *arithmetic]
    cells = [[text.cell_text(f, getattr(r, f) or math.nan) for f in fields] for r in records]
    show_table(list(map(text.title_of, fields)), cells, text_columns=2)
    explained = [
        (record, lines) for record in records if (lines := list(_explanation_lines(record)))
    ]
    for record, lines in explained[:SHOWN_ROWS]:
        say(f"\n{record.impl}: {record.case_id}", "bold")
        for line in lines:
            say(line)
        if record.kernels:
            case = pd.DataFrame({"kernels": [msgspec.to_builtins(record.kernels)]})
            table = kernels.without_empty_columns(kernels.kernel_table(case, [])[kernels.SHOWN])
            show_table(list(map(text.title_of, table.columns)), text.cells(table))
    if (more := len(explained) - SHOWN_ROWS) > 0:
        say(f"\n`harness report` explains the other {more}.")
    if explained:
        say()


def _explanation_lines(record: Record) -> Iterator[str]:
    """Yield the lines that explain a time: what limits it, its extra memory, its graph time."""
    if record.limit:  # the resource that limits its speed
        yield f"limited by {record.limit}: {record.limit_evidence}"
    elif record.kernels:
        yield "the figures show no single limit"
    if record.extra_bytes is not None:
        aten = record.aten_extra_bytes
        of_aten = "" if aten is None else f"; aten: {kernels.bytes_text(aten)}"
        yield f"extra memory: {kernels.bytes_text(record.extra_bytes)}{of_aten}"
    if record.graph_time_us:
        of_aten = f"; aten: {us:.3g} us" if (us := record.aten_graph_time_us) else ""
        yield f"in a CUDA graph: {record.graph_time_us:.3g} us{of_aten}"
    if record.graph_note:
        yield f"not timed in a CUDA graph: {record.graph_note}"
    # `kernels` describes the kernels that the call ran, and `launches` is the profiler's count.
    if record.kernels and record.launches is None:
        yield "the profiler gave no trace, so only Triton's kernels are listed, with no times"
    if record.profile_note:
        yield record.profile_note

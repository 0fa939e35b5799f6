"""The table that ends a session of benchmarks: each op against aten."""

import collections
import statistics
from collections.abc import Sequence

from harness.model.faults import Status
from harness.model.record import Measure, Record
from reports.kernels import bytes_text


def _mean(values: Sequence[float | None], template: str) -> str:
    """Return the geometric mean in `template`, ignoring None and 0, or "" if no value is left."""
    known = [value for value in values if value]
    return template.format(statistics.geometric_mean(known)) if known else ""


def _row(records: Sequence[Record]) -> dict[str, str]:
    """Return the cells of one implementation's timed cases of one op."""
    speedups = [record.speedup for record in records if record.speedup]
    speedups_in_cuda_graphs = [
        r.aten_graph_time_us / r.graph_time_us
        for r in records
        if r.graph_time_us and r.aten_graph_time_us
    ]
    with_aten = [record for record in records if record.aten_time_us] or records
    extra = [record.extra_bytes for record in records if record.extra_bytes is not None]
    aten_extra = [r.aten_extra_bytes for r in records if r.aten_extra_bytes is not None]
    # A record's `limit` is the resource that limits its speed.
    limits = collections.Counter(record.limit for record in records if record.limit)
    return {
        "op": records[0].op,
        "impl": records[0].impl,
        "cases": str(len(records)),
        "time (us)": _mean([record.time_us for record in with_aten], "{:,.1f}"),
        "aten's": _mean([record.aten_time_us for record in with_aten], "{:,.1f}"),
        "speedup": _mean(speedups, "{:.2f}x"),
        "worst": f"{min(speedups):.2f}x" if speedups else "",
        "in graphs": _mean(speedups_in_cuda_graphs, "{:.2f}x"),
        "extra memory": bytes_text(max(extra)) if extra else "",
        # The trailing space keeps this key apart from the one for aten's time.
        "aten's ": bytes_text(max(aten_extra)) if aten_extra else "",
        "usual limit": "".join(f"{limit} ({count})" for limit, count in limits.most_common(1)),
    }


def speed_lines(records: Sequence[Record]) -> list[str]:
    """Return the table's lines, with a row for each op and implementation that was timed."""
    groups = collections.defaultdict(list)
    for record in records:
        if (record.measure, record.status) == (Measure.LATENCY, Status.PASS) and record.time_us:
            groups[record.op, record.impl].append(record)
    if not (rows := [_row(groups[key]) for key in sorted(groups)]):
        return []
    columns = []
    for title in rows[0]:
        if any(cells := [row[title] for row in rows]):
            align = str.ljust if title in ("op", "impl", "usual limit") else str.rjust
            width = max(map(len, [title, *cells]))
            columns.append([align(cell or "-", width) for cell in (title.strip(), *cells)])
    table = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    return [*table, "Times and speedups are geometric means. --benchmark-verbose lists every case."]

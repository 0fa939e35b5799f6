"""Whether an op has become more expensive when each call has a shape that it has not seen.

Host times are noisy, so only a large change counts: it must exceed both a factor and a margin.
"""

from ...model.record import Record

_NEW_SHAPE_FACTOR = 1.5
_NEW_SHAPE_MARGIN_US = 5.0
_FIRST_CALL_FACTOR = 3.0
_FIRST_CALL_MARGIN_US = 500_000.0


def has_changing_shape_times(record: Record) -> bool:
    """Return whether the record holds the timings of calls that each had a new shape."""
    return record.builds is not None and (record.aten_changing_host_us or 0) > 0


def describe_slowdown(before: Record, now: Record) -> str:
    """Describe how `now` is worse than `before`, or return "". Both were timed on new shapes.

    `builds` counts the kernels that were compiled or loaded. If aten's host time has grown too, the
    host is taken to be slower, and that much is allowed for.
    """
    if (now.builds or 0) > (before.builds or 0):
        return f"new shapes compile or load {now.builds} kernels, up from {before.builds}"
    assert now.aten_changing_host_us and before.aten_changing_host_us
    host_slowdown = max(1.0, now.aten_changing_host_us / before.aten_changing_host_us)
    for field, what, factor, margin_us in (
        ("changing_host_us", "a call on a new shape", _NEW_SHAPE_FACTOR, _NEW_SHAPE_MARGIN_US),
        ("first_call_us", "the first call", _FIRST_CALL_FACTOR, _FIRST_CALL_MARGIN_US),
    ):
        old, new = getattr(before, field) or 0, getattr(now, field) or 0
        expected = old * host_slowdown
        if new > max(factor * expected, expected + margin_us):
            return f"{what} takes the host {new:,.0f} us, and took {old:,.0f}"
    return ""

"""Latency beside the reference's. A case is judged before and after it is timed."""

from typing import Any

import pytest

from .device_clock import DEVICE_CLOCK
from .engine import Engine, SuiteCase

# The fields of a timing that go into pytest-benchmark's `extra_info`. Aten's gets the first two.
_FACTS = (
    *("evidence", "method", "host_us", "speedup", "gbps", "share_of_copy", "flags"),
    # `limit` names the resource that limits the kernel's speed.
    *("limit", "launches", "extra_bytes", "aten_extra_bytes"),
    *("graph_time_us", "aten_graph_time_us"),
)


@pytest.mark.parametrize("series", ["kernel", "aten"])
def test_latency(engine: Engine, benchmark: Any, timed_case: SuiteCase, series: str) -> None:
    """Time a case, and report the kernel's or aten's samples to pytest-benchmark."""
    record = engine.time(timed_case)
    if series == "kernel":
        engine.require_pass(timed_case, record)
    samples = record.samples_us if series == "kernel" else record.aten_samples_us
    if not samples:
        pytest.skip("the case was not timed")
    facts = _FACTS if series == "kernel" else _FACTS[:2]
    benchmark.group = timed_case.case.id
    benchmark.extra_info.update({name: getattr(record, name) for name in facts})
    DEVICE_CLOCK.replay(benchmark, samples)

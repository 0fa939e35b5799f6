"""A call must not return while its work is still running on another stream."""

from types import SimpleNamespace

import pytest

from conftest import needs_gpu
from harness.devices.vendors.adapters import Cuda
from harness.judging.checks.side_streams import SideStreams

ON_A_SIDE_STREAM = """
import functools, torch, harness
SPECS = [harness.Op(n, lambda x: x * 2, {"x": "M N"}) for n in ("joined", "unjoined")]
side = functools.cache(torch.cuda.Stream)
def unjoined(x):
    side().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side()):
        return x.detach() * 2
def joined(x):
    out = unjoined(x)
    torch.cuda.current_stream().wait_stream(side())
    out.record_stream(torch.cuda.current_stream())
    return out
"""


@needs_gpu
@pytest.mark.parametrize("command", ["check", "bench"])
def test_work_that_is_left_on_another_stream_is_a_fault(project, command):
    (project.folder / "mine.py").write_text(ON_A_SIDE_STREAM)
    flags = ("--spec=mine.py", "--impl=mine.py", "--shape=M=512,N=1024", "--dtype=fp32")
    answer = project.json(command, *flags)
    rows = answer["accuracy"] or answer["latency"]
    assert answer["exit_status"] == 1
    assert {row["op"] for row in rows if row["fault"]} == {"unjoined"}


class MockStream:
    is_busy, waits_for = False, None

    def synchronize(self):
        self.is_busy = False
        if self.waits_for:
            self.waits_for.synchronize()

    def query(self):
        return not self.is_busy


@pytest.mark.parametrize("joins", [True, False])
def test_another_stream_is_held_up_so_that_luck_plays_no_part(joins):
    callers, side = MockStream(), MockStream()
    current = [callers]

    class MockGpu(Cuda):
        module = SimpleNamespace(
            current_stream=lambda: current[-1], is_current_stream_capturing=lambda: False
        )

        def __init__(self):
            pass

        def hold(self):
            current[-1].is_busy = True

    streams = SideStreams(MockGpu())
    streams.note_work()
    assert not callers.is_busy
    current.append(side)
    streams.note_work()
    callers.waits_for = side if joins else None
    assert streams.are_still_running() is not joins

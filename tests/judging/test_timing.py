"""The timer's logic, on a mock GPU whose events read the host's clock; and on a real one."""

import contextlib
import gc
import random
import shutil
import sys
import time
import weakref
from types import SimpleNamespace

import pytest
import torch

from conftest import KERNELS, needs_gpu
from harness.devices.vendors.adapters import Gpu, adapter_for
from harness.devices.vendors.facts import VENDORS
from harness.frontends.loading import load_specs
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.judging.timing import clocks, measure, rounds
from harness.judging.timing.bandwidth import Bandwidth
from harness.judging.timing.intervals import is_tight, median_interval
from harness.judging.timing.measure import time_case, warm

sys.path.insert(0, str(KERNELS))
import plain_torch

SPEC = load_specs()["log_softmax"]


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    """The host's clock is too noisy for a tight interval, so each timing would use all its time."""
    monkeypatch.setattr(rounds, "_BUDGET_S", 0.02)


class Event:
    def __init__(self, enable_timing):
        pass

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        pass

    def query(self):
        return False

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


class MockGpu(Gpu):
    device = torch.device("cpu")

    def __init__(self, events=Event, throttles=()):
        super().__init__(VENDORS["cuda"])
        self.events, self.throttles = events, iter(throttles)

    @property
    def module(self):
        return SimpleNamespace(
            Event=self.events,
            Stream=lambda: SimpleNamespace(wait_stream=lambda other: None),
            stream=contextlib.nullcontext,
            current_stream=lambda: None,
            _sleep=lambda cycles: None,
            synchronize=lambda: None,
            empty_cache=lambda: None,
            memory_allocated=lambda: 2**22,
            device_count=lambda: 1,
            mem_get_info=lambda: (2**23, 2**23),
        )

    def cache_bytes(self):
        return 2**16

    def throttled(self):
        return next(self.throttles, False)


def timed(function, gpu, shape=(64, 512)):
    return time_case({"it": FunctionUnderTest(SPEC, function, gpu)}, SPEC.case(shape))["it"]


def test_the_interval_holds_the_median_19_times_in_20():
    draw = random.Random(0)
    for count in (7, 12, 40):
        intervals = [median_interval([draw.gauss(0, 1) for _ in range(count)]) for _ in range(2000)]
        assert sum(low <= 0 <= high for _, low, high in intervals) >= 1900
    assert is_tight([100.0, 100.5] * 4, 0.01)
    assert not is_tight([100.0, 105.0] * 4, 0.01)
    assert median_interval(range(1101)) == (550, 517, 583)  # 2^1101 is past the range of a float


def test_a_right_kernel_gets_its_figures_and_throttled_rounds_are_dropped():
    gpu = MockGpu(throttles=[True, True])
    warm(FunctionUnderTest(SPEC, plain_torch.log_softmax, gpu), SPEC.case((64, 512)))
    figures = timed(plain_torch.log_softmax, gpu).figures
    assert figures["method"] == clocks.EVENTS
    assert figures["bytes_moved"] == 2 * 64 * 512 * 4
    assert figures["time_low_us"] <= figures["time_us"] <= figures["time_high_us"]
    assert figures["speedup"] == pytest.approx(figures["aten_time_us"] / figures["time_us"])
    assert figures["dropped"] == 2


def test_a_case_that_crowds_the_gpu_leaves_no_tensor_behind(monkeypatch):
    def noted(*arguments):
        prepared_cases.append(weakref.ref(prepared := prepare_case(*arguments)))
        return prepared

    prepared_cases, prepare_case = [], measure.prepare_case
    monkeypatch.setattr(measure, "prepare_case", noted)
    gc.disable()
    try:
        assert timed(plain_torch.log_softmax, MockGpu()).figures
        assert [prepared() for prepared in prepared_cases] == [None]
    finally:
        gc.enable()


def test_a_kernel_that_finds_no_room_beside_the_others_is_timed_alone(project, tmp_path):
    (kernel := tmp_path / "crowded.py").write_text(
        "import torch\n"
        "calls = []\n"
        "def logsumexp(x, dim, keepdim=False):\n"
        "    calls.append(None)\n"
        "    if len(calls) == 1:\n"
        "        raise torch.OutOfMemoryError('out of memory')\n"
        "    return torch.logsumexp(x, dim, keepdim)\n"
    )
    sides = ("--impl", kernel, "--impl", KERNELS / "plain_torch.py")
    case = ("--op", "logsumexp", "--dtype", "fp32", "--shape", "8x64")
    answer = project.json("bench", "--vendor", "cpu", *sides, *case)
    assert answer["exit_status"] == 0
    assert {row["impl"] for row in answer["timings"]} == {"crowded", "plain_torch"}


def test_failing_events_fall_back_on_wall_time_and_say_so():
    def broken(enable_timing):
        raise RuntimeError("no events")

    assert timed(plain_torch.log_softmax, MockGpu(broken)).figures["method"] == clocks.WALL


def test_a_wrong_kernel_is_not_timed():
    timing = timed(lambda x, dim: torch.zeros_like(x), MockGpu())
    assert (timing.outcome.status, timing.figures) == ("fault", {})


def test_a_kernel_that_goes_wrong_while_timed_gets_no_speedup():
    calls = []

    def tires(x, dim):
        calls.append(None)
        return x.log_softmax(dim) if len(calls) < 5 else x.clone()

    timing = timed(tires, MockGpu())
    assert timing.outcome.status == "fault"
    assert "speedup" not in timing.figures


@pytest.mark.parametrize("honest_calls", [0, 4])
def test_a_cached_result_is_a_fault(honest_calls):
    cache, calls = {}, []

    def remembers(x, dim):
        calls.append(None)
        key = (x.data_ptr(), x._version) if len(calls) > honest_calls else len(calls)
        return cache[key] if key in cache else cache.setdefault(key, x.log_softmax(dim))

    timing = timed(remembers, MockGpu())
    assert timing.outcome.status == "fault"
    assert ("cached_result" in timing.figures.get("flags", ())) == bool(honest_calls)
    assert "speedup" not in timing.figures


def test_a_time_that_beats_the_memory_is_flagged(monkeypatch):
    for gbps, beats in ((1e-6, True), (1e6, False)):
        monkeypatch.setattr(measure, "bandwidth_of", lambda _, n=gbps: Bandwidth(n, n, n))
        figures = timed(plain_torch.log_softmax, MockGpu()).figures
        assert ("beats_memory" in figures["flags"], "speedup" in figures) == (beats, not beats)


def test_work_that_outlasts_the_last_event_is_flagged():
    gpu, pending = MockGpu(), []
    gpu.synchronize = lambda: pending and (time.sleep(0.02), pending.clear())
    figures = timed(lambda x, dim: pending.append(x) or x.log_softmax(dim), gpu).figures
    assert ("hidden_work" in figures["flags"], "speedup" in figures) == (True, False)


def test_a_call_that_waits_for_the_device_is_timed_and_labelled():
    waited = []

    class RunsDry(Event):
        def record(self):
            super().record()
            self.waits_before = len(waited)

        def query(self):
            return len(waited) > self.waits_before

    figures = timed(lambda x, dim: waited.append(1) or x.log_softmax(dim), MockGpu(RunsDry)).figures
    assert ("synchronises" in figures["flags"], figures["time_us"] > 0) == (True, True)


@pytest.mark.parametrize("op", ["log_softmax", "exponential_"])
def test_a_right_kernel_passes_the_stream_scenario(op):
    spec = load_specs()[op]
    under_test = FunctionUnderTest(spec, getattr(plain_torch, op), MockGpu())
    assert judge(under_test, spec.case((64, 512)).replace(scenario="streams")).status == "pass"


@needs_gpu
def test_work_on_a_side_stream_is_a_fault_and_a_synchronise_is_flagged():
    gpu, side = adapter_for("cuda"), torch.cuda.Stream()

    def hides(x, dim):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return x.log_softmax(dim)

    def synchronises(x, dim):
        torch.cuda.synchronize()
        return x.log_softmax(dim)

    assert timed(hides, gpu, (8192, 4096)).outcome.fault("stream")
    figures = timed(synchronises, gpu, (8192, 4096)).figures
    assert figures["flags"] == ("synchronises",)
    assert figures["speedup"] > 0


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++ for the CPU")
def test_the_compiled_peer_is_timed_beside_other_implementations(project):
    sides = ("--impl", "ops", "--impl", "torch.compile", "--impl", KERNELS / "plain_torch.py")
    case = ("--op", "logsumexp", "--dtype", "fp32", "--shape", "8x64")
    answer = project.json("bench", "--vendor", "cpu", *sides, *case)
    assert answer["exit_status"] == 0
    assert {row["impl"] for row in answer["timings"]} == {"ops", "torch.compile", "plain_torch"}


def test_a_failure_to_hold_a_stream_is_not_the_kernels(monkeypatch):
    monkeypatch.setattr(MockGpu, "module", SimpleNamespace(Stream=object, stream=None))
    case = SPEC.case((4, 8)).replace(scenario="streams")
    monkeypatch.setattr(MockGpu, "synchronize", lambda self: None)
    outcome = judge(FunctionUnderTest(SPEC, plain_torch.log_softmax, MockGpu()), case)
    assert (outcome.status, outcome.reason[:18]) == ("not_checked", "the harness cannot")

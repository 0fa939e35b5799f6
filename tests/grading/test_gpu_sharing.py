"""Workers that share one GPU: its lock, its memory and a core to time on. The GPU is a mock."""

import multiprocessing
import os
import time
from types import SimpleNamespace

import pytest

from harness.service.grading import gpu_memory
from harness.service.grading.fair_timing import TimingCore
from harness.service.grading.gpu_lock import GpuLock
from harness.service.grading.gpu_memory import GpuMemory
from harness.service.grading.handshake import Flag, Handshake, Round

PROPERTIES = SimpleNamespace(uuid="stand-in", total_memory=2**34)
GPU = SimpleNamespace(
    on_gpu=True,
    synchronize=lambda: None,
    module=SimpleNamespace(current_device=int, get_device_properties=lambda _: PROPERTIES),
)
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Return a function that runs `work(gpu_lock)` in a new worker."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    workers = []

    def start(work):
        workers.append(FORK.Process(target=lambda: work(GpuLock(GPU)), daemon=True))
        workers[-1].start()
        return workers[-1]

    yield start
    for worker in workers:
        worker.kill()
        worker.join()


def test_a_worker_that_times_pauses_the_others_in_mid_check(start):
    steps, during = FORK.RawValue("q"), FORK.RawValue("q", -1)

    def check(gpu_lock):
        with gpu_lock.shared():
            while True:
                steps.value += 1

    def time_something(gpu_lock):
        while not steps.value:
            time.sleep(0.001)
        with gpu_lock.shared(), gpu_lock.exclusive():
            before = steps.value
            time.sleep(0.05)
            during.value = steps.value - before
        while steps.value == before:
            time.sleep(0.001)

    start(check)
    (timer := start(time_something)).join(20)
    assert (timer.exitcode, during.value) == (0, 0)


def test_a_call_that_cannot_pause_does_not_hold_up_the_others(start, monkeypatch):
    monkeypatch.setattr("harness.service.grading.gpu_lock._PATIENCE_S", 0.03)
    monkeypatch.setattr("harness.service.grading.gpu_lock._ASK_EVERY_S", 0.1)
    stage = FORK.RawValue("i")

    def at_stage(number):
        while stage.value < number:
            time.sleep(0.001)
        stage.value += 1

    def slow_call(gpu_lock):
        with gpu_lock.shared(), gpu_lock.without_pauses():
            at_stage(0)
            at_stage(3)

    def time_something(gpu_lock):
        at_stage(1)
        with gpu_lock.exclusive():
            assert stage.value == 4

    def check(gpu_lock):
        while stage.value < 2:
            time.sleep(0.001)
        time.sleep(0.01)
        with gpu_lock.shared():
            at_stage(2)

    workers = [start(work) for work in (slow_call, time_something, check)]
    assert [worker.join(10) or worker.exitcode for worker in workers] == [0, 0, 0]


def test_a_worker_in_a_call_sees_that_another_wants_to_time(start):
    is_calling = FORK.RawValue("b")

    def slow_call(gpu_lock):
        with gpu_lock.shared(), gpu_lock.without_pauses():
            assert not gpu_lock.is_wanted_alone()
            is_calling.value = True
            while not gpu_lock.is_wanted_alone():
                time.sleep(0.001)

    def time_something(gpu_lock):
        while not is_calling.value:
            time.sleep(0.001)
        with gpu_lock.exclusive():
            assert not gpu_lock.is_wanted_alone()

    workers = [start(work) for work in (slow_call, time_something)]
    assert [worker.join(10) or worker.exitcode for worker in workers] == [0, 0]


def test_large_calls_wait_for_each_others_memory(start):
    inside, most = FORK.Value("i"), FORK.Value("i")

    def call(gpu_lock):
        memory = GpuMemory(GPU, gpu_lock)
        assert not memory.shares_for(2**26)
        with gpu_lock.shared(), memory.reserved(memory.shares_for(3 * 2**32)):
            inside.value += 1
            time.sleep(0.03)
            most.value = max(most.value, inside.value)
            inside.value -= 1

    workers = [start(call) for _ in range(3)]
    assert [worker.join(20) or worker.exitcode for worker in workers] == [0, 0, 0]
    assert most.value == 1


def test_small_calls_cannot_keep_a_large_one_waiting(start, monkeypatch):
    monkeypatch.setattr(gpu_memory, "_OVERTAKEN_S", 0.05)
    calls = FORK.Value("i")

    def small_calls(gpu_lock):
        memory = GpuMemory(GPU, gpu_lock)
        while True:
            with memory.reserved(1):
                calls.value += 1
                time.sleep(0.02)

    def large_call(gpu_lock):
        while calls.value < 3:
            time.sleep(0.001)
        with GpuMemory(GPU, gpu_lock).reserved(gpu_memory.ALL_SHARES):
            pass

    for _ in range(3):
        start(small_calls)
    (large := start(large_call)).join(20)
    assert large.exitcode == 0


def test_the_wait_for_a_loop_ends_whether_or_not_it_is_answered(start, tmp_path):
    with (tmp_path / "flags").open("w+b") as file:
        handshake = Handshake(file.fileno())
    with handshake.waiting_gently(0.01):
        assert not handshake.spin_until(Flag.DONE, Round.WARM_UP, 0.02)
    start(lambda _: time.sleep(0.02) or handshake.set(Flag.DONE, Round.TIMED))
    with handshake.waiting_gently(60):
        began = time.monotonic()
        assert handshake.spin_until(Flag.DONE, Round.TIMED, 60) and time.monotonic() < began + 30
    handshake.close()


def test_the_solution_and_the_reference_are_timed_on_one_core(start):
    allowed, solution = os.sched_getaffinity(0), start(lambda _: time.sleep(20))
    core = TimingCore(is_timed=True)
    with core.for_solution(solution.pid):
        solutions, workers = os.sched_getaffinity(solution.pid), os.sched_getaffinity(0)
    if workers == allowed:
        pytest.skip("this machine has one CPU")
    with core.for_reference():
        assert os.sched_getaffinity(0) == solutions
    assert len(solutions) == 1 and solutions.isdisjoint(workers)
    assert os.sched_getaffinity(0) == os.sched_getaffinity(solution.pid) == allowed

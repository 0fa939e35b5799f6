"""Compile time is no hang, whichever library compiles. A kernel that hangs is still one."""

import subprocess
import time

import psutil
import pytest

from conftest import outcomes
from harness.frontends.loading import load_specs
from harness.isolation.processes import kill
from harness.isolation.time_limits import NoProgressError, time_limit
from harness.model.faults import Kind, Obstacle, Status
from harness.workers import watch
from harness.workers.events import Event

# A library that compiles inside the process, as CuPy and Helion do.
COMPILER = """
import time
def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
def sleep():
    time.sleep(60)
def synchronize():
    while True:
        pass
def call(function):
    function()
"""
# The number of elements chooses what the call does.
IMPLEMENTATION = """
import subprocess
from jit_library import compiler

def spin():
    while True:
        pass
BEHAVIOURS = [
    lambda: compiler.compute(1.5),
    lambda: subprocess.run(["./nvcc", "1.5"]),
    spin,
    compiler.sleep,
    compiler.synchronize,
    lambda: compiler.call(spin),
]
def prod(x):
    BEHAVIOURS[x.numel() - 1]()
    BEHAVIOURS[x.numel() - 1] = lambda: None  # a compile happens only once
    return x.prod()
"""


@pytest.fixture
def jit_library(project):
    (project.folder / "jit_library").mkdir()
    (project.folder / "jit_library" / "__init__.py").touch()
    (project.folder / "jit_library" / "compiler.py").write_text(COMPILER)
    script = project.folder / "nvcc"
    script.write_text('#!/bin/sh\nsleep "$1"\ntrue\n')
    script.chmod(0o755)


def test_a_compile_is_no_hang_and_a_hang_is_no_compile(project, jit_library):
    (path := project.folder / "mine.py").write_text(IMPLEMENTATION)
    cases = [load_specs()["prod"].case((size,)) for size in range(1, 7)]
    verdicts = [
        outcome.faults[0].kind if outcome.faults else outcome.status
        for outcome in outcomes(path, cases, timeout_s=0.8)
    ]
    assert verdicts == [Status.PASS] * 2 + [Kind.HANG] * 4


def test_a_spec_may_compile_while_it_loads(project, jit_library, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    from jit_library import compiler

    with time_limit(0.4):
        compiler.compute(0.8)
        subprocess.run(["./nvcc", "0.8"], check=True)
    with pytest.raises(NoProgressError), time_limit(0.4):
        compiler.sleep()


def test_compile_time_counts_against_no_limit_but_its_own(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(watch, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    request = watch.Watch(psutil.Process(), timeout_s=1, budget_s=5, compiling_s=2000)
    request.check([Event.CALLING])
    with pytest.raises(watch.WorkerLostError) as lost:
        while True:
            now[0] += 0.5
            request.check([Event.COMPILER_SEEN])
    assert (now[0], lost.value.outcome.obstacle) == (2000.5, Obstacle.BUDGET)


def test_a_slow_import_counts_against_no_budget(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(watch, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    request = watch.Watch(psutil.Process(), timeout_s=30, budget_s=5)
    events = {1: [Event.IMPORTING], 20: [Event.RETURNED]}
    with pytest.raises(watch.WorkerLostError) as lost:
        while True:
            now[0] += 1
            request.check(events.get(now[0], []))
    assert (now[0], lost.value.outcome.obstacle) == (26, Obstacle.BUDGET)


@pytest.mark.parametrize("is_an_extension", [True, False])
def test_a_build_that_is_killed_leaves_no_lock(tmp_path, is_an_extension):
    if is_an_extension:
        (tmp_path / "build.ninja").touch()
    with subprocess.Popen(["sh", "-c", "exec sleep 60 3> lock"], cwd=tmp_path) as builder:
        while not (tmp_path / "lock").exists():
            time.sleep(0.01)
        kill(psutil.Process(builder.pid))
    assert (tmp_path / "lock").exists() is not is_an_extension

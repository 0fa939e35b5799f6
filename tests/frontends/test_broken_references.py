"""A reference that exits, hangs, runs out of memory or prints is the spec's problem."""

import json
import signal
import subprocess
import time

import psutil
import pytest

from conftest import HARNESS

SPEC = """
import os, pathlib, sys, time, torch, harness
def reference(x):
    {}
    return x * 2
SPEC = harness.Op("double", reference, {}, dtypes=["float32"])
def double(x): return x * 2
"""
BY_EXAMPLE, BY_SIZES = "example=(torch.randn(8, 16),)", "{'x': 'M N'}"
CHECK = ("check", "--spec=mine.py", "--impl=mine.py", "--vendor=cpu", "--jobs=1", "--profile=quick")


def write(project, statement, inputs=BY_EXAMPLE):
    (project.folder / "mine.py").write_text(SPEC.format(statement, inputs))


@pytest.mark.parametrize(
    ("statement", "inputs", "cause"),
    [
        ("if x.shape[-1] > 100: sys.exit(0)", BY_EXAMPLE, "the reference exits"),
        ("if x.shape[-1] > 100: os._exit(0)", BY_SIZES, "exits"),
        ("if x.shape[-1] > 100: x.misspelt()", BY_SIZES, "the reference has a bug"),
        ("while not x.numel(): time.sleep(0.1)", BY_EXAMPLE, "the reference hangs"),
        ("if x.shape[-1] > 100: torch.empty(2**50)", BY_SIZES, "runs out of memory"),
    ],
)
def test_a_broken_reference_is_the_specs_error(project, statement, inputs, cause):
    write(project, statement, inputs)
    answer = project.json(*CHECK, "--timeout=2")
    assert (answer["exit_status"], answer.get("faults", [])) == (2, [])
    assert cause in answer.get("error", " ".join(answer.get("inconclusive", ())))


def test_a_slow_reference_costs_its_budget_and_no_more(project):
    write(project, "while x.shape[-1] > 4096: x.sum()", BY_SIZES)
    answer = project.json(*CHECK, "--budget=4")
    assert (answer["exit_status"], answer["faults"]) == (2, [])
    assert "Raise --budget" in " ".join(answer["inconclusive"])


def test_only_json_reaches_standard_output(project):
    write(project, "print('from Python'); os.write(1, b'from C')")
    with (project.folder / "mine.py").open("a") as file:
        file.write("print('on import'); os.system('echo from a child')\n")
    done = subprocess.run([*HARNESS, *CHECK, "--json"], capture_output=True, text=True)
    assert json.loads(done.stdout)["exit_status"] == 0


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_command_that_ends_during_inference(project, ending):
    write(project, "while not x.numel(): pathlib.Path('hung').touch(); time.sleep(0.1)")
    command = psutil.Popen([*HARNESS, *CHECK, "--timeout=200"], stderr=subprocess.DEVNULL)
    while not (project.folder / "hung").exists():
        assert command.poll() is None
        time.sleep(0.1)
    children = command.children(recursive=True)
    command.send_signal(ending)
    command.wait()
    _, alive = psutil.wait_procs(children, timeout=10)
    assert children
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_a_listed_dtype_that_the_reference_refuses_is_the_specs_error(project):
    spec = SPEC.format("assert x.dtype == torch.float32", BY_SIZES)
    (project.folder / "mine.py").write_text(spec.replace('"float32"]', '"float32", "float16"]'))
    assert "float16 is left out, since the reference refuses it" in project.json(*CHECK)["error"]

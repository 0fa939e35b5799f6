"""Input, signals and pipes that must end in a clear message, or in the right fault."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from conftest import HARNESS

ONE = ("--op", "log_softmax", "--shape", "2x3", "--dtype", "fp32")
SLEEPS = "import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(600)"


@pytest.mark.parametrize("flag", ["--impl", "--spec"])
def test_a_hang_at_import_obeys_the_limit(project, flag):
    (project.folder / "mine.py").write_text(SLEEPS)
    answer = project.json("check", "--vendor", "cpu", *ONE, flag, "mine.py", "--timeout", 1)
    assert "raise --timeout" in answer["error"]


def test_sigterm_ends_the_harness_and_its_workers(project):
    (project.folder / "mine.py").write_text(SLEEPS)
    process = subprocess.Popen([*HARNESS, "check", *ONE, "--impl", "mine.py", "--timeout", "600"])
    while not (project.folder / "pid").is_file() and process.poll() is None:
        time.sleep(0.1)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 2
    assert not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", 'op,shape\nprod,"4x4\nprod,8x8\n', "line 2: a quote opens"),
        ("a.csv", "op,shape\nprod,(" + "1," * 60_000, "line 2: a bracket opens"),
        ("a.csv", "op,shape\n" + "prod,4x4\n" * 300_000, "past the limit"),
        ("a.yaml", "prod: " + "[" * 120_000, "line 1: a bracket opens"),
        ("a.yaml", "\nprod: [" + "4x4, " * 24_000, "line 2: a bracket opens"),
        ("a.yaml", "prod:\n" + "- [4, 4]\n" * 300_000, "past the limit"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_is_refused_before_torch_is_imported(
    project, name, text, message
):
    (project.folder / name).write_text(text)
    (project.folder / "torch.py").write_text("raise SystemExit('imported')")
    command = [sys.executable, "-m", "harness", "check", "--cases", name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("flag", ["--impl", "--spec", "--cases", "--store", "--against"])
def test_a_path_that_is_too_long(project, flag):
    error = project.json("check", "--vendor", "cpu", "--op", "prod", flag, "x" * 300 + ".py")[
        "error"
    ]
    assert "File name too long" in error


def test_the_home_of_nobody(project):
    assert "no such .py file" in project.check("~no_such_user/x.py")["error"]


def test_a_sparse_result_is_a_fault(project):
    (project.folder / "mine.py").write_text(
        "log_softmax = lambda x, d: x.log_softmax(d).to_sparse()"
    )
    (fault,) = project.check("mine.py", *ONE)["faults"]
    assert (fault["kind"], fault["came"], fault["repro_status"]) == (
        "wrong_shape",
        "a sparse tensor",
        1,
    )


def test_a_closed_pipe_changes_no_exit_status(project):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*HARNESS, "compare", "--baseline", "cuda", "--target", "metax"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("body", ["x.log_softmax(dim) + 1", "torch.empty_like(x)"])
def test_a_repro_runs_elsewhere_and_says_when_it_cannot(project, monkeypatch, body):
    (here := project.folder / "here").mkdir()
    monkeypatch.chdir(here)
    Path("mine.py").write_text(f"import torch\nlog_softmax = lambda x, dim: {body}")
    (fault,) = project.check("mine.py", *ONE)["faults"]
    assert fault["repro_status"] == 1
    script = Path(fault["repro"]).rename(project.folder / "downloaded.py")
    monkeypatch.chdir(here.rename(project.folder / "there"))
    assert project.script(script).returncode == 1
    Path("mine.py").write_text("import nothing_of_the_kind")
    unimportable = project.script(script)
    Path("mine.py").unlink()
    for done in (unimportable, project.script(script)):
        message = done.stdout + done.stderr
        assert (done.returncode, "cannot run" in message, "stands" in message) == (2, True, False)

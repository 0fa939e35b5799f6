"""Several GPUs of a mock machine, and a real Ray cluster."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest

from conftest import HARNESS, KERNELS, ROOT, records_of
from harness.devices.vendors import adapters

# Each worker holds its first case until there are two of them, and one node has been killed.
ON_TWO_NODES = """
import os, pathlib, time
import faulty_torch
def log_softmax(*args):
    if marks := os.environ.get("MARKS"):
        pathlib.Path(marks, __file__.replace("/", "_")).touch()
        while not pathlib.Path(marks, "killed").exists():
            time.sleep(0.05)
    return faulty_torch.dim_ignored(*args)
"""


def has_namespaces():
    try:
        return subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0
    except OSError:
        return False


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the `ray` extra")
@pytest.mark.skipif(not has_namespaces(), reason="Ray may only start under `unshare -n`")
def test_a_cluster_that_loses_a_node_gives_one_processs_verdicts(project):
    for name in ("plain_torch", "faulty_torch"):
        shutil.copy(KERNELS / f"{name}.py", project.folder)
    (project.folder / "mine.py").write_text(ON_TWO_NODES)
    (marks := project.folder / "marks").mkdir()
    shapes = [f"--shape={rows}x5" for rows in range(1, 9)]
    chosen = ["run", "--impl", "mine.py", *shapes, "--dim=0", "--op=log_softmax", "--vendor=cpu"]
    command = ["unshare", "-n", sys.executable, ROOT / "tests" / "two_nodes.py", *HARNESS]
    done = subprocess.run(
        [*command, *chosen, "--json", "--timeout=200"],
        env={**os.environ, "MARKS": str(marks)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 1, done.stderr[-3000:]
    spread, alone = json.loads(done.stdout), project.json(*chosen, "--jobs", 1)
    verdicts = [
        sorted((r["measure"], r["case_id"], r["status"]) for r in records_of(answer))
        for answer in (spread, alone)
    ]
    assert verdicts[0] == verdicts[1]
    assert len(spread["runs"]) == 1
    shipped = [mark.name for mark in marks.iterdir() if mark.name != "killed"]
    assert len(shipped) >= 2
    assert all("harness-" in name for name in shipped)
    assert project.script(spread["faults"][0]["repro"]).returncode == 1


ON_TWO_CARDS = """
import os, time
def log_softmax(x, dim):
    time.sleep(0.02)
    with open("calls", "a") as log:
        print(os.environ["CUDA_VISIBLE_DEVICES"], os.getpid(), file=log)
    return x.log_softmax(dim)
"""


@pytest.fixture
def mock_gpus(monkeypatch):
    """The harness sees these GPUs; its workers, told of one each, compute on the CPU."""
    from harness.devices.vendors.facts import VENDORS
    from harness.workers.fleet import machine

    begin = machine.ThisMachine.__init__

    def mocked(self, settings, needs_gpu):
        begin(self, settings, needs_gpu)
        self.vendor = VENDORS["cpu"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    monkeypatch.setattr(adapters.Cuda, "present", lambda self: True)
    monkeypatch.setattr(adapters.Cuda, "device_names", lambda self: ["a", "a", "b"])
    monkeypatch.setattr(machine.ThisMachine, "__init__", mocked)


def test_each_gpu_has_one_timer_and_each_case_one_gpu(project, mock_gpus):
    (project.folder / "mine.py").write_text(ON_TWO_CARDS)
    shapes = [f"--shape={rows}x5" for rows in range(1, 9)]
    bench = ("bench", "--impl", "mine.py", "--op", "log_softmax", *shapes, "--vendor", "cuda")
    answer = project.json(*bench, "--devices", "0,1", "--dtype", "fp32")
    assert len(records_of(answer)) == answer["latency"][0]["pass"] == 8
    timers = {
        tuple(line.split()[:2]) for line in (project.folder / "calls").read_text().splitlines()
    }
    assert sorted(gpu for gpu, _ in timers) == ["4", "6"]
    assert "one kind of GPU" in project.json(*bench, "--devices", "all")["error"]
    assert "some of 0,1,2" in project.json(*bench, "--devices", "3")["error"]

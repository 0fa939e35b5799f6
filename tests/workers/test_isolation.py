"""An implementation that takes its process down costs one case."""

import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from conftest import HARNESS, KERNELS, records_of
from harness.frontends.loading import load_specs
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.model.faults import Fault, Obstacle, Outcome
from harness.model.settings import Settings
from harness.project.implementations import resolve
from harness.runs.executing.checker import ask_verdict
from harness.runs.executing.executor import Executor
from harness.runs.planning.plan import Plan
from harness.service.requests import Judge
from harness.workers.events import Event
from harness.workers.pool import Pool
from harness.workers.setup import Setup
from harness.workers.watch import Watch, WorkerLostError
from harness.workers.worker import Worker

QUICK = ("--profile", "quick", "--dtype", "float32")


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        ("segfaults", "crash"),
        ("exits", "crash"),
        ("calls_sys_exit", "crash"),
        ("hangs", "hang"),
        ("runs_out_of_memory", "out_of_memory"),
    ],
)
def test_one_case_is_lost(project, function, kind):
    project.configure(f"names.log_softmax = '{function}'")
    answer = project.check(KERNELS / "unruly.py", *QUICK, "--timeout", 1.5)
    failed = [r["case"]["shape"] for r in records_of(answer) if r["status"] == "fault"]
    assert failed == [[4, 513]]
    assert [fault["kind"] for fault in answer["faults"]] == [kind]
    assert answer["complete"]
    assert answer["accuracy"][0]["pass"] > 50
    if function == "exits":
        assert project.script(answer["faults"][0]["repro"]).returncode == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_harness_and_records_stay(project, how):
    project.configure("names.log_softmax = 'hangs'")
    command = [*HARNESS, "check", "--impl", KERNELS / "unruly.py", "--vendor", "cpu", *QUICK]
    harness = subprocess.Popen(
        command,
        cwd=project.folder,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
    )
    deadline = time.monotonic() + 120
    while sum(len(f.read_bytes().splitlines()) for f in project.folder.rglob("records.jsonl")) < 20:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    workers = psutil.Process(harness.pid).children(recursive=True)
    harness.send_signal(how)
    message = harness.communicate(timeout=20)[1]

    assert workers
    _, left = psutil.wait_procs(workers, timeout=5)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []
    (header,) = project.folder.rglob("run.json")
    assert json.loads(header.read_text())["complete"] is False
    assert len(header.with_name("records.jsonl").read_text().splitlines()) >= 20
    if how == signal.SIGINT:
        assert (harness.returncode, "interrupted" in message) == (2, True)
        return
    with header.with_name("records.jsonl").open("a") as file:
        file.write('{"measure": "acc')
    (project.folder / "fixed").touch()
    answer = project.json("resume")
    ids = [record["case_id"] for record in records_of(answer)]
    assert (answer["exit_status"], answer["complete"], answer["run"]) == (
        0,
        True,
        header.parent.name,
    )
    assert len(ids) == len(set(ids)) > 50
    assert "it is complete" in project.json("resume", answer["run"])["error"]


class CrowdedGpu:
    """A mock worker whose GPU has memory for one case at a time, or for none."""

    def __init__(self, lost, room):
        self.lost, self.room, self.busy = lost, room, []

    def ask(self, request, timeout_s, budget_s=None):
        self.busy.append(request)
        time.sleep(0.05)
        crowded = len(self.busy) > self.room
        time.sleep(0.05)
        self.busy.pop()
        if crowded and self.lost.kind == "no_room":
            gpu = SimpleNamespace(release_memory=lambda: None, free_bytes=lambda: 0)
            spec = load_specs()["prod"]
            return judge(FunctionUnderTest(spec, None, gpu), spec.case((2**31,)))
        if crowded:
            if self.lost.kind == "error":
                outcome = Outcome("error", reason=self.lost.actual, obstacle=Obstacle.MEMORY)
                raise WorkerLostError(outcome, is_certain=False)
            raise WorkerLostError(Outcome("fault", (self.lost,)))
        return Outcome("pass")

    def restart(self):
        pass


@pytest.mark.parametrize(
    ("kind", "room", "status"),
    [
        ("out_of_memory", 1, "pass"),
        ("error", 1, "pass"),
        ("no_room", 1, "pass"),
        ("no_room", 0, "not_checked"),
        ("out_of_memory", 0, "fault"),
        ("error", 0, "not_checked"),
    ],
)
def test_memory_that_other_workers_hold_is_nobodys_fault(project, kind, room, status):
    gpu = CrowdedGpu(Fault(kind, "CUDA out of memory"), room)
    with Executor(Plan(Settings(vendor="cpu", jobs=1))) as executor:
        checker, case = executor.checker("ops"), load_specs()["prod"].case((4,))
        checker.on_gpu = True
        with ThreadPoolExecutor(4) as threads:
            outcomes = threads.map(checker.judge, [gpu] * 8, [case] * 8)
            assert {outcome.status for outcome in outcomes} == {status}


def test_a_build_that_outlasts_the_budget_is_no_fault_and_holds_up_nothing(project):
    (path := project.folder / "slow.py").write_text(
        "import time\n"
        "from harness.devices.triton_internals.interpreting.progress import InterpreterProgress\n"
        "def prod(x):\n"
        "    with InterpreterProgress.current.compiling():\n"
        "        time.sleep(600 * (x.numel() == 3))\n"
        "    return x.prod()\n"
    )
    cases = (load_specs()["prod"].case((size,)) for size in (3, 4))
    with Pool([Worker(Setup(tuple(resolve([str(path)])), "cpu", compiling_s=1))]) as pool:
        slow, after = (pool.submit(ask_verdict, Judge("slow", c), 30).result() for c in cases)
    assert (slow.status, after.status) == ("not_checked", "pass")
    assert "still compiling after 1 s" in slow.reason


def test_a_death_by_a_signal_with_no_name_is_a_crash():
    number = signal.SIGRTMIN + 1
    lost = Watch(psutil.Process(), timeout_s=1).death(-number, [Event.CALLING])
    assert lost.outcome.faults == (Fault("crash", f"the process dies of signal {number}"),)

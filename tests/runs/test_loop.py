"""The loop of editing and checking: findings as they come, and trying again only what failed."""

import json
import signal
import subprocess

from test_findings import faulty_copy

from conftest import HARNESS, records_of
from harness.frontends.loading import load_specs
from harness.runs.planning.schedule import Schedule

QUICK = ("--profile", "quick", "--dtype", "float32")


def test_exitfirst_stops_at_the_first_finding_and_failed_tries_only_that(project):
    faulty_copy(project, "faulty_torch", "dim_ignored", "log_softmax")
    first = project.check("mine.py", "--exitfirst")
    assert (first["exit_status"], first["complete"], len(first["faults"])) == (1, False, 1)
    assert len(records_of(first)) < 60
    assert first["coverage"]["left"] > 100  # the cases that it never reached

    again = project.check("mine.py", "--failed")
    assert again["faults"][0]["case_id"] == first["faults"][0]["case_id"]
    assert {r["status"] for r in records_of(again) if "case" in r} == {"fault"}
    assert "more may fail" in project.run("known-failures").stderr

    (project.folder / "mine.py").write_text("from plain_torch import log_softmax  # fixed\n")
    assert project.check("mine.py", "--failed")["exit_status"] == 0
    assert "has no failing case of mine" in project.check("mine.py", "--failed")["error"]


def test_a_finding_is_printed_as_it_comes_and_outlives_ctrl_c(project):
    faulty_copy(project, "faulty_torch", "dim_ignored", "log_softmax")
    command = [*HARNESS, "check", "--impl", "mine.py", "--vendor", "cpu", "--profile", "long"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    as_in_a_terminal = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([*command, "--jobs", "1"], **pipes, **as_in_a_terminal) as check:
        assert any(line.startswith("found wrong_value in log_softmax") for line in check.stderr)
        check.send_signal(signal.SIGINT)
        stdout, _ = check.communicate(timeout=30)
    assert check.returncode == 2
    assert "log_softmax: wrong_value (value)" in stdout
    (header,) = (json.loads(path.read_text()) for path in project.folder.glob("results/*/run.json"))
    assert not header["complete"]
    assert "wrong_value" in {finding["kind"] for finding in header["findings"]}


def test_cases_that_are_put_off_come_last_and_none_is_lost():
    cases = [load_specs()["prod"].case((n,)) for n in range(1, 9)]
    schedule = Schedule(cases, 1)
    schedule.postpone("prod", lambda case: case.shape[0] % 2)
    assert [schedule.take("worker").shape[0] for _ in cases] == [2, 4, 6, 8, 1, 3, 5, 7]
    assert schedule.take("worker") is None


def test_a_slow_op_is_held_to_its_budget_and_the_rest_is_not_checked(project):
    (project.folder / "mine.py").write_text(
        "import time, torch\n"
        "def prod(x, *, dtype=None):\n    time.sleep(0.1)\n    return torch.prod(x, dtype=dtype)\n"
    )
    answer = project.check("mine.py", *QUICK, "--budget", 1)
    assert answer["not_checked"]["the op's budget of 1 s was spent"] > 5

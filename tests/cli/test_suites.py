"""`pytest suites`: the same engine as the command, run through pytest."""

import json
import os
import re
import subprocess
import sys

import pytest

from conftest import KERNELS, ROOT, records_of
from harness.model.case import Case
from harness.model.faults import Kind, Outcome, Status, failed
from harness.project.config import load_settings
from harness.runs.stages.invariants import InvariantCheck
from suites.engine import Engine, SuiteOp


def pytest_suites(*args):
    command = [sys.executable, "-m", "pytest", ROOT / "suites", "-q", "--vendor", "cpu", *args]
    alone = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    return subprocess.run(list(map(str, command)), env=alone, capture_output=True, text=True)


def test_the_accuracy_suites_pass_and_store_a_run(project):
    done = pytest_suites("--benchmark-skip", "--jobs", 1, "--profile", "quick", "--dtype", "bf16")
    assert done.returncode == 0, done.stdout[-3000:]
    (header,) = (json.loads(path.read_text()) for path in project.folder.rglob("run.json"))
    assert header["complete"]
    assert len(header["ops"]["ops"]["accuracy"]) == 7


def test_the_benchmark_json_holds_our_samples(project):
    done = pytest_suites("--benchmark-only", "--op", "prod", "--benchmark-json", "b.json")
    assert done.returncode == 0, done.stdout[-3000:]
    saved = json.loads((project.folder / "b.json").read_text())
    assert saved["machine_info"]["harness"]["evidence"] == "emulated"
    (folder,) = (path.parent for path in project.folder.rglob("run.json"))
    medians = {row["param"]: row["stats"]["median"] * 1e6 for row in saved["benchmarks"]}
    records = records_of({"folder": folder})
    assert "Name (time in" not in done.stdout
    assert re.search(rf"^prod +ops +{len(records)} ", done.stdout, re.MULTILINE)
    assert len(medians) == 2 * len(records) > 0
    for record in records:
        assert medians[f"ops:{record['case_id']}-kernel"] == pytest.approx(record["time_us"], 1e-3)
        assert "speedup" not in record


def test_each_failing_test_is_shown_its_own_cause(project):
    (project.folder / "mine.py").write_text(
        "def prod(x):\n"
        "    raise ValueError('too wide') if x.numel() > 50 else RuntimeError('too narrow')\n"
    )
    done = pytest_suites("--benchmark-skip", "--impl", "mine.py", "--shape", 9, "--shape", 99)
    failures = done.stdout.split("= FAILURES =")[1].split("= harness =")[0]
    failures = re.split(r"test_(?:fixed|gradient)\[", failures)[1:]
    causes = [
        {word for word in ("too wide", "too narrow") if f"Error: {word}" in text}
        for text in failures
    ]
    assert set(map(frozenset, causes)) == {frozenset({"too wide"}), frozenset({"too narrow"})}


def test_a_failing_suite_shows_the_smallest_input(project):
    project.configure("names.log_softmax = 'dim_ignored'")
    impl = f"--impl={KERNELS / 'faulty_torch.py'}"
    done = pytest_suites(impl, "--op", "log_softmax", "--profile", "quick", "-k", "8x16")
    assert done.returncode == 1
    assert "a dim other than the last" in done.stdout


def test_what_a_check_found_is_tried_again(project):
    project.configure("names.safe_softmax = 'cut_at_4096'")
    chosen = ("--op", "safe_softmax", "--dtype", "fp32")
    (fault,) = project.check(KERNELS / "faulty_torch.py", *chosen, "--shape", "3x5000")["faults"]
    done = pytest_suites(f"--impl={KERNELS / 'faulty_torch.py'}", *chosen, "--collect-only")
    assert fault["case_id"] in done.stdout.splitlines()[0]


def test_a_known_failure_of_one_invariant_hides_no_other(project, monkeypatch):
    project.configure("known-failures = [{op = 'prod', kind = 'non_finite', reason = 'listed'}]")
    known = failed(Kind.NON_FINITE, "NaN").faults[0].replace(known=True)
    outcomes = {
        "isolation": Outcome(Status.KNOWN_FAILURE, (known,), "listed"),
        "large_sizes": failed(Kind.OFFSET_OVERFLOW, "2^31"),
    }
    judged = [(Case("prod", (9,), invariant=name), outcome) for name, outcome in outcomes.items()]
    monkeypatch.setattr(InvariantCheck, "judged", lambda *_: judged)
    monkeypatch.setattr(Engine, "_explain", lambda *_: [])
    settings = load_settings(vendor="cpu", op=["prod"], impl=["aten"], profile="quick", jobs=1)
    with Engine(settings) as engine, pytest.raises(pytest.fail.Exception) as ending:
        engine.require_invariants(SuiteOp("aten", Case("prod", ())))
    assert (ending.type, str(ending.value)[:15]) == (pytest.fail.Exception, "offset_overflow")

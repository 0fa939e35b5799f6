"""Bad input gets one clear line and status 2; and the commands that need no implementation."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import HARNESS, KERNELS, records_of


@pytest.mark.parametrize(
    ("config", "args", "words"),
    [
        ("", "check --op logsumexpp", "did you mean logsumexp?"),
        ("", "check --dtype float8", "no dtype 'float8'"),
        ("", "check --impl nowhere.py", "no such .py file"),
        ("", "check --impl broken.py --jobs 1", "broken.py, line 2"),
        ("", "check --impl asleep.py --jobs 1 --timeout 0.5", "while loading the implementation"),
        ("", "check --impl empty.py --jobs 1", "has none of the functions"),
        ("", "check --vendor ascend", "--emulate"),
        ("", "check --fail-on values", "did you mean value?"),
        ("", "check --cases nowhere", "no such file, run id"),
        ("", "check --spec empty.py", "defines no harness.Op"),
        ("", "check --store empty.py --op prod --jobs 1", "cannot write to"),
        ("", "check --op exponential_ --dtype int8 --jobs 1", "no case"),
        ("", "check --shape 4x4 --dim 2", "does not fit a shape of 2 dims"),
        ("", "check --shape 99999999x99999999", "past the limit"),
        ("", "check --dim 1", "needs --shape"),
        ("", "check --vendor cpu --devices 0,1", "needs GPUs"),
        ("", "run --against nowhere.py", "--against nowhere.py: no such"),
        ("", "nightly --require-history --jobs 1", "no nightly run of ops"),
        ("", "tune --vendor cpu", "needs a GPU"),
        ("", "resume", "no unfinished run"),
        ("", "accept", "no such case is slower"),
        ("", "bundle --python 2.7 --platform aarch64", "from 3.10 on"),
        ("", "bundle --python 3.11 --platform sparc", "give x86_64"),
        ("", "report", "holds no run"),
        ("", "compare --baseline cuda --target nvidia", "is no vendor"),
        ("", "compare --baseline cuda --target rocm", "no complete run of ops on rocm"),
        ("", "compare --baseline cuda --target ascend --op prodd", "did you mean prod?"),
        ("names.prod = 'product'", "check --impl empty.py --jobs 1", "no function 'product'"),
        ("sede = 1", "report", "did you mean seed?"),
        ("seed = 'x'", "report", "seed cannot be 'x'"),
        ("seed = ", "report", "line 2"),
        ("known-failures = [{op = 'prod', kind = 'hang'}]", "check", "needs a reason"),
        ("bound-scale.prod.fp16 = 0", "check", "must be above 0"),
    ],
)
def test_bad_input_is_refused(project, config, args, words):
    project.configure(config)
    (project.folder / "broken.py").write_text("import os\nos.nothing\n")
    (project.folder / "asleep.py").write_text("import time\ntime.sleep(1000)\n")
    (project.folder / "empty.py").touch()
    answer = project.json(*args.split())
    assert answer["exit_status"] == 2
    assert words in answer["error"]
    assert not list(project.folder.rglob("run.json"))


def test_help_report_and_compare_do_not_import_torch():
    code = "import sys, harness.cli.compare, reports.index; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_usage_error_is_json_too():
    done = subprocess.run([*HARNESS, "check", "--json", "--jobs", "x"], capture_output=True)
    assert done.returncode == json.loads(done.stdout)["exit_status"] == 2


def test_doctor_writes_one_file(project):
    answer = project.json("doctor")
    saved = json.loads(Path(answer["file"]).read_text())
    assert {c["name"] for c in saved["checks"] if c["ok"]} >= {"events", "generator", "kernel"}
    assert project.json("doctor", "--vendor", "metax")["exit_status"] == 2


def test_another_runs_cases_are_replayed(project):
    impl = KERNELS / "plain_torch.py"
    first = project.check(impl, "--op", "prod", "--dtype", "int8", "--seed", 7)
    again = project.check(impl, "--cases", first["folder"])
    ids = [{record["case_id"] for record in records_of(answer)} for answer in (first, again)]
    assert ids[0] == ids[1]
    assert any("/seed" in case_id for case_id in ids[0])


def test_an_error_prints_no_control_code_of_the_users(project):
    done = project.run("check", "--impl", "missing\x1b[2J.py")
    assert done.returncode == 2
    assert "missing?[2J.py" in done.stderr

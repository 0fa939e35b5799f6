"""What the store survives."""

import gzip
import json
import math
import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
from nights import store_night

from conftest import HARNESS, KERNELS, ROOT, records_of
from harness.cli.terminal import say
from harness.model.case import Case
from harness.model.errors import HarnessError
from harness.model.faults import Fault, Flag, Kind, Outcome, Status
from harness.model.record import Record
from harness.store.folder import REFERENCE_RUNS, Run, RunWriter, new_run
from harness.store.migrations import upgrade_records


def test_a_full_disk_loses_no_finished_case_and_the_run_resumes(project):
    impl = project.folder / "mine.py"
    impl.write_text(source := (KERNELS / "plain_torch.py").read_text())
    chosen = ("--impl", impl, "--vendor=cpu", "--op=prod", "--profile=quick", "--jobs=1")
    done = subprocess.run(
        [*HARNESS, "check", *chosen],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)),
    )
    assert (done.returncode, "cannot write to" in done.stderr) == (2, True)
    assert "Traceback" not in done.stderr
    (path,) = project.folder.rglob("records.jsonl")
    kept = path.read_text().rpartition("\n")[0]
    impl.write_text(source + "# changed\n")
    assert "the source of mine has changed" in project.json("resume")["error"]
    impl.write_text(source)
    answer = project.json("resume")
    assert (answer["exit_status"], path.read_text().startswith(kept)) == (0, True)
    assert len({r["case_id"] for r in records_of(answer)}) == len(records_of(answer)) > 100


def test_a_run_does_not_resume_on_other_cases(project):
    (cases := project.folder / "c.csv").write_text("op,shape\nprod,4")
    path = Path(project.check(KERNELS / "plain_torch.py", "--cases", "c.csv")["folder"], "run.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "complete": False}))
    cases.write_text("op,shape\nprod,5")
    assert "the file c.csv has changed" in project.json("resume")["error"]


def test_a_run_that_lost_its_records_is_no_quiet_night(project):
    runs = [store_night(project.folder / "results", day) for day in range(2)]
    (runs[1].folder / "records.jsonl").write_text("")
    answer = project.json("report")
    assert "missing or empty" in Path(answer["report"]).read_text()
    (runs[0].folder / "records.jsonl").unlink()
    assert project.json("report")["exit_status"] == 2


def test_any_message_is_read_back_and_printed(tmp_path, capsys):
    say("half a pair: \udc80")
    assert capsys.readouterr().out == "half a pair: ?\n"
    records = store_night(tmp_path, 0, wrong="half a pair: \udc80").records(warnings := [])
    assert (records[0].faults[0].actual[-1], warnings) == ("\udc80", [])


def test_a_record_is_stored_under_its_documented_keys_and_read_back():
    fault = Fault(Kind.WRONG_VALUE, "1", "2")
    outcome = Outcome(Status.FAULT, (fault,), error_ratio=math.inf, flags=(Flag.NOT_COMPILED,))
    record = Record.of("accuracy", "mine", Case("prod", ()), "emulated", outcome)
    stored = json.loads(record.to_line())
    assert (stored["error_ratio"], stored["flags"]) == ("inf", ["not_compiled"])
    assert stored["faults"][0].items() >= {"came": "1", "due": "2"}.items()
    assert Record.from_line(record.to_line()).replace(case=record.case) == record


@pytest.mark.parametrize(
    "path",
    [
        ROOT / "tests/fixtures/format-3/records.jsonl",
        REFERENCE_RUNS / "cuda-measured/records.jsonl.gz",
    ],
)
def test_stored_records_are_written_back_byte_for_byte(path):
    stored = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    assert b"".join(record.to_line() for record in Run.open(path.parent).records([])) == stored


def test_a_guess_in_an_older_run_is_not_certain(project):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format-2", project.folder / "old")
    header = json.loads((folder / "run.json").read_text())
    header["findings"][0]["where"] = [
        {"file": "mine.py", "line": 3, "kernel": "", "why": why}
        for why in ("this store has no mask", "only a guess: this is the last store")
    ]
    (folder / "run.json").write_text(json.dumps(header))
    assert [place.certain for place in Run.open(folder).header.findings[0].where] == [True, False]


def test_an_older_fault_gets_the_fields_that_its_text_held():
    faults = (
        Fault(Kind.RAISED, "triton.errors.CompilationError: no 'x' in 12"),
        Fault(Kind.LAUNCH_LIMIT, "70,000 programs; the launch is kernel[(70000,)]()"),
    )
    outcome = Outcome(Status.FAULT, faults)
    record = Record.of("accuracy", "mine", Case("prod", ()), "emulated", outcome)
    raised, refused = upgrade_records([record], 2)[0].faults
    assert raised.exception == "CompilationError"
    assert (refused.pattern, refused.launch) == (" programs", "kernel[(70000,)]()")
    assert str(refused) == faults[1].actual


def test_runs_share_a_store_but_no_run_has_two_writers(tmp_path):
    first, second = (RunWriter(new_run(tmp_path, "cpu")) for _ in range(2))
    assert first.run.folder != second.run.folder
    with pytest.raises(HarnessError, match="still writing"):
        RunWriter(first.run)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("run.json", {"ops": {"ops": 3}}),
        ("run.json", {"implementations": {"ops": None}}),
        ("run.json", {"findings": [{}]}),
        ("run.json", {"notes": "x"}),
        ("run.json", {"settings": {"fail_on": None}}),
        ("records.jsonl", {"time_us": "fast"}),
        ("records.jsonl", {"faults": [1]}),
        ("records.jsonl", {"case": {"shape": 7}}),
    ],
)
def test_a_damaged_night_hides_no_other(project, file, change):
    from harness.runs.regression.reviews import reviews_in
    from harness.runs.results.sides import vendor_sides

    store, warnings = project.folder / "results", []
    path = [store_night(store, day) for day in range(3)][-1].folder / file
    texts = [path.read_text()] if file == "run.json" else path.read_text().splitlines()
    path.write_text("\n".join([json.dumps({**json.loads(texts[0]), **change}), *texts[1:]]))
    assert len(vendor_sides(store, warnings)[0].table) >= 2
    assert next(reviews_in(store, warnings)).earlier_runs >= 1
    assert "damaged" in warnings[0]

"""What a call costs when each has a new shape: measured by `bench`, and followed by `nightly`."""

import pandas as pd
import pytest
from nights import store_night

from harness.runs.regression import reviews

BUILDS_FOR_EACH_LENGTH = """
import functools, time
from harness.devices.triton_internals import hooks

@functools.cache
def built(length):
    hooks.BUILDS.count += 1
    time.sleep(0.2 if hooks.BUILDS.count == 1 else 0)

@functools.cache
def planned(shape):
    time.sleep(0.005)

def log_softmax(x, dim):
    built(x.shape[dim]), planned(x.shape)
    return x.log_softmax(dim)
"""


def test_bench_shows_what_a_fixed_shape_hides(project, as_if_on_a_gpu):
    (project.folder / "mine.py").write_text(BUILDS_FOR_EACH_LENGTH)
    chosen = ("--impl", "mine.py", "--vendor", "cpu", "--profile", "quick", "--dtype", "fp32")
    (row,) = project.json("bench", *chosen, "--op", "log_softmax")["latency"]
    assert row["builds"] == 22
    assert row["changing_host_us"] >= 5000
    assert row["first_call_us"] >= 205_000
    project.run("report")
    report = project.folder / "results" / "report"
    assert pd.read_csv(next(report.glob("*/latency.csv")))["builds"].dropna().tolist() == [22]
    assert "Changing shapes" in (report / "index.html").read_text()


USUAL = {"changing_host_us": 15.0, "aten_changing_host_us": 8.0, "first_call_us": 1e5, "builds": 4}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"builds": 25}, "load 25 kernels, up from 4"),
        ({"changing_host_us": 200.0}, "a new shape takes the host 200 us, and took 15"),
        ({"first_call_us": 2e6}, "the first call takes"),
        ({"changing_host_us": 20.0, "first_call_us": 4e5}, ""),
        ({"changing_host_us": 30.0, "aten_changing_host_us": 16.0}, ""),
    ],
)
def test_nightly_reports_a_slower_new_shape_until_it_is_fixed(tmp_path, changes, reason):
    gating = []
    for day, figures in enumerate([USUAL, USUAL | changes, {}, USUAL]):
        run = store_night(tmp_path, day, more=figures)
        rows = reviews.nightly_series(reviews.nightly_runs(tmp_path, []), run, "ops", []).rows()
        gating.append([(row["since"], reason in row["reason"]) for row in rows if row["gates"]])
    still_open = [("commit1", True)] if reason else []
    assert gating == [[], still_open, still_open, []]

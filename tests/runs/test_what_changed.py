"""A regression leads with what changed, and extra memory is followed as time is."""

import pandas as pd
import pytest
from msgspec.structs import replace
from nights import store_night

from harness.model.kernels import CompiledCode, LaunchedKernel
from harness.model.record import Record
from harness.runs.regression import reviews
from harness.runs.regression.differences import what_changed

CODE = CompiledCode({"BLOCK": "64", "num_warps": "8"}, "", 0, 300, 16, 16, ("tensor cores",))
MAIN = LaunchedKernel("main", 1, 45.0, 0.9, (512, 1, 1), 256, 64, 0, 0.5, CODE)
SMALL = LaunchedKernel("fill", 1, 5.0, 0.1, (8, 1, 1), 128, 16, 0, 1.0)
MB = 10**6


def slower(**changes):
    return replace(MAIN, time_us=75.0, triton=replace(CODE, **changes))


def record(*kernels, **fields):
    times = {"time_us": sum(k.time_us for k in kernels), "launches": len(kernels)}
    return Record(
        "latency", "it", "op", "id", "measured", "pass", kernels=kernels, **times | fields
    )


@pytest.mark.parametrize(
    ("now", "text"),
    [
        (
            record(
                replace(SMALL, grid=(9, 1, 1)), slower(spill_bytes=96, constants={"BLOCK": "256"})
            ),
            "spills 0 to 96 bytes in main (45 to 75 us); BLOCK 64 to 256; "
            "grid 8 to 9 in fill (5 to 5 us)",
        ),
        (record(MAIN, SMALL, replace(SMALL, name="copy")), "3 launches, was 2 (new: copy)"),
        (record(slower(uses=()), SMALL), "no longer uses tensor cores in main (45 to 75 us)"),
        (record(slower(), SMALL), "nothing but the time in main (45 to 75 us)"),
        (
            record(MAIN, SMALL, time_us=90, flags=("synchronises",)),
            "waits for the device, and did not",
        ),
        (record(MAIN, SMALL, time_us=90), "the same kernels, with the same grids and resources"),
        (record(time_us=90), ""),
    ],
)
def test_the_likeliest_cause_comes_first(now, text):
    assert what_changed(record(MAIN, SMALL), now) == text


def test_a_night_names_the_cause_even_if_its_baseline_has_no_kernels(project):
    store, facts = project.folder / "results", {"launches": 1, "extra_bytes": 0}
    old = store_night(store, 0)
    good = store_night(store, 1, more={"kernels": (MAIN,), **facts})
    bad = store_night(store, 2, 80.0, more={"kernels": (slower(spill_bytes=96),), **facts})
    (review,) = project.json("report")["reviews"]
    assert review["headline"].endswith("60% slower: spills 0 to 96 bytes")
    assert pd.read_csv(store / "report/cuda/kernels.csv")["spill_bytes"].tolist() == [96]
    for name in ("index.html", "summary.md", "junit.xml"):
        assert "spills 0 to 96 bytes" in (store / "report" / name).read_text()
    for baseline, text in ((old, ""), (good, "spills 0 to 96 bytes")):
        answer = project.json("compare", "--baseline", baseline.id, "--target", bad.id)
        (change,) = answer["reviews"][0]["changes"]
        assert (change["verdict"], change["what_changed"]) == ("slower", text)
        assert answer["latency"][0]["what_changed"] == text


@pytest.mark.parametrize(
    ("megabytes", "verdicts"),
    [
        ([None, 0, 64, None, 64, 0], ["same", *["more memory"] * 3, "same"]),
        ([100, 106, 112], ["same", "more memory"]),  # a drift adds up
        ([0, 0.5], ["same"]),
        ([64, 0, 64], ["same", "more memory"]),  # an edit's gain is kept
    ],
)
def test_extra_memory_is_followed_as_time_is(tmp_path, megabytes, verdicts):
    rows = []
    for day, size in enumerate(megabytes):
        run = store_night(tmp_path, day, more={"extra_bytes": size and int(size * MB)})
        series = reviews.nightly_series(reviews.nightly_runs(tmp_path, []), run, "ops", [])
        rows.append(series.rows()[0])
    assert [row["verdict"] for row in rows[1:]] == verdicts
    assert [row["gates"] for row in rows[1:]] == [verdict != "same" for verdict in verdicts]


def test_more_memory_gates_until_it_is_accepted_unless_aten_grew_too(project):
    def night(day, size, aten=0):
        store_night(store, day, more={"extra_bytes": size * MB, "aten_extra_bytes": aten * MB})
        return list(reviews.reviews_in(store, []))[-1].verdict

    store = project.folder / "results"
    night(0, 0)
    assert "1 case heavier on memory, since commit1" in str(verdict := night(1, 64))
    assert verdict.worst.endswith("extra memory 0 B to 64 MB")
    assert len(project.json("accept")["accepted"]) == 1
    assert night(2, 64).status == 0
    assert "1 unsure" in night(3, 128, aten=64).summary

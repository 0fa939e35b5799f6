"""The script behind the figures of docs/reference/performance.md."""

import contextlib
import runpy

from conftest import ROOT
from harness.model.case import Case
from harness.model.faults import Outcome, failed
from harness.model.record import Record
from harness.store.folder import RunWriter, new_run


def test_the_best_peer_is_the_fastest_that_was_right_and_believed(tmp_path):
    right, wrong = Outcome("pass"), failed("wrong_value", "0")
    rows = [
        (1, "ops", right, 10, 4.0),
        (1, "quick", right, 20, 2.0),
        (1, "wrong", wrong, 1, 40.0),
        (1, "flagged", right, 2, None),
        (2, "ops", right, 10, 4.0),
        (2, "quick", right, 80, 0.5),
    ]
    with contextlib.closing(RunWriter(new_run(tmp_path, "cuda"))) as writer:
        for size, impl, outcome, time_us, speedup in rows:
            figures = {"time_us": time_us, "speedup": speedup, "aten_time_us": 40}
            figures |= {"share_of_copy": 0.8, "bytes_moved": size * 40_000_000}
            case = Case("prod", (size,))
            writer.append(Record.of("latency", impl, case, "measured", outcome, **figures))
    script = runpy.run_path(ROOT / "benchmarks" / "speed_table.py")
    cases = script["cases_of"](writer.run)
    rows = (Case("log_softmax", (size,)) for size in (2**20, 2**25))
    assert list(map(script["_limit"], rows)) == [1, 2 / 3]
    assert list(cases["over_peers"]) == [2, 4]
    assert list(cases["peers_share"].dropna()) == [0.2]

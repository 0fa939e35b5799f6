"""How long the reports take on a year of nightly runs: the figures of docs/nightly.md.

Run `python benchmarks/year_of_runs.py FOLDER`. The store that it fills is made up: the reference
run's records with noise, and a few steps.
"""

import json
import os
import random
import subprocess
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path

from harness.model.header import Version
from harness.store.folder import REFERENCE_RUNS, Run, new_run

NIGHTS = 365


def fill(store: Path) -> list[str]:
    checked, timed = (Run.open(REFERENCE_RUNS / name) for name in ("cuda-measured", "cuda-timed"))
    accuracy = "".join(json.dumps(record) + "\n" for record in checked.records([]))
    latency, draw, ids = timed.records([]), random.Random(0), []
    for night in range(NIGHTS):
        started = (datetime(2025, 1, 1) + timedelta(night)).isoformat()
        own = Version(commit=f"{draw.getrandbits(40):010x}", source_hash=str(night))
        facts = {"command": "nightly", "complete": True, "device": "made up", "started": started}
        facts |= {"ops": {"ops": checked.header.ops["ops"] | timed.header.ops["ops"]}}
        run = new_run(store, "cuda", evidence="measured", implementations={"ops": own}, **facts)
        run.folder.mkdir(parents=True, exist_ok=True)
        (run.folder / "run.json").write_text(json.dumps(run.header.to_json()))
        steps = {"logsumexp": 0.85 if night > 90 else 1, "prod": 1.1 if night > 300 else 1}
        lines = [accuracy]
        for record in latency:
            factor = draw.gauss(steps.get(record["op"], 1), 0.004)
            times = {n: record[n] * factor for n in ("time_us", "time_low_us", "time_high_us")}
            samples = [round(times["time_us"], 3)] * 8
            figures = {**times, "samples_us": samples, "aten_samples_us": samples}
            lines.append(json.dumps(record | figures) + "\n")
        (run.folder / "records.jsonl").write_text("".join(lines))
        ids.append(str(run.folder))
    return ids


def timed(store: Path, *arguments: str) -> None:
    began = time.perf_counter()
    command = [sys.executable, "-m", "harness", *arguments, "--store", str(store)]
    usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)[2]
    print(*arguments, f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss >> 10} MB")


def main(store: Path) -> None:
    first, *_, last = fill(store)
    timed(store, "report")
    timed(store, "compare", "--baseline", first, "--target", last)
    timed(store, "compare", "--baseline", "cuda", "--target", "ascend")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

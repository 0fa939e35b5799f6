"""How long the reports take on a year of nightly runs: the figures of docs/reference/validation.md.

Run `python benchmarks/year_of_runs.py FOLDER`. The store that it fills is made up: the reference
run's records with noise, and two lasting changes of speed.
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
from harness.model.record import Evidence
from harness.store.folder import REFERENCE_RUNS, Run, new_run

NIGHTS = 365
_TIMES = ("time_us", "time_low_us", "time_high_us")


def fill(store: Path, nights: int = NIGHTS) -> list[str]:
    """Write the nights, and return their folders. One op gets faster, and later another slower."""
    checked, timed = (Run.open(REFERENCE_RUNS / name) for name in ("cuda-measured", "cuda-timed"))
    accuracy_lines = b"".join(record.to_line() for record in checked.records([]))
    latencies, rng, folders = timed.records([]), random.Random(0), []
    for night in range(nights):
        version = Version(commit=f"{rng.getrandbits(40):010x}", source_hash=str(night))
        run = new_run(
            store,
            "cuda",
            command="nightly",
            complete=True,
            device="made up",
            evidence=Evidence.MEASURED,
            started=(datetime(2025, 1, 1) + timedelta(night)).isoformat(),
            implementations={"ops": version},
            ops={"ops": checked.header.ops["ops"] | timed.header.ops["ops"]},
        )
        run.folder.mkdir(parents=True, exist_ok=True)
        (run.folder / "run.json").write_text(json.dumps(run.header.to_json()))
        steps = {"logsumexp": 0.85 if night > 90 else 1, "prod": 1.1 if night > 300 else 1}
        lines = [accuracy_lines]
        for record in latencies:
            factor = rng.gauss(steps.get(record.op, 1), 0.004)
            times = {name: getattr(record, name) * factor for name in _TIMES}
            samples = (times["time_us"],) * 8
            lines.append(
                record.replace(**times, samples_us=samples, aten_samples_us=samples).to_line()
            )
        (run.folder / "records.jsonl").write_bytes(b"".join(lines))
        folders.append(str(run.folder))
    return folders


def time_command(store: Path, *arguments: str) -> None:
    """Run the harness, and print its time and its peak memory."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "harness", *arguments, "--store", str(store)]
    usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)[2]
    print(*arguments, f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss >> 10} MB")


def main(store: Path) -> None:
    first, *_, last = fill(store)
    time_command(store, "report")
    time_command(store, "compare", "--baseline", first, "--target", last)
    time_command(store, "compare", "--baseline", "cuda", "--target", "ascend")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

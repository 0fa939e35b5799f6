"""Records the reference runs again: `make reference-runs`.

The card's runs are recorded where there is an NVIDIA card, and are left as they are elsewhere.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ..implementations import OURS
from ..model.record import Record
from ..store import REFERENCE_RUNS, Run

_COMMANDS = {
    "cuda-measured": ("check", "--vendor", "cuda"),
    "cuda-timed": ("bench", "--vendor", "cuda"),
    "ascend-emulated": ("check", "--vendor", "ascend", "--emulate", "--profile", "quick"),
    "metax-emulated": ("check", "--vendor", "metax", "--emulate", "--profile", "quick"),
    "ascend-compiled": ("compile", "--vendor", "ascend"),
}
_LEFT_OUT = ("samples_us", "aten_samples_us")  # to keep the package small


def adopt(run: Run, name: str) -> None:
    """Ship what a run says of `ops`, without its samples or its machine's paths."""
    shutil.rmtree(folder := REFERENCE_RUNS / name, ignore_errors=True)
    folder.mkdir(parents=True)
    ours = {**run.header["implementations"][OURS], "path": OURS}
    header = {
        **run.header,
        "implementations": {OURS: ours},
        "ops": {OURS: run.header["ops"][OURS]},
        "findings": [finding for finding in run.header["findings"] if finding["impl"] == OURS],
    }
    header = {key: value for key, value in header.items() if key not in ("settings", "cwd")}
    (folder / "run.json").write_text(json.dumps(header, indent=1) + "\n")
    records = sorted(run.records([]), key=lambda record: (record["measure"], record["case_id"]))
    plain = (Record.from_json(record).to_json() for record in records if record["impl"] == OURS)
    kept = ({k: v for k, v in record.items() if k not in _LEFT_OUT} for record in plain)
    lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in kept)
    (folder / "records.jsonl").write_text("".join(lines))


def main() -> None:
    for name, command in _COMMANDS.items():
        with tempfile.TemporaryDirectory() as store:
            arguments = [sys.executable, "-m", "harness", *command, "--store", store, "--json"]
            answer = json.loads(subprocess.run(arguments, stdout=subprocess.PIPE).stdout)
            if answer["exit_status"] == 0:
                adopt(Run.open(Path(answer["folder"])), name)
            print(f"{name}: {'left as it is' if answer['exit_status'] else 'recorded'}")


if __name__ == "__main__":
    main()

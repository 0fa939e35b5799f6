"""Records the reference runs again: `make reference-runs`.

The card's runs are recorded where there is an NVIDIA card, and are left as they are elsewhere.
"""

import gzip
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...model.record import Record
from ...project.implementations import OURS
from ...store.folder import PACKED_RECORDS, REFERENCE_RUNS, Run

_COMMANDS = {
    "cuda-measured": ("check", "--vendor", "cuda"),
    "cuda-timed": ("bench", "--vendor", "cuda"),
    "ascend-emulated": ("check", "--vendor", "ascend", "--emulate"),
    "metax-emulated": ("check", "--vendor", "metax", "--emulate"),
    "ascend-compiled": ("compile", "--vendor", "ascend"),
}
_LEFT_OUT = ("samples_us", "aten_samples_us")  # to keep the package small


def adopt(run: Run, name: str) -> None:
    """Ship what a run says of `ops`, without its samples or its machine's paths."""
    shutil.rmtree(folder := REFERENCE_RUNS / name, ignore_errors=True)
    folder.mkdir(parents=True)
    records = [record for record in run.records([]) if record["impl"] == OURS]
    header = replace(
        run.header,
        implementations={OURS: replace(run.header.implementations[OURS], path=OURS)},
        ops={OURS: run.header.ops[OURS]},
        findings=tuple(finding for finding in run.header.findings if finding.impl == OURS),
        records=len(records),
        settings=None,
        cwd=None,
    )
    (folder / "run.json").write_text(json.dumps(header.to_json(), indent=1) + "\n")
    records.sort(key=lambda record: (record["measure"], record["case_id"]))
    plain = (msgspec.convert(r, Record).to_json() for r in records)
    kept = ({k: v for k, v in record.items() if k not in _LEFT_OUT} for record in plain)
    lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in kept)
    (folder / PACKED_RECORDS).write_bytes(gzip.compress("".join(lines).encode(), mtime=0))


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

"""Records the reference runs again: `make reference-runs`.

*Reference runs* are the results of the built-in kernels that ship with the harness, so that a user
can compare vendors without having their devices. The measured runs are recorded only on a machine
with an NVIDIA GPU, and elsewhere stay as they are.
"""

import gzip
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from ...model.settings import DEFAULT_IMPL
from ...store.folder import PACKED_RECORDS, REFERENCE_RUNS, Run

_COMMANDS = {
    "cuda-measured": ("check", "--vendor", "cuda"),
    "cuda-timed": ("bench", "--vendor", "cuda"),
    "ascend-emulated": ("check", "--vendor", "ascend", "--emulate"),
    "metax-emulated": ("check", "--vendor", "metax", "--emulate"),
    "ascend-compiled": ("compile", "--vendor", "ascend"),
}


def adopt(run: Run, name: str, impl: str = DEFAULT_IMPL) -> None:
    """Save a run's results of `impl` as the reference run `name`, with no raw times or paths."""
    shutil.rmtree(folder := REFERENCE_RUNS / name, ignore_errors=True)
    folder.mkdir(parents=True)
    records = [record for record in run.records([]) if record.impl == impl]
    header = replace(
        run.header,
        implementations={impl: replace(run.header.implementations[impl], path=impl)},
        ops={impl: run.header.ops[impl]},
        findings=tuple(finding for finding in run.header.findings if finding.impl == impl),
        records=len(records),
        settings=None,
        cwd=None,
    )
    (folder / "run.json").write_text(json.dumps(header.to_json(), indent=1) + "\n")
    records.sort(key=lambda record: (record.measure, record.case_id))
    lines = (record.replace(samples_us=(), aten_samples_us=()).to_line() for record in records)
    (folder / PACKED_RECORDS).write_bytes(gzip.compress(b"".join(lines), mtime=0))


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

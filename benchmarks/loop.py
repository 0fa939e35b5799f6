"""How soon a finding comes, and how long `--failed` takes, for docs/reference/validation.md.

    python benchmarks/loop.py

Each faulty kernel of the tests gets the default check with no GPU, until its first finding.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent / "tests"
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def faulty_kernels() -> list[tuple[str, str, str, str]]:
    """Return the module, function, op and vendor of each faulty kernel of the tests."""
    kernels = []
    for module, file in (("faulty_torch", "verdicts"), ("faulty_triton", "triton_verdicts")):
        for name, (case_id, *_) in json.loads((TESTS / f"golden/{file}.json").read_text()).items():
            function, _, vendor = name.partition(" on ")
            kernels.append((module, function, case_id.partition("/")[0], vendor or "cpu"))
    return kernels


def seconds_of(command: list[str], folder: str) -> float:
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, **_QUIET)  # type: ignore[call-overload]
    return time.perf_counter() - began


def time_check_and_rerun(
    module: str, function: str, op: str, vendor: str, folder: str
) -> tuple[float, float]:
    """Return the seconds until the first finding is printed, and those that `--failed` takes."""
    Path(folder, "mine.py").write_text(f"from {module} import {function} as {op}\n")
    command = [sys.executable, "-m", "harness", "check", "--impl", "mine.py", "--vendor", vendor]
    if vendor != "cpu":
        command.append("--emulate")
    began, first = time.perf_counter(), float("inf")
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--exitfirst"], cwd=folder, **pipes) as check:  # type: ignore[call-overload]
        for line in check.stderr:
            if line.startswith("found "):
                first = min(first, time.perf_counter() - began)
    return first, seconds_of([*command, "--failed"], folder)


def main() -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (TESTS.parent, TESTS / "kernels")))
    rows = []
    for kernel in faulty_kernels():
        with tempfile.TemporaryDirectory() as folder:
            import_s = seconds_of([sys.executable, "-c", "import torch, triton"], folder)
            rows.append((*time_check_and_rerun(*kernel, folder), import_s))
        print(kernel[1], *(f"{seconds:.1f}" for seconds in rows[-1]), flush=True)
    titles = ("The first finding", "--failed", "Importing torch and Triton")
    for title, seconds in zip(titles, zip(*rows, strict=True), strict=True):
        print(
            f"{title}: a median of {statistics.median(seconds):.1f} s, at most {max(seconds):.1f}"
        )


if __name__ == "__main__":
    main()

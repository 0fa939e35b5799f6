"""Hardware counters of `ops`, for docs/reference/performance.md.

Usage: `python benchmarks/counters.py CASES_FILE`.

It needs an NVIDIA GPU and Nsight Compute's `ncu`, under which it runs itself. Each case is counted
on its second call, with the clocks and the cache left as they are.
"""

import io
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import torch

from harness.devices.vendors.adapters import adapter_for
from harness.frontends.loading import load_specs
from harness.judging.prepared_case import PreparedCase
from harness.judging.timing.measure import timed_function_of
from harness.model.case import Case
from harness.project import implementations
from harness.runs.workloads import workload

SPECS = load_specs()
TIME = "gpu__time_duration.sum"
READ = "dram__bytes_read.sum"
WRITTEN = "dram__bytes_write.sum"
ISSUING = "smsp__issue_active.avg.pct_of_peak_sustained_elapsed"
RESIDENT = "sm__warps_active.avg.per_cycle_elapsed"
MARK = "spin_kernel"  # the kernel of `torch.cuda._sleep`, which marks the end of each case


def run_cases(cases: Iterable[Case]) -> None:
    """Call each case twice, with the profiler on for the second call."""
    ops = implementations.load(implementations.resolve(["ops"])[0])
    for case in cases:
        prepared = PreparedCase(SPECS[case.op], case, adapter_for("cuda"))
        input_sets = [prepared.tensors(prepared.adapter.device) for _ in range(2)]
        timed = timed_function_of(prepared, getattr(ops, case.op), input_sets)
        timed.batch()
        with torch.cuda.profiler.profile():  # type: ignore[no-untyped-call]
            timed.batch()
            torch.cuda._sleep(1)  # type: ignore[no-untyped-call]


def profile_launches(file: str) -> pd.DataFrame:
    """Run this script under `ncu`, and return each launch's counters and the index of its case."""
    with tempfile.NamedTemporaryFile("r") as log:
        command = [
            *("ncu", "--csv", "--page=raw", "--print-units=base", f"--log-file={log.name}"),
            *("--profile-from-start=off", "--clock-control=none", "--cache-control=none"),
            f"--metrics={TIME},{READ},{WRITTEN},{ISSUING},{RESIDENT}",
        ]
        subprocess.run([*command, sys.executable, __file__, file, "--call"], check=True)
        rows = "".join(line for line in log if line.startswith('"'))
    columns = ["Kernel Name", TIME, READ, WRITTEN, ISSUING, RESIDENT]
    unit_rows = [1]
    launches = pd.read_csv(io.StringIO(rows), usecols=columns, skiprows=unit_rows, thousands=",")
    is_mark = launches["Kernel Name"].str.contains(MARK)
    return launches.assign(case=is_mark.cumsum())[~is_mark]


def main() -> None:
    cases = list(workload.from_file(Path(sys.argv[1]), SPECS, ()).counts)
    if "--call" in sys.argv:
        run_cases(cases)
        return
    print("| Case | Kernels | Read | Written | TB/s | Issuing | Warps an SM |\n" + "|---" * 7 + "|")
    for case, (_, launches) in zip(
        cases, profile_launches(sys.argv[1]).groupby("case"), strict=True
    ):
        time_ns, read, written = (launches[name].sum() for name in (TIME, READ, WRITTEN))
        issuing, warps = (launches[n] @ launches[TIME] / time_ns for n in (ISSUING, RESIDENT))
        nbytes = case.numel * getattr(torch, case.dtype).itemsize
        print(
            f"| {case.id} | {', '.join(launches['Kernel Name'])} | {read / nbytes:.2f} "
            f"| {written / nbytes:.2f} | {(read + written) / time_ns / 1e3:.2f} "
            f"| {issuing:.0f}% | {warps:.0f} |"
        )


if __name__ == "__main__":
    main()

"""How far the timer and the verdicts can be trusted: the figures of docs/reference/validation.md.

Run `python benchmarks/timing_study.py` on an NVIDIA GPU. It drives the harness's own sampler
and verdicts over the standard cases of `ops`, and leaves out only the judging of values.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from harness.devices.vendors.adapters import Cuda
from harness.devices.vendors.facts import VENDORS
from harness.frontends.loading import BUILT_IN_SPECS
from harness.judging.prepared_case import PreparedCase
from harness.judging.timing.clocks import clock_for
from harness.judging.timing.intervals import is_tight
from harness.judging.timing.measure import figures_of, input_sets, timed_function_of
from harness.judging.timing.rounds import TimedFunction, sample_together
from harness.model.case import Case
from harness.model.faults import Outcome, Status
from harness.model.record import Evidence, Measure, Record
from harness.project import implementations
from harness.runs.regression.baseline import Baseline
from harness.runs.regression.machine import Machine
from harness.runs.regression.times import judge_change
from harness.runs.regression.verdicts import TIME_CHANGED, CaseVerdict

RERUNS = 5
PLANTED_SLOWDOWN = 0.05
GPU, SPECS = Cuda(VENDORS["cuda"]), BUILT_IN_SPECS
CASES = {case.id: case for spec in SPECS.values() for case in spec.standard_cases()}

Figures = dict[str, Any]


class Slowed(TimedFunction):
    """A function that is slowed by keeping the GPU busy for `cycles` more in each call."""

    cycles = 0.0

    def batch(self) -> None:
        super().batch()
        GPU.hold(int(self.cycles * self.batch_size))


def ours_and_aten(ops: Any, case: Case) -> dict[str, TimedFunction]:
    """Return the built-in op (under "") and aten's, compiled and ready to be timed on a case."""
    prepared = PreparedCase(SPECS[case.op], case, GPU)
    sets, _ = input_sets(prepared)
    functions = {"": getattr(ops, case.op), "aten": prepared.spec.reference}
    timed = {
        name: timed_function_of(prepared, function, sets) for name, function in functions.items()
    }
    for function in timed.values():
        function.call(0)  # compiles and loads
    GPU.synchronize()
    return timed


def measure(ops: Any, case: Case, plant: bool) -> Figures:
    """Time one case, and return its record's fields. With `plant`, our op is made 5% slower.

    `tight` says whether both times are known to within 1%.
    """
    functions, clock = ours_and_aten(ops, case), clock_for(GPU)
    if plant:
        ours = functions[""]
        sample_together([ours], clock, GPU)
        cycles_per_s = 1e6 / clock.time(lambda: GPU.hold(10**6), 0).device_s
        functions[""] = slowed = Slowed(ours.call, ours.input_sets)
        slowed.cycles = PLANTED_SLOWDOWN * figures_of("", ours)["time_us"] / 1e6 * cycles_per_s
    began = time.perf_counter()
    sample_together(functions.values(), clock, GPU)
    wall_s = time.perf_counter() - began
    figures = {
        k: v for name, timed in functions.items() for k, v in figures_of(name, timed).items()
    }
    tight = all(is_tight(timed.per_call_us("device_s"), 0.01) for timed in functions.values())
    return {**figures, "wall_s": wall_s, "tight": tight}


def record_of(case: Case, figures: Figures) -> Record:
    """Return the latency record that a run would store for these figures."""
    times = {name: value for name, value in figures.items() if name.endswith("_us")}
    return Record.of(Measure.LATENCY, "ops", case, Evidence.MEASURED, Outcome(Status.PASS), **times)


def nightly_verdicts(ops: Any, baseline: dict[str, Figures], plant: bool) -> Iterator[Figures]:
    """Compare each case with the baseline as a nightly run does, timing it again if it changed.

    In each row, `once` is the verdict after the first timing, and `verdict` is the final one.
    """
    for name, before in baseline.items():
        case = CASES[name]
        now = measure(ops, case, plant)
        change_from_baseline = Baseline(record_of(case, before), Machine()).change
        change = change_from_baseline(record_of(case, now), Machine())
        once = verdict = judge_change(change, None, len(CASES), 0)[0]
        if once in TIME_CHANGED:
            again = change_from_baseline(record_of(case, measure(ops, case, plant)), Machine())
            verdict = judge_change(change, again, len(CASES), 0)[0]
        factor = now["time_us"] / before["time_us"]
        yield {"case": name, "once": once, "verdict": verdict, "factor": factor}


def profiler_times(ops: Any) -> dict[str, float]:
    """Return torch.profiler's time for each case that launches exactly one kernel."""
    calls = 8
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for case in CASES.values():
            timed = ours_and_aten(ops, case)[""]
            timed.batch_size = calls
            GPU.hold(10**6)
            timed.batch()
            GPU.hold(1)
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    kernels.sort(key=lambda event: event.time_range.start)
    # Each `GPU.hold` is a `spin_kernel`, and a case's launches lie between a pair of them.
    holds = [index for index, event in enumerate(kernels) if "spin_kernel" in event.name]
    return {
        name: statistics.median(event.device_time for event in kernels[first + 1 : last])
        for name, first, last in zip(CASES, holds[::2], holds[1::2], strict=True)
        if last - first - 1 == calls
    }


def serve() -> None:
    """Do the one job that the standard input names, and print its answer as JSON."""
    ops = implementations.load(implementations.resolve(["ops"])[0])
    job, baseline = json.loads(sys.stdin.read())
    answer: Any
    if job == "baseline":
        answer = {name: measure(ops, case, False) for name, case in CASES.items()}
        answer["small"] = measure(ops, SPECS["log_softmax"].case((64, 1024)), False)
    else:
        answer = (
            profiler_times(ops)
            if job == "profile"
            else list(nightly_verdicts(ops, baseline, job == "plant"))
        )
    print(json.dumps(answer))


def main() -> None:
    command = [sys.executable, __file__, "--serve"]
    # All are started now, to import side by side; each touches the GPU only when it is asked.
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    waiting = [subprocess.Popen(command, **pipes) for _ in range(RERUNS + 3)]

    def in_new_process(job: str, baseline: object = None) -> Any:
        return json.loads(waiting.pop().communicate(json.dumps([job, baseline]))[0])

    def print_figure(figure: str, **values: object) -> None:
        print(json.dumps({"figure": figure, **values}), flush=True)

    baseline = in_new_process("baseline")
    small = baseline.pop("small")
    print_figure("host time", host_us=small["host_us"], aten_host_us=small["aten_host_us"])
    short = [figures for figures in baseline.values() if figures["time_us"] < 1000]
    wall_s = statistics.median(figures["wall_s"] for figures in short)
    print_figure(
        "wall time",
        cases=len(short),
        median_s=wall_s,
        tight=sum(figures["tight"] for figures in short),
    )

    long = {name: figures for name, figures in baseline.items() if figures["time_us"] >= 20}
    rows = in_new_process("plant", long)
    missed = [row for row in rows if row["verdict"] != CaseVerdict.SLOWER]
    factor = statistics.median(row["factor"] for row in rows)
    print_figure("planted", cases=len(rows), median_factor=factor, missed=missed)

    for _ in range(RERUNS):
        rows = in_new_process("rerun", baseline)
        moved = [row for row in rows if row["once"] != "same"]
        false_alarms = sum(row["verdict"] == CaseVerdict.SLOWER for row in rows)
        factors = [row["factor"] for row in rows]
        print_figure(
            "rerun",
            false_regressions=false_alarms,
            least=min(factors),
            most=max(factors),
            moved=moved,
        )

    gaps = [(baseline[name]["time_us"] - us, us) for name, us in in_new_process("profile").items()]
    outside = [gap for gap in gaps if abs(gap[0]) > 0.03 * gap[1] + 2]
    print_figure("profiler", cases=len(gaps), least=min(gaps), most=max(gaps), outside=outside)


if __name__ == "__main__":
    if "--serve" in sys.argv:
        serve()
    else:
        main()

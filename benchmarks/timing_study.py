"""How far the timer and the verdicts can be trusted: the figures of docs/timing.md.

Run `python benchmarks/timing_study.py` on an NVIDIA card. It drives the harness's own sampler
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
from harness.frontends import BUILT_IN_SPECS
from harness.judging.problem import Problem
from harness.judging.timing.clocks import clock_for
from harness.judging.timing.intervals import is_tight
from harness.judging.timing.measure import figures_of, input_sets, series_of
from harness.judging.timing.rounds import Series, sample_together
from harness.model.case import Case
from harness.project import implementations
from harness.runs.regression.baseline import Baseline
from harness.runs.regression.machine import Machine
from harness.runs.regression.times import FASTER, SLOWER, judge_change

RERUNS = 5
PLANTED = 0.05
CARD, SPECS = Cuda(VENDORS["cuda"]), BUILT_IN_SPECS
CASES = {case.id: case for spec in SPECS.values() for case in spec.standard_cases()}

Figures = dict[str, Any]


class Slowed(Series):
    """Each batch also holds the stream, for `cycles` a call."""

    cycles = 0.0

    def batch(self) -> None:
        super().batch()
        CARD.hold(int(self.cycles * self.calls))


def contestants(ops: Any, case: Case) -> dict[str, Series]:
    problem = Problem(SPECS[case.op], case, CARD)
    sets, _ = input_sets(problem)
    functions = {"": getattr(ops, case.op), "aten": problem.spec.reference}
    series = {name: series_of(problem, each, sets) for name, each in functions.items()}
    for each in series.values():
        each.call(0)  # compiles and loads
    CARD.synchronize()
    return series


def measure(ops: Any, case: Case, plant: bool) -> Figures:
    series, clock = contestants(ops, case), clock_for(CARD)
    if plant:
        ours = series[""]
        sample_together({"": ours}, clock, CARD)
        cycles_per_s = 1e6 / clock.time(lambda: CARD.hold(10**6), 0).device_s
        series[""] = slowed = Slowed(ours.call, ours.sets)
        slowed.cycles = PLANTED * figures_of("", ours)["time_us"] / 1e6 * cycles_per_s
    began = time.perf_counter()
    sample_together(series, clock, CARD)
    wall_s = time.perf_counter() - began
    figures = {k: v for name, each in series.items() for k, v in figures_of(name, each).items()}
    tight = all(is_tight(each.per_call_us("device_s"), 0.01) for each in series.values())
    return {**figures, "status": "pass", "evidence": "measured", "wall_s": wall_s, "tight": tight}


def judged(ops: Any, baseline: dict[str, Figures], plant: bool) -> Iterator[Figures]:
    """As a nightly run does it: every case, and each suspect again."""
    for name, before in baseline.items():
        now = measure(ops, CASES[name], plant)
        against = Baseline(before, Machine()).change
        once = verdict = judge_change(against(now, Machine()), None, len(CASES), 0)[0]
        if once in (SLOWER, FASTER):
            again = against(measure(ops, CASES[name], plant), Machine())
            verdict = judge_change(against(now, Machine()), again, len(CASES), 0)[0]
        factor = now["time_us"] / before["time_us"]
        yield {"case": name, "once": once, "verdict": verdict, "factor": factor}


def profiled(ops: Any) -> dict[str, float]:
    """The profiler's time for each case that is one kernel."""
    calls = 8
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for case in CASES.values():
            series = contestants(ops, case)[""]
            series.calls = calls
            CARD.hold(10**6)
            series.batch()
            CARD.hold(1)
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    kernels.sort(key=lambda event: event.time_range.start)
    holds = [index for index, event in enumerate(kernels) if "spin_kernel" in event.name]
    return {
        name: statistics.median(event.device_time for event in kernels[first + 1 : last])
        for name, first, last in zip(CASES, holds[::2], holds[1::2], strict=True)
        if last - first - 1 == calls
    }


def serve() -> None:
    ops = implementations.load(implementations.resolve(["ops"])[0])
    job, baseline = json.loads(sys.stdin.read())
    answer: Any
    if job == "baseline":
        answer = {name: measure(ops, case, False) for name, case in CASES.items()}
        answer["small"] = measure(ops, SPECS["log_softmax"].case((64, 1024)), False)
    else:
        answer = profiled(ops) if job == "profile" else list(judged(ops, baseline, job == "plant"))
    print(json.dumps(answer))


def main() -> None:
    command = [sys.executable, __file__, "--serve"]
    # All are started now, to import side by side; each touches the card only when it is asked.
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    waiting = [subprocess.Popen(command, **pipes) for _ in range(RERUNS + 3)]

    def in_new_process(job: str, baseline: object = None) -> Any:
        return json.loads(waiting.pop().communicate(json.dumps([job, baseline]))[0])

    def say(figure: str, **values: object) -> None:
        print(json.dumps({"figure": figure, **values}), flush=True)

    baseline = in_new_process("baseline")
    small = baseline.pop("small")
    say("host time", host_us=small["host_us"], aten_host_us=small["aten_host_us"])
    short = [each for each in baseline.values() if each["time_us"] < 1000]
    wall_s = statistics.median(each["wall_s"] for each in short)
    say("wall time", cases=len(short), median_s=wall_s, tight=sum(each["tight"] for each in short))

    long = {name: each for name, each in baseline.items() if each["time_us"] >= 20}
    rows = in_new_process("plant", long)
    missed = [row for row in rows if row["verdict"] != SLOWER]
    factor = statistics.median(row["factor"] for row in rows)
    say("planted", cases=len(rows), median_factor=factor, missed=missed)

    for _ in range(RERUNS):
        rows = in_new_process("rerun", baseline)
        moved = [row for row in rows if row["once"] != "same"]
        false = sum(row["verdict"] == SLOWER for row in rows)
        factors = [row["factor"] for row in rows]
        say("rerun", false_regressions=false, least=min(factors), most=max(factors), moved=moved)

    gaps = [(baseline[name]["time_us"] - us, us) for name, us in in_new_process("profile").items()]
    outside = [gap for gap in gaps if abs(gap[0]) > 0.03 * gap[1] + 2]
    say("profiler", cases=len(gaps), least=min(gaps), most=max(gaps), outside=outside)


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()

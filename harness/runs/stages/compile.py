"""`harness compile`: gather the distinct launches over all cases, and build each."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...devices.triton_internals.building.launch import Built, Launch
from ...devices.triton_internals.building.processes import Compiler
from ...model.case import Case
from ...model.errors import HarnessError
from ...model.faults import Kind, Obstacle, Outcome, Status, failed, skipped
from ...model.record import Measure
from ...project.config import one_of
from ...service.requests import CompileLaunch, RecordLaunches
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.checker import Checker
from ..executing.job import Job
from ..planning.plan import Progress

Builder = Callable[[Worker, Launch], Built]
_LIMITS_ONLY = "limits only"


def _upstream(worker: Worker, launch: Launch) -> Built:
    try:
        return worker.ask(CompileLaunch(launch))
    except WorkerLostError as lost:
        return Built(f"the compiler failed: {lost}")


def _builder(job: Job) -> Builder:
    if job.executor.vendor.target[0] == "npu":
        compiler = job.executor.enter_context(
            contextlib.closing(Compiler("ascend_stages.py", True))
        )
        return lambda worker, launch: compiler.build(launch)
    return _upstream if job.executor.vendor.architectures else lambda worker, launch: Built()


def compile_all(wanted: Sequence[str], job: Job, progress: Progress) -> None:
    vendor = job.executor.vendor
    if vendor.name == "cpu":
        raise HarnessError("cpu has no compiler: it runs Triton's interpreter")
    known = vendor.architectures or (_LIMITS_ONLY,)
    architectures = [one_of("architecture", name, known) for name in wanted] or known
    build = _builder(job)
    for each in job.plan.implementations:
        for architecture in architectures:
            checker = job.executor.checker(each.name, record_for=architecture)
            ops = job.provided(checker, Measure.COMPILE)
            cases = job.plan.accuracy_cases(each.name, ops) + job.plan.latency_cases(True, ops)
            todo = [
                c for c in dict.fromkeys(cases) if c.op in ops and not job.executor.lacks_dtype(c)
            ]
            _compile(job, checker, architecture, todo, build, progress)
            job.executor.stop_checkers()
    notes = (
        []
        if vendor.architectures
        else [
            f"{vendor.name}'s compiler needs its SDK: only the grid and warp limits were checked."
        ]
    )
    device = f"no card; built for {', '.join(architectures)}" if vendor.architectures else "no card"
    job.journal.writer.update(device=device)
    job.journal.add_notes(notes)


def _compile(
    job: Job,
    checker: Checker,
    architecture: str,
    cases: Sequence[Case],
    build: Builder,
    progress: Progress,
) -> None:
    record = functools.partial(
        job.journal.record, Measure.COMPILE, checker.name, architecture=architecture
    )
    cores = job.executor.vendor.cores

    def launches_of(worker: Worker, case: Case) -> Any:
        try:
            return worker.ask(RecordLaunches(checker.name, case), job.plan.settings.timeout)
        except WorkerLostError as lost:
            return [], skipped(Obstacle.HARNESS, f"while recording, {lost}")

    step, recorded = progress(f"record the launches of {checker.name}", len(cases)), {}
    for case, answer in checker.pool.each(launches_of, cases):
        recorded[case] = answer
        step()
    # Each launch is reported once for an op, under the first case that makes it.
    firsts: dict[Launch, dict[str, Case]] = {}
    alike: dict[Launch, Launch] = {}
    programs: collections.Counter[Launch] = collections.Counter()  # of the largest grid
    for case in cases:
        launches, outcome = recorded[case]
        if outcome:
            record(case, outcome)
        for each in dict.fromkeys(launches):
            if each.limit:
                passed = checker.settle(case, failed(Kind.LAUNCH_LIMIT, each.limit))
                record(
                    case, passed, kernel=str(each.launch), programs_per_core=each.programs / cores
                )
            else:
                launch = _as_built(job, each.launch, alike)
                firsts.setdefault(launch, {}).setdefault(case.op, case)
                programs[launch] = max(programs[launch], each.programs)

    if not any(launches or outcome for launches, outcome in recorded.values()):
        job.executor.notes[f"{checker.name} launches no Triton kernel: nothing was compiled."] = (
            None
        )
    step = progress(f"build for {architecture}", len(firsts))
    for launch, built in checker.pool.each(build, firsts):
        outcome = failed(Kind.COMPILE_ERROR, built.error) if built.error else Outcome(Status.PASS)
        figures = {"kernel": str(launch), "programs_per_core": programs[launch] / cores}
        for case in firsts[launch].values():
            record(case, checker.settle(case, outcome), **figures, **built.figures)
        step()


def _as_built(job: Job, launch: Launch, alike: dict[Launch, Launch]) -> Launch:
    """Launches that differ only in divisibility are one for Ascend's stages, which take none.

    In the quick profile, the first of them stands for the others.
    """
    plain = dataclasses.replace(launch, divisible=())
    if job.executor.vendor.target[0] == "npu":
        return plain
    return alike.setdefault(plain, launch) if job.plan.settings.profile == "quick" else launch

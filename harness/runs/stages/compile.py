"""`harness compile`: gather the distinct launches over all cases, and build each."""

import collections
import contextlib
import dataclasses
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
# Stands for the architecture of a vendor whose compiler is not available.
_LIMITS_ONLY = "limits only"


def _build_with_triton(worker: Worker, launch: Launch) -> Built:
    try:
        return worker.ask(CompileLaunch(launch))
    except WorkerLostError as lost:
        return Built(f"the compiler failed: {lost}")


def _builder(job: Job) -> Builder:
    """Return the function that compiles a launch for the job's vendor."""
    vendor = job.executor.vendor
    if vendor.target[0] == "npu":  # Ascend's compiler runs in a process of its own
        # True runs the script with the Python of Huawei's venv.
        compiler = Compiler("ascend_stages.py", True)
        job.executor.enter_context(contextlib.closing(compiler))
        return lambda worker, launch: compiler.build(launch)
    if vendor.architectures:
        return _build_with_triton
    return lambda worker, launch: Built()  # there is no compiler, so only limits are checked


def compile_all(architectures: Sequence[str], job: Job, progress: Progress) -> None:
    """Compile each implementation for these architectures or, if none is given, for all."""
    vendor, plan = job.executor.vendor, job.plan
    if vendor.name == "cpu":
        raise HarnessError("cpu has no compiler: it runs Triton's interpreter")
    known = vendor.architectures or (_LIMITS_ONLY,)
    architectures = [one_of("architecture", name, known) for name in architectures] or known
    build = _builder(job)
    for impl in plan.implementations:
        for architecture in architectures:
            # These workers record each launch for this architecture, and do not run it.
            checker = job.executor.checker(impl.name, record_for=architecture)
            job.record_absent_ops(checker, Measure.COMPILE)
            ops = job.provided_ops(checker)
            cases = dict.fromkeys(
                plan.accuracy_cases(impl.name, ops) + plan.latency_cases(True, ops)
            )
            todo = [c for c in cases if c.op in ops and not job.executor.lacks_dtype(c)]
            _compile(job, checker, architecture, todo, build, progress)
            job.executor.stop_checkers()
    if vendor.architectures:
        job.journal.writer.update(device=f"no GPU; built for {', '.join(architectures)}")
    else:
        job.journal.writer.update(device="no GPU")
        note = (
            f"{vendor.name}'s compiler needs its SDK: only the grid and warp limits were checked."
        )
        job.journal.add_notes([note])


def _compile(
    job: Job,
    checker: Checker,
    architecture: str,
    cases: Sequence[Case],
    build: Builder,
    progress: Progress,
) -> None:
    """Collect the launches that the cases make, build each distinct one, and store the results.

    A launch that exceeds a limit of the vendor, such as the grid's size, fails without a build.
    """

    def store_outcome(case: Case, outcome: Outcome, **fields: Any) -> None:
        fields["architecture"] = architecture
        job.journal.record(Measure.COMPILE, checker.name, case, outcome, **fields)

    def store_launch_outcome(
        case: Case, outcome: Outcome, launch: Launch, programs: int, **fields: Any
    ) -> None:
        fields["programs_per_core"] = programs / job.executor.vendor.cores
        store_outcome(case, checker.apply_policy(case, outcome), kernel=str(launch), **fields)

    def launches_of(worker: Worker, case: Case) -> Any:
        """Return the case's launches, and an outcome if there is one to store for the case."""
        try:
            return worker.ask(RecordLaunches(checker.name, case), job.plan.settings.timeout)
        except WorkerLostError as lost:
            return [], skipped(Obstacle.HARNESS, f"while recording, {lost}")

    step, recorded = progress(f"record the launches of {checker.name}", len(cases)), {}
    for case, answer in checker.pool.each(launches_of, cases):
        recorded[case] = answer
        step()
    # Each launch is reported once for an op, under the first case that makes it.
    first_cases: dict[Launch, dict[str, Case]] = {}
    representatives: dict[Launch, Launch] = {}
    max_programs: collections.Counter[Launch] = collections.Counter()
    for case in cases:
        launches, outcome = recorded[case]
        if outcome:
            store_outcome(case, outcome)
        for recorded_launch in dict.fromkeys(launches):
            if recorded_launch.limit:
                store_launch_outcome(
                    case,
                    failed(Kind.LAUNCH_LIMIT, recorded_launch.limit),
                    recorded_launch.launch,
                    recorded_launch.programs,
                )
            else:
                launch = _launch_to_build(job, recorded_launch.launch, representatives)
                first_cases.setdefault(launch, {}).setdefault(case.op, case)
                max_programs[launch] = max(max_programs[launch], recorded_launch.programs)

    if not any(launches or outcome for launches, outcome in recorded.values()):
        job.executor.notes.append(
            f"{checker.name} launches no Triton kernel: nothing was compiled."
        )
    step = progress(f"build for {architecture}", len(first_cases))
    for launch, built in checker.pool.each(build, first_cases):
        outcome = failed(Kind.COMPILE_ERROR, built.error) if built.error else Outcome(Status.PASS)
        if built.unasked:  # why the launch did not get as far as the compiler
            outcome = skipped(Obstacle.HARNESS, built.unasked)
        # `figures` says what the kernel uses, such as registers and shared memory.
        for case in first_cases[launch].values():
            store_launch_outcome(case, outcome, launch, max_programs[launch], **built.figures)
        step()


def _launch_to_build(job: Job, launch: Launch, representatives: dict[Launch, Launch]) -> Launch:
    """Return the launch to compile in place of `launch`.

    Launches that differ only in Triton's divisibility hints can share one build. On Ascend they
    always do, since its compiler takes no such hints. Elsewhere they do only in the quick profile,
    where `representatives` keeps the first launch of each such set.
    """
    without_hints = dataclasses.replace(launch, divisible=())
    if job.executor.vendor.target[0] == "npu":
        return without_hints
    if job.plan.settings.profile == "quick":
        return representatives.setdefault(without_hints, launch)
    return launch

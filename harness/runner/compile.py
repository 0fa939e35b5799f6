"""`harness compile`: gather the distinct launches over all cases, and build each."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..compiling import ascend
from ..compiling.launch import Built, Launch
from ..config import one_of
from ..errors import HarnessError
from ..model.case import Case
from ..model.faults import NOT_CHECKED, PASS, Outcome, failed
from ..model.record import COMPILE
from ..session import Progress, Session
from ..workers.worker import Worker, WorkerLostError
from . import selection
from .checker import Checker

Builder = Callable[[Worker, Launch], Built]
_LIMITS_ONLY = "limits only"


def _upstream(worker: Worker, launch: Launch) -> Built:
    try:
        return worker.ask("compile_launch", launch)
    except WorkerLostError as lost:
        return Built(f"the compiler failed: {lost}")


def _builder(session: Session) -> Builder:
    if session.vendor.target[0] == "npu":
        compiler = session.enter_context(contextlib.closing(ascend.Compiler()))
        return lambda worker, launch: compiler.build(launch)
    return _upstream if session.vendor.architectures else lambda worker, launch: Built()


def compile_all(wanted: Sequence[str], session: Session, progress: Progress) -> None:
    vendor, settings = session.vendor, session.settings
    if vendor.name == "cpu":
        raise HarnessError("cpu has no compiler: it runs Triton's interpreter")
    known = vendor.architectures or (_LIMITS_ONLY,)
    architectures = [one_of("architecture", name, known) for name in wanted] or known
    build = _builder(session)
    cases = [
        case
        for spec in session.specs.values()
        for case in selection.accuracy_cases(settings, spec)
        + selection.latency_cases(settings, spec, True)
    ]
    for each in session.implementations:
        for architecture in architectures:
            checker = session.checker(each.name, record_for=architecture)
            ops = session.provided(checker, COMPILE)
            todo = [c for c in dict.fromkeys(cases) if c.op in ops and not session.lacks_dtype(c)]
            _compile(session, checker, architecture, todo, build, progress)
            session.stop_checkers()
    notes = (
        []
        if vendor.architectures
        else [
            f"{vendor.name}'s compiler needs its SDK: only the grid and warp limits were checked."
        ]
    )
    device = f"no card; built for {', '.join(architectures)}" if vendor.architectures else "no card"
    session.writer.update(device=device, notes=session.writer.header["notes"] + notes)


def _compile(
    session: Session,
    checker: Checker,
    architecture: str,
    cases: Sequence[Case],
    build: Builder,
    progress: Progress,
) -> None:
    record = functools.partial(session.record, COMPILE, checker.name, architecture=architecture)

    def launches_of(worker: Worker, case: Case) -> Any:
        try:
            return worker.ask(
                "record_launches", checker.name, case, timeout_s=session.settings.timeout
            )
        except WorkerLostError as lost:
            return [], Outcome(NOT_CHECKED, reason=f"while recording, {lost}")

    step, recorded = progress(f"record the launches of {checker.name}", len(cases)), {}
    for case, answer in checker.pool.each(launches_of, cases):
        recorded[case] = answer
        step()
    # Each launch is reported once for an op, under the first case that makes it.
    firsts: dict[Launch, dict[str, Case]] = {}
    for case in cases:
        launches, outcome = recorded[case]
        if outcome:
            record(case, outcome)
        for launch, limit in dict.fromkeys(launches):
            if limit:
                record(
                    case, checker.settle(case, failed("launch_limit", limit)), kernel=str(launch)
                )
            else:
                firsts.setdefault(_as_built(session, launch), {}).setdefault(case.op, case)

    step = progress(f"build for {architecture}", len(firsts))
    for launch, built in checker.pool.each(build, firsts):
        outcome = failed("compile_error", built.error) if built.error else Outcome(PASS)
        for case in firsts[launch].values():
            record(case, checker.settle(case, outcome), kernel=str(launch), **built.figures)
        step()


def _as_built(session: Session, launch: Launch) -> Launch:
    """Ascend's stages take no divisibility, so launches that differ only in it are one."""
    return (
        dataclasses.replace(launch, divisible=()) if session.vendor.target[0] == "npu" else launch
    )

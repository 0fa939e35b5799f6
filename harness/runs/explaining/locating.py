"""Asking for a finding's lines. A fault that came on a card is traced in the interpreter too."""

from ...model.case import OTHER_DEVICE, STREAMS
from ...model.errors import HarnessError
from ...model.faults import Kind
from ...model.header import Place
from ...service.requests import Locate
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.checker import INTERPRETER_ELEMENTS, Checker
from ..executing.job import Job
from .findings import Cause


def located(
    job: Job, checker: Checker, worker: Worker, cause: Cause
) -> tuple[tuple[Place, ...], str]:
    """The lines, or why there are none."""
    case, fault = cause.case, cause.fault
    if not checker.implementation.path:
        return (), ""
    if checker.on_gpu and job.plan.settings.ray:  # its workers hold the cluster's devices
        return (), "not looked for with --ray; `--emulate --cases RUN` finds it"
    if fault.kind in (Kind.HANG, Kind.OUT_OF_MEMORY) or (
        fault.kind == Kind.CRASH and not checker.on_gpu
    ):
        return (), "not found: the call does not come to its end"
    if case.scenario in (STREAMS, OTHER_DEVICE) or job.plan.elements(case) > INTERPRETER_ELEMENTS:
        return (), "not found: only a card can run this case"
    request, timeout_s = (
        Locate(checker.name, case, checker.tolerance(case), fault, tuple(cause.cases[:8])),
        job.plan.settings.timeout,
    )
    try:
        if not checker.on_gpu:
            return worker.ask(request, timeout_s)
        return (
            job.executor.interpreter(checker.name)
            .submit(lambda own: own.ask(request, timeout_s))
            .result()
        )
    except (WorkerLostError, HarnessError) as error:
        return (), f"not found: in the interpreter, {error}"

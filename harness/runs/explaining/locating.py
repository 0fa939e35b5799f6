"""Asking a worker for the source lines behind a fault.

The search runs in Triton's interpreter, even if the fault was seen on a GPU.
"""

import dataclasses

from ...model.case import NEW_PROCESS
from ...model.errors import HarnessError
from ...model.faults import Kind, Place
from ...service.requests import Locate
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.checker import INTERPRETER_ELEMENTS, Checker, needs_gpu_features
from ..executing.job import Job
from .findings import Cause


def locate(
    job: Job, checker: Checker, worker: Worker, cause: Cause
) -> tuple[tuple[Place, ...], str]:
    """Return the source lines that a cause is traced to, and "", or else no lines and the reason.

    A `Cause` is a group of failures that seem to be one bug, with its smallest failing case.
    """
    case, fault = cause.case, cause.fault
    if fault.where:  # the check itself has seen the lines
        return fault.where, ""
    # This invariant is that another process gives the same bits.
    if case.invariant == NEW_PROCESS:
        return (), "not looked for: it depends on the process, as on a seed, a hash or a clock"
    if not checker.implementation.path:
        return (), "not looked for: the implementation has no source file"
    if checker.on_gpu and job.plan.settings.ray:  # its workers hold the cluster's devices
        return (), "not looked for with --ray; `--emulate --cases RUN` finds it"
    crashes_the_interpreter = fault.kind == Kind.CRASH and not checker.on_gpu
    if fault.kind in (Kind.HANG, Kind.OUT_OF_MEMORY) or crashes_the_interpreter:
        return (), "not found: the call does not come to its end"
    # The features are side streams, a second GPU and CUDA graphs.
    if needs_gpu_features(case) or job.plan.elements(case) > INTERPRETER_ELEMENTS:
        return (), "not found: only a GPU can run this case"
    tolerance = checker.tolerance(case)
    # An imprecise result is outside the error bound but was tolerated, so trace it as wrong.
    if fault.kind is Kind.IMPRECISE:
        tolerance = dataclasses.replace(tolerance, is_strict=True)
        fault = fault.replace(kind=Kind.WRONG_VALUE)
    is_hurried = job.checks_many_ops(checker)
    request = Locate(checker.name, case, tolerance, fault, tuple(cause.cases[:8]), is_hurried)

    def ask(interpreter: Worker) -> tuple[tuple[Place, ...], str]:
        places, note = interpreter.ask(request, job.plan.settings.timeout)
        return places, note

    try:
        if checker.on_gpu:
            return checker.interpreting_pool.submit(ask).result()
        return ask(worker)
    except (WorkerLostError, HarnessError) as error:
        return (), f"not found: in the interpreter, {error}"

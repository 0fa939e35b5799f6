"""What a repro script calls: `replay` to check a case again, and `emulate` for a fake GPU.

The fake GPU lets code that asks for a GPU run on the CPU, with its kernels in Triton's interpreter.
"""

import atexit
import contextlib
import math
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .devices.vendors.facts import VENDORS
from .isolation import scratch
from .judging.oracles.oracle import Tolerance
from .model.case import ATEN, LARGE_SIZES, NEW_PROCESS, Case
from .model.errors import HarnessError
from .model.faults import IMPORT_ERRORS, Kind, Outcome, Status
from .project.implementations import Implementation, resolve
from .runs.executing.checker import ask_verdict
from .runs.executing.processes import compare_processes
from .runs.explaining.repros import LENT_CHECKERS
from .service.requests import Judge, Offers
from .workers.pool import Pool
from .workers.setup import Setup
from .workers.worker import Worker


def emulate(vendor: str) -> None:
    """Give this process a fake GPU of `vendor`, and the corrections to Triton's interpreter."""
    from .devices import emulation
    from .devices.emulation import fake_device

    if not fake_device.is_installed():
        # A temporary home keeps the interpreter's autotuning results out of the library's caches.
        home = tempfile.mkdtemp(prefix="harness-home-")
        atexit.register(shutil.rmtree, home, ignore_errors=True)
        scratch.use_environment(scratch.make_home(Path(home)))
        emulation.install(VENDORS[vendor])


def replay(
    *,
    name: str,
    module: str,
    function: str,
    case: dict[str, Any],
    kind: str,
    vendor: str,
    emulate: bool,
    bound_scale: float,
    path: str = "",
    spec_files: tuple[str, ...] = (),
    after: Sequence[dict[str, Any]] = (),
    threads: int = 1,
    timeout_s: float = 30.0,
    tries: int = 1,
    tries_s: float = 0.0,
    precision: Sequence[str] = (),
    root: str = "",
    overwrites: Sequence[str] = (),
    masked_lanes_are_zero: bool = False,
    sizes: tuple[tuple[str, tuple[int, ...]], ...] = (),
    captured: str = "",
    most_elements: int | None = None,
) -> int:
    """Judge a case again. Return 1 if the fault is still there, 0 if not, and 2 if unknown.

    Parameters:
        name, path, module, root: The fields of the `Implementation`. With no path, it is found by
            its module or its name.
        function: The name of its function for the case's op.
        case: The case, as `Case.to_json` gives it.
        kind: The kind of fault that was found.
        vendor, emulate, spec_files: As `--vendor`, `--emulate` and `--spec`.
        bound_scale: The factor by which the user has widened the error bound.
        precision: The lower precisions, such as tf32, that the implementation may compute in.
        overwrites: The arguments that it may use as scratch memory.
        masked_lanes_are_zero: Whether it may rely on 0 from a masked load with no `other`.
        sizes: For each named size that it restricts, the only values that it supports.
        threads: The number of torch's CPU threads, on which the order of summation depends.
        timeout_s: The seconds after which a call counts as a hang.
        after: Cases to run first, for a fault that depends on earlier calls.
        tries, tries_s: How often, and for how long, to repeat a case that fails only by chance.
        captured: The folder of a program's calls, if the case is one of them.
        most_elements: The element count to which that call is cut down, or None for no limit.
    """
    op = case["op"]
    try:
        path = path or resolve([module or name])[0].path
    except HarnessError as error:
        print(f"cannot run: {error}", file=sys.stderr)
        return 2
    setup = Setup(
        (Implementation(name, path, module, root),),
        vendor,
        emulate,
        spec_files=spec_files,
        names={op: function},
        threads=threads,
        catalogue=(op,) if op.startswith(ATEN) else (),
        captured=captured,
        most_elements=most_elements or math.inf,
    )
    tolerance = Tolerance(
        bound_scale,
        tuple(precision),
        overwrites=tuple(overwrites),
        masked_lanes_are_zero=masked_lanes_are_zero,
        sizes=sizes,
    )
    try:
        running_pool = None
        # A running check that is trying out this script lends it the check's own workers.
        if checker := LENT_CHECKERS.get(name):
            # Hollow tensors work only in the interpreter.
            is_hollow = case.get("invariant") == LARGE_SIZES
            running_pool = checker.interpreting_pool if is_hollow else checker.pool
        with (
            contextlib.nullcontext(running_pool) if running_pool else Pool([Worker(setup)]) as pool
        ):
            if op not in pool.ask(Offers(name), max(timeout_s, 30.0)).provided:
                raise HarnessError(f"{name} has no {function}")

            def ask(worker: Worker, parsed: Case) -> Outcome:
                # `patient` lets Triton's interpreter run more programs before it gives up.
                return ask_verdict(worker, Judge(name, parsed, tolerance, patient=True), timeout_s)

            def judge(stored_case: dict[str, Any]) -> Outcome:
                """Judge a case in a worker, or in two if it compares bits between processes."""
                if (parsed := Case.from_json(stored_case)).invariant == NEW_PROCESS:
                    return pool.submit(compare_processes, [parsed], ask, True).result()[parsed]
                return pool.submit(ask, parsed).result()

            for earlier in after:
                judge(earlier)
            outcome = judge(case)
            deadline = time.monotonic() + tries_s
            for _ in range(tries - 1):
                if outcome.status == Status.PASS and time.monotonic() < deadline:
                    outcome = judge(case)
    except HarnessError as error:
        print(f"cannot run: {error}", file=sys.stderr)
        return 2
    if outcome.status not in (Status.PASS, Status.FAULT):
        print(f"cannot tell: {outcome.reason}", file=sys.stderr)
        return 2
    faults = outcome.unfixed_faults(kind)  # a partial fix may have turned it into another kind
    # A failed import is a problem of this environment, unless the fault itself was an exception.
    if kind != Kind.RAISED and any(fault.exception in IMPORT_ERRORS for fault in faults):
        print(f"cannot run: {faults[0].actual}", file=sys.stderr)
        return 2
    print("\n".join(f"the fault stands: {fault.kind}: {fault}" for fault in faults) or "fixed")
    return 1 if faults else 0

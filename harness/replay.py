"""What a repro script calls when its fault takes the harness's guards to show."""

import contextlib
import sys
import time
from collections.abc import Sequence
from typing import Any

from .judging.oracles.oracle import Tolerance
from .model.case import ATEN, Case
from .model.errors import HarnessError
from .model.faults import Kind, Outcome, Status
from .project.implementations import Implementation
from .runs.executing.checker import ask_verdict
from .runs.explaining.repros import LENT_POOLS
from .service.requests import Judge, Offers
from .workers.pool import Pool
from .workers.setup import Setup
from .workers.worker import Worker

_NO_IMPORT = ("ImportError", "ModuleNotFoundError")


def replay(
    *,
    name: str,
    path: str,
    module: str,
    function: str,
    case: dict[str, Any],
    kind: str,
    vendor: str,
    emulate: bool,
    spec_files: tuple[str, ...],
    bound_scale: float,
    after: Sequence[dict[str, Any]] = (),
    timeout_s: float = 30.0,
    tries: int = 1,
    tries_s: float = 0.0,
    precision: Sequence[str] = (),
    root: str = "",
) -> int:
    """The exit status: 1 while the fault stands, 0 once it is fixed, 2 if that cannot be told."""
    implementation, names = Implementation(name, path, module, root), {case["op"]: function}
    catalogue = (case["op"],) if case["op"].startswith(ATEN) else ()
    setup = Setup(
        (implementation,), vendor, emulate, spec_files=spec_files, names=names, catalogue=catalogue
    )
    try:
        lent = LENT_POOLS.get(name)
        with contextlib.nullcontext(lent) if lent else Pool([Worker(setup)]) as pool:
            if case["op"] not in pool.ask(Offers(name), max(timeout_s, 30.0)).provided:
                raise HarnessError(f"{name} has no {function}")

            def judge(each: dict[str, Any]) -> Outcome:
                request = Judge(
                    name,
                    Case.from_json(each),
                    Tolerance(bound_scale, tuple(precision)),
                    patient=True,
                )
                return pool.submit(ask_verdict, request, timeout_s).result()

            for earlier in after:
                judge(earlier)
            outcome, deadline = judge(case), time.monotonic() + tries_s
            for _ in range(tries - 1):
                if outcome.status == Status.PASS and time.monotonic() < deadline:
                    outcome = judge(case)
    except HarnessError as error:
        print(f"cannot run: {error}", file=sys.stderr)
        return 2
    if outcome.status not in (Status.PASS, Status.FAULT):
        print(f"cannot tell: {outcome.reason}", file=sys.stderr)
        return 2
    standing = outcome.showing(kind)
    if kind != Kind.RAISED and any(f.actual.startswith(_NO_IMPORT) for f in standing):
        print(f"cannot run: {standing[0].actual}", file=sys.stderr)
        return 2
    print("\n".join(f"the fault stands: {f.kind}: {f}" for f in standing) or "fixed")
    return 1 if standing else 0

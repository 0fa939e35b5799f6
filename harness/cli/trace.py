"""`harness trace`."""

import os
import sys
from pathlib import Path

from ..model.case import ATEN
from ..model.errors import HarnessError
from ..project.config import names_in, op_named
from ..runs.workloads import trace as tracing
from ..store.folder import writing_to
from .streams import print_json
from .terminal import say


def trace(as_json: bool, command: list[str], out: Path, steps: int, op: list[str] | None) -> int:
    """Run a program, write its op calls to a file of cases, and return the exit status.

    The counts of calls are divided by `steps`, the number of steps that the program runs. `op` has
    patterns of aten overloads to record.
    """
    out = out.resolve()
    if out.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
        raise HarnessError(f"cannot write to {out}")
    patterns = list(map(op_named, names_in(op)))
    if others := [pattern for pattern in patterns if not pattern.startswith(ATEN)]:
        raise HarnessError(f"--op {others[0]}: here it takes overloads of aten, as in 'aten::*'")
    calls, left_out, program_status = tracing.trace(
        command, patterns, sys.stderr if as_json else None
    )
    ended = f"the program exited with status {program_status}"
    if not calls:
        raise HarnessError(f"{ended}, and called none of the ops; {out.name} is left as it was")
    with writing_to(out):
        tracing.write_cases(calls, steps, out)
    status = 2 if program_status else 0
    if as_json:
        counts = {"cases": len(calls), "calls": calls.total(), "left_out": left_out}
        print_json(
            {"file": str(out), **counts, "program_status": program_status, "exit_status": status}
        )
        return status
    if left_out:
        also = ", or of ops that the catalogue lacks," if patterns else ""
        say(f"{left_out} call(s) on complex or overlapping tensors{also} are left out", "yellow")
    if program_status:
        say(f"{ended}; these are its calls until then", "yellow")
    say(f"{calls.total()} call(s) in {len(calls)} case(s): {out}", "bold")
    return status

"""`harness ops`: the ops that can be judged, and what was inferred about each."""

from typing import Any

from ..frontends.aten import catalogue
from ..frontends.loading import BUILT_IN_SPECS
from ..model.case import ATEN
from ..project.config import load_settings
from ..runs.executing.executor import Executor
from ..runs.planning.plan import Plan
from .streams import print_json
from .terminal import say


def ops(as_json: bool, **flags: Any) -> int:
    """Print each chosen op with its signatures, and return the exit status."""
    plan = Plan(
        load_settings({"against": "", "ray": "", "shape": (), "dim": "", "cases": ""}, **flags)
    )
    provided: dict[str, list[str]] = {}
    if flags["impl"]:
        with Executor(plan) as executor:
            provided = {name: executor.checker(name, 1).provided for name in plan.names_under_test}
    entries: list[dict[str, Any]] = [
        {
            "op": op,
            "built_in": spec is BUILT_IN_SPECS.get(op),
            **{"sizes": [], "notes": [], **spec.inputs.describe()},
            "dtypes": list(spec.inputs.dtypes),
            "gradient": any(True for _ in spec.gradient_cases()),
            "provided_by": [name for name, its_ops in provided.items() if op in its_ops],
        }
        for op, spec in plan.specs.items()
    ]
    patterns = [pattern for pattern in plan.settings.op if pattern.startswith(ATEN)]
    # These are the aten overloads that have no entry in the catalogue, each with the reason.
    reasons = catalogue.index().left_out if patterns else {}
    left_out = [
        {"op": op, "reason": why} for op, why in reasons.items() if plan.settings.chooses(op)
    ]
    if as_json:
        print_json({"ops": entries, "left_out": left_out, "exit_status": 0})
        return 0
    for entry in entries:
        for number, signature in enumerate(entry["signatures"]):
            is_absent = provided and not entry["provided_by"]
            say(
                f"{signature}  (not provided)" if is_absent else signature,
                "" if is_absent else "bold",
            )
            for size in entry["sizes"][number] if entry["sizes"] else ():
                say(f"  {size}")
        if not (entry["built_in"] or entry["op"].startswith(ATEN)):
            # In a signature, T stands for the case's dtype.
            say(f"  T: {', '.join(entry['dtypes'])}")
            say(f"  the reference {'has a' if entry['gradient'] else 'has no'} gradient")
        for note in entry["notes"]:
            say(f"  {note}", "yellow")
        if entry["provided_by"]:
            say(f"  provided by: {', '.join(entry['provided_by'])}")
    for entry in left_out:
        say("{op} is left out: {reason}".format(**entry))
    if patterns:
        counts = "".join(
            f"; {name} provides {len(set(ops) & set(plan.specs)):,}"
            for name, ops in provided.items()
        )
        say(f"{len(entries):,} ops, and {len(left_out):,} left out{counts}.", "bold")
    elif not plan.settings.op:
        say("--op 'aten::*' lists the catalogue of aten's overloads.")
    return 0

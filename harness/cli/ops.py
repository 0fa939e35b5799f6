"""`harness ops`: the ops that can be judged, and what was inferred of each."""

from typing import Any

from ..config import load_settings
from ..runner.executor import Executor
from ..runner.plan import Plan
from ..specs import ROW_SPECS
from .terminal import print_json, say


def ops(as_json: bool, **flags: Any) -> int:
    plan = Plan(
        load_settings({"against": "", "ray": "", "shape": (), "dim": "", "cases": ""}, **flags)
    )
    provided: dict[str, list[str]] = {}
    if flags["impl"]:
        with Executor(plan) as executor:
            provided = {name: executor.checker(name, 1).provided for name in plan.subjects}
    entries: list[dict[str, Any]] = [
        {
            "op": op,
            "built_in": spec is ROW_SPECS.get(op),
            **{"sizes": [], "notes": [], **spec.calls.describe()},
            "dtypes": list(spec.calls.dtypes),
            "gradient": any(True for _ in spec.gradient_cases()),
            "provided_by": [name for name, own in provided.items() if op in own],
        }
        for op, spec in plan.specs.items()
    ]
    if as_json:
        print_json({"ops": entries, "exit_status": 0})
        return 0
    for entry in entries:
        for number, signature in enumerate(entry["signatures"]):
            absent = provided and not entry["provided_by"]
            say(f"{signature}  (not provided)" if absent else signature, "" if absent else "bold")
            for size in entry["sizes"][number] if entry["sizes"] else ():
                say(f"  {size}")
        if not entry["built_in"]:
            say(f"  T: {', '.join(entry['dtypes'])}")
            say(f"  the reference {'has a' if entry['gradient'] else 'has no'} gradient")
        for note in entry["notes"]:
            say(f"  {note}", "yellow")
        if entry["provided_by"]:
            say(f"  provided by: {', '.join(entry['provided_by'])}")
    return 0

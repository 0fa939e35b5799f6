"""One case in this process, under the same settings and into the same store as a job's."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ...devices.triton_internals import hooks, interpreting
from ...devices.vendors import adapters
from ...judging.checks.calls import Subject
from ...judging.checks.judge import judge
from ...judging.spec import Spec
from ...judging.timing.measure import Timing, time_case
from ...model.case import Case
from ...model.record import Evidence, Measure, Record
from ...model.settings import Settings
from ...project.implementations import Implementation, name_of
from ...store.folder import RunWriter, new_run
from ..planning import found, known_failures
from ..planning.policy import Policy, parse_supports
from ..results import verdict
from ..results.withdrawal import withdraw_for


@functools.cache
def _adapter(interpreted: bool) -> adapters.Adapter:
    adapter = adapters.adapter_for("cpu" if interpreted else adapters.detect())
    if interpreted:
        interpreting.install(adapter.vendor)
    return adapter


def _about(op: str, settings: Settings) -> Settings:
    """What the settings declare of this op. They may name others, whose specs are not loaded."""

    def own(table: Mapping[str, Any]) -> dict[str, Any]:
        return {name: entry for name, entry in table.items() if name in (op, "*")}

    file = settings.known_failures_file
    listed = (*settings.known_failures, *(known_failures.read(Path(file)) if file else ()))
    known = tuple(entry for entry in listed if entry.get("op") == op)
    tables = {"supports": own(settings.supports), "bound_scale": own(settings.bound_scale)}
    return msgspec.structs.replace(
        settings, known_failures=known, known_failures_file="", names={}, **tables
    )


def record_of(
    settings: Settings,
    spec: Spec,
    function: Callable[..., Any],
    case: Case,
    timed: bool,
    store: bool,
) -> Record:
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    declared = getattr(module, "SUPPORTS", {})
    settings = _about(spec.name, settings)
    policy = Policy(settings, [spec.name])
    support = parse_supports(
        _about(spec.name, Settings(supports=declared)).supports | settings.supports, [spec.name]
    )[spec.name]
    adapter = _adapter(hooks.is_interpreting())
    subject = Subject(spec, spec.adapt(function), adapter, policy.tolerance(support, case))
    timing = time_case({"": subject}, case)[""] if timed else Timing(judge(subject, case))
    outcome = policy.apply(spec, support, case, timing.outcome)

    path = getattr(module, "__file__", None) or ""
    own = Implementation(name_of(path) if path else getattr(function, "__name__", "function"), path)
    measure, evidence = (
        Measure.LATENCY if timed else Measure.ACCURACY,
        Evidence.MEASURED if adapter.on_gpu else Evidence.EMULATED,
    )
    record = Record.of(measure, own.name, case, evidence, outcome, **timing.figures)
    if store:
        facts: dict[str, Any] = {
            "command": "api",
            "evidence": evidence,
            "notes": tuple(policy.notes()),
        }
        facts |= {"implementations": {own.name: own.version()}, **adapter.environment()}
        with contextlib.closing(
            RunWriter(new_run(Path(settings.store), adapter.vendor.name, **facts))
        ) as writer:
            writer.append(record)
            writer.finish(verdict.is_complete([record], 1))
        withdraw_for(writer.run, record)
        found.remember(settings, own.name, [case] if record.faults else [])
    return record

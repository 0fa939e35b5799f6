"""Judging or timing one case in this process, for the Python API. It starts no worker."""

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
from ..planning import earlier_failures, known_failures
from ..planning.policy import Policy
from ..planning.supports import parse_supports
from ..results import verdict
from ..results.withdrawal import withdraw_report_if_failing


@functools.cache
def _adapter(interpreted: bool) -> adapters.Adapter:
    adapter = adapters.adapter_for("cpu" if interpreted else adapters.detect())
    if interpreted:
        interpreting.install(adapter.vendor)
    return adapter


def _entries_for(op: str, table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in table.items() if name in (op, "*")}


def _settings_for(op: str, settings: Settings) -> Settings:
    """Return the settings without their entries for other ops, whose specs are not loaded."""
    listed = list(settings.known_failures)
    if settings.known_failures_file:
        listed += known_failures.read(Path(settings.known_failures_file))
    return msgspec.structs.replace(
        settings,
        known_failures=tuple(entry for entry in listed if entry.get("op") == op),
        known_failures_file="",
        names={},
        supports=_entries_for(op, settings.supports),
        bound_scale=_entries_for(op, settings.bound_scale),
    )


def record_of(
    settings: Settings,
    spec: Spec,
    function: Callable[..., Any],
    case: Case,
    timed: bool,
    store: bool,
) -> Record:
    """Judge `function` on a case, and time it if `timed`. With `store`, save it as a run."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    settings = _settings_for(spec.name, settings)
    policy = Policy(settings, [spec.name])
    declared = _entries_for(spec.name, getattr(module, "SUPPORTS", {}))
    support = parse_supports(declared | settings.supports, [spec.name])[spec.name]
    adapter = _adapter(hooks.is_interpreting())
    subject = Subject(spec, spec.adapt(function), adapter, policy.tolerance(support, case))
    timing = time_case({"": subject}, case)[""] if timed else Timing(judge(subject, case))
    outcome = policy.apply(spec, support, case, timing.outcome)

    path = getattr(module, "__file__", None) or ""
    name = name_of(path) if path else getattr(function, "__name__", "function")
    measure = Measure.LATENCY if timed else Measure.ACCURACY
    evidence = Evidence.MEASURED if adapter.on_gpu else Evidence.EMULATED
    record = Record.of(measure, name, case, evidence, outcome, **timing.figures)
    if store:
        run = new_run(
            Path(settings.store),
            adapter.vendor.name,
            command="api",
            evidence=evidence,
            notes=tuple(policy.notes()),
            implementations={name: Implementation(name, path).version()},
            **adapter.environment(),
        )
        with contextlib.closing(RunWriter(run)) as writer:
            writer.append(record)
            writer.finish(verdict.is_complete([record], 1))
        withdraw_report_if_failing(writer.run, record)
        earlier_failures.remember(settings, name, [case] if record.faults else [])
    return record

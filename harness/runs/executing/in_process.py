"""Judging or timing one case in this process, for the Python API. It starts no worker."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ...devices.emulation import on_demand
from ...devices.emulation.host import OnTheHost
from ...devices.triton_internals import hooks
from ...devices.vendors import adapters
from ...judging.checks.calls import FunctionUnderTest
from ...judging.checks.judge import judge
from ...judging.oracles.oracle import Tolerance
from ...judging.spec import Spec
from ...judging.timing.measure import Timing, time_case
from ...model.case import Case
from ...model.errors import HarnessError
from ...model.faults import Outcome
from ...model.record import Evidence, Measure, Record
from ...model.settings import Settings
from ...project.implementations import Implementation, name_of
from ...store.folder import RunWriter, new_run
from ..planning import earlier_failures, known_failures
from ..planning.policy import Policy
from ..planning.supports import parse_supports
from ..results import verdict
from ..results.withdrawal import withdraw_report_if_failing

# Returns the context to enter around each call of the user's code.
Watched = Callable[[], contextlib.AbstractContextManager[Any]]


@functools.cache
def _vendor() -> str:
    return adapters.detect()


@contextlib.contextmanager
def device_in_process(may_use_gpu: bool = True) -> Iterator[tuple[adapters.Adapter, Watched]]:
    """Yield the device for calls in this process, and a context to enter around the user's code.

    With no GPU, or with TRITON_INTERPRET=1, that is the interpreter on a fake device, and the
    context makes `device="cuda"` mean the CPU.
    """
    if hooks.is_interpreting() or _vendor() == "cpu":
        with on_demand.fake_device_inside():
            yield adapters.adapter_for("cpu"), OnTheHost
    else:
        yield adapters.adapter_for(_vendor() if may_use_gpu else "cpu"), contextlib.nullcontext


def _entries_for(op: str, table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a table of settings that apply to `op`: its own, and "*"."""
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


class Declarations:
    """What the settings, and `SUPPORTS` in the function's module, say about one op.

    That is the inputs that it takes, its known failures, and any scaling of its error bound.
    """

    def __init__(self, settings: Settings, spec: Spec, function: Callable[..., Any]) -> None:
        self.module = sys.modules.get(getattr(function, "__module__", None) or "")
        self.settings = _settings_for(spec.name, settings)
        self.policy, self._spec = Policy(self.settings, [spec.name]), spec
        declared = getattr(self.module, "SUPPORTS", {})
        if not isinstance(declared, Mapping):
            raise HarnessError(
                f"SUPPORTS of {function.__module__} must be a dict, not {declared!r}"
            )
        declared = _entries_for(spec.name, declared)
        self._support = parse_supports(declared, [spec.name], self.settings.supports)[spec.name]

    def tolerance(self, case: Case) -> Tolerance:
        return self.policy.tolerance(self._support, case)

    def apply(self, case: Case, outcome: Outcome) -> Outcome:
        """Return the outcome with known failures and undeclared inputs marked as such."""
        return self.policy.apply(self._spec, self._support, case, outcome)


def record_of(
    settings: Settings,
    spec: Spec,
    function: Callable[..., Any],
    case: Case,
    timed: bool,
    store: bool,
) -> Record:
    """Judge `function` on a case, time it if `timed`, and return the record.

    With `store`, the record is also saved as a run in the results folder. If the case fails, a
    notice replaces that folder's report, and the case is remembered for later checks.
    """
    declarations = Declarations(settings, spec, function)
    settings, policy = declarations.settings, declarations.policy
    with device_in_process() as (adapter, watched):
        tolerance = declarations.tolerance(case)
        under_test = FunctionUnderTest(spec, spec.adapt(function), adapter, tolerance, watched)
        timing = time_case({"": under_test}, case)[""] if timed else Timing(judge(under_test, case))
    outcome = declarations.apply(case, timing.outcome)

    path = getattr(declarations.module, "__file__", None) or ""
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
        earlier_failures.remember(settings, name, [case] if record.failures else [])
    return record

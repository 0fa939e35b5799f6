"""The workers of a job, on one kind of device. The executor writes nothing to the store.

A *job* is the work of one command, and its `Plan` lists the ops, implementations and cases. A
`Checker` judges the cases of one implementation in its own pool of worker processes.
"""

import contextlib
import difflib
import functools
import threading
from collections.abc import Sequence
from typing import Any

from reports.groups import abbreviated_list

from ...devices.triton_internals.building import ascend
from ...model.case import ATEN, Case
from ...model.errors import HarnessError
from ...model.record import Evidence
from ...model.settings import PROFILES
from ...project.implementations import Implementation
from ...service.requests import Environment
from ...workers.fleet.machine import Site, ThisMachine
from ...workers.pool import Pool
from ...workers.setup import Setup
from ..planning.plan import Plan
from .checker import Checker

_MIN_COMPILE_S = 20.0  # what a case may spend compiling, however small its op's budget


class Executor(contextlib.ExitStack):
    """Starts a plan's workers on demand. Leaving the `with` block ends them all.

    Parameters:
        site: Where the workers run. The default is this machine.
        compiles: The job only compiles, and needs no device.

    Attributes:
        jobs: How many workers a checker has by default, as `--jobs` sets it.
        configurations: How many configs each autotuner tries; 0 means all.
        one_config_ops: The ops whose autotuners use their first config, unless a case names one.
        notes: Remarks for the run's header, which may repeat.
    """

    def __init__(self, plan: Plan, site: Site | None = None, compiles: bool = False) -> None:
        super().__init__()
        self._plan, settings = plan, plan.settings
        self._site = site or ThisMachine(settings, needs_gpu=not (compiles or settings.emulate))
        self.vendor = self._site.vendor
        self.jobs = settings.jobs or self._site.jobs
        self.on_gpu = not (compiles or settings.emulate or self.vendor.name == "cpu")
        if compiles:
            self.evidence = Evidence.COMPILED
        else:
            self.evidence = Evidence.MEASURED if self.on_gpu else Evidence.EMULATED
        checks_only_aten_ops = self.on_gpu and all(op.startswith(ATEN) for op in plan.specs)
        self.configurations = (
            PROFILES[settings.profile].configurations if checks_only_aten_ops else 0
        )
        self.one_config_ops: tuple[str, ...] = ()
        self.notes: list[str] = []
        is_ascend = self.vendor.target[0] == "npu"
        if settings.emulate and is_ascend and not ascend.is_set_up():
            self.notes.append(
                "What Huawei's compiler would refuse was not checked: run "
                "`harness compile --vendor ascend --setup`."
            )
        self._running: dict[str, Checker] = {}
        self._loaded: dict[str, Checker] = {}  # these stay when their workers have ended
        self._interpreters: dict[str, Pool] = {}
        self._lock = threading.Lock()
        self._checker_pools = self.enter_context(contextlib.ExitStack())
        self._environment: dict[str, str] = {}

    def pool(
        self, names: Sequence[str], size: int = 1, timing: bool = False, **options: Any
    ) -> Pool:
        """Return a new pool of workers that load the named implementations.

        For `timing` there is one worker on each GPU, whatever the `size`. `options` are further
        fields of the workers' `Setup`.
        """
        plan = self._plan
        setup = Setup(
            tuple(impl for impl in plan.implementations if impl.name in names),
            self.vendor.name,
            options.pop("emulate", plan.settings.emulate),
            spec_files=plan.spec_files,
            inferred=plan.inferred,
            catalogue=tuple(op for op in plan.specs if op.startswith(ATEN)),
            names=dict(plan.settings.names),
            captured=str(plan.captured or ""),
            most_elements=plan.most_elements,
            shares_tensors=plan.settings.share_tensors,
            **options,
        )
        start = functools.partial(self._site.workers, setup, size, timing)
        return Pool(start(), start)

    def recorded_pool(self, size: int) -> Pool:
        """Return workers that judge the stored results of the calls that a user's program made."""
        return self.pool([], size, server="harness.service.recorded:RecordedJudge")

    @property
    def site_notes(self) -> Sequence[str]:
        return self._site.notes

    def checker(self, name: str, jobs: int = 0, **options: Any) -> Checker:
        """Return the implementation's checker, and start its workers if they are not running.

        `jobs` is their number, if not the default, and `options` are fields of their `Setup`.
        Raise HarnessError if the implementation has none of the chosen ops.
        """
        if name in self._running:
            return self._running[name]
        plan = self._plan
        defaults: dict[str, Any] = {"brief_autotune": True, "one_config_ops": self.one_config_ops}
        if self.on_gpu:
            budget_s = max(plan.budget_s(op, True) for op in plan.specs)
            defaults["configurations"] = self.configurations
            # The time limit on compiling the kernels of one case.
            defaults["compiling_s"] = max(budget_s, _MIN_COMPILE_S)
        pool = self.pool([name], jobs or self.jobs, **(defaults | options))
        self._checker_pools.enter_context(pool)
        implementation = next(impl for impl in plan.implementations if impl.name == name)
        checker = Checker(
            plan, implementation, pool, self.vendor, self.on_gpu, lambda: self.interpreter(name)
        )
        self._report_absent_names(implementation, checker.absent_names)
        self._loaded[name] = checker
        if set(checker.provided).isdisjoint(plan.specs):
            none_provided = _none_provided_message(name, list(plan.specs))
            raise HarnessError(next(iter(self.missing_functions().values()), none_provided))
        self.notes += checker.notes()
        self._running[name] = checker
        self._environment = self._environment or pool.ask(Environment())
        return checker

    def missing_functions(self) -> dict[str, str]:
        """Return the ops that were asked for and that no implementation has, each with advice.

        An op is asked for if a `--spec` defines it, or if `--op` names it without a wildcard. An
        implementation with no source file, such as `aten`, has every op and does not count. The
        result is empty until each implementation has been loaded.
        """
        plan = self._plan
        impls = [
            impl
            for impl in plan.implementations
            if impl.path and impl.name in plan.names_under_test
        ]
        if plan.only_reruns or not impls or any(impl.name not in self._loaded for impl in impls):
            return {}
        checkers = [self._loaded[impl.name] for impl in impls]
        provided = {op for checker in checkers for op in checker.provided}
        requested_ops = [*plan.users_ops, *(op for op in plan.settings.op if op in plan.specs)]
        if plan.settings.cases:  # the cases may leave some of the spec's ops out
            requested_ops = [
                op for op in requested_ops if op in plan.settings.op or op in plan.ops_with_cases
            ]
        unused = [f for checker in checkers for f in checker.functions if f not in provided]
        return {
            op: _no_function_message(impls, op, plan.all_specs[op].aliases, unused)
            for op in requested_ops
            if op not in provided
        }

    def interpreter(self, name: str) -> Pool:
        """Return workers that run the implementation in the interpreter, during a GPU check."""
        with self._lock:
            if name not in self._interpreters:
                pool = self.pool(
                    [name], self.jobs, emulate=True, one_config_ops=self.one_config_ops
                )
                self._interpreters[name] = self._checker_pools.enter_context(pool)
            return self._interpreters[name]

    def _report_absent_names(self, implementation: Implementation, ops: Sequence[str]) -> None:
        """Report entries of `[tool.harness.names]` that name no function of the implementation.

        That is an error if it is the only implementation that the user wrote. Otherwise, as when
        two versions are compared, it is just a note.
        """
        plan = self._plan
        users = [impl for impl in plan.implementations if impl.is_users]
        for op in (op for op in ops if op in plan.specs):
            function = plan.settings.names[op]
            message = f"{implementation.name} has no function {function!r}, as names.{op} says"
            if users == [implementation]:
                raise HarnessError(message)
            self.notes.append(f"{message}.")

    def stop_checkers(self) -> None:
        """End the workers of every checker, which frees the GPU."""
        self._checker_pools.close()
        self._running.clear()
        self._interpreters.clear()

    def header_fields(self) -> dict[str, Any]:
        """Return the vendor, the evidence, the device and the versions, for a run's header."""
        # The library that a captured program used may not import here, so these workers load none.
        if not self._environment and self._plan.is_capturing:
            with self.recorded_pool(1) as pool:
                self._environment = pool.ask(Environment())
        if not self._environment:
            self.checker(self._plan.implementations[0].name, 1)
            self.stop_checkers()
        return {"vendor": self.vendor.name, "evidence": str(self.evidence), **self._environment}

    def lacks_dtype(self, case: Case) -> bool:
        return not case.dtypes.isdisjoint(self.vendor.missing_dtypes)


def _none_provided_message(name: str, ops: list[str]) -> str:
    """Return the error message for an implementation that has none of `ops`, with a remedy."""
    if ops[0].startswith(ATEN):
        return (
            f"{name} provides none of {abbreviated_list(ops, 12)}. It must register them with "
            "torch.library, on import or in its enable(), or map them in a dict ATEN"
        )
    return (
        f"{name} has none of the functions {abbreviated_list(ops, 12)}. If it calls them "
        "otherwise, map the names under [tool.harness.names]"
    )


def _no_function_message(
    impls: Sequence[Implementation], op: str, aliases: Sequence[str], functions: Sequence[str]
) -> str:
    """Return the error message for an op that no implementation provides, with a remedy."""
    names = " or ".join(impl.name for impl in impls)
    if op.startswith(ATEN):
        return _none_provided_message(names, [op])
    message = f"{names} has no function {' or '.join(map(repr, [op, *aliases]))}"
    close = difflib.get_close_matches(op, functions, 1)
    message += f"; did you mean {close[0]}?" if close else "."
    if all(impl.is_default for impl in impls):
        return f"{message} Give the file that has it as --impl"
    return f"{message} Rename it, map it under [tool.harness.names], or choose other ops with --op"

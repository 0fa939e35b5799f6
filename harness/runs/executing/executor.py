"""The workers of a job, on one kind of device. It writes nothing."""

import contextlib
import difflib
import functools
import threading
from collections.abc import Sequence
from typing import Any

from ...devices.triton_internals.building import ascend
from ...model.case import ATEN, Case
from ...model.errors import HarnessError
from ...model.record import Evidence
from ...model.settings import PROFILES
from ...project.implementations import OURS, Implementation
from ...service.requests import Environment
from ...workers.fleet.machine import Site, ThisMachine
from ...workers.pool import Pool
from ...workers.setup import Setup
from ..planning.plan import Plan
from .checker import Checker

_BUILD_S = 20.0  # what a case may spend compiling, however small its op's budget


class Executor(contextlib.ExitStack):
    """Leaving it ends every checker's workers."""

    def __init__(self, plan: Plan, site: Site | None = None, compiles: bool = False) -> None:
        super().__init__()
        self._plan, settings = plan, plan.settings
        self._site = site or ThisMachine(settings, needs_gpu=not (compiles or settings.emulate))
        self.vendor, self.jobs = self._site.vendor, settings.jobs or self._site.jobs
        self.on_gpu = not (compiles or settings.emulate or self.vendor.name == "cpu")
        self.evidence = (
            Evidence.COMPILED
            if compiles
            else Evidence.MEASURED
            if self.on_gpu
            else Evidence.EMULATED
        )
        audits = self.on_gpu and all(op.startswith(ATEN) for op in plan.specs)
        self.configurations = PROFILES[settings.profile].configurations if audits else 0
        self.notes: dict[str, None] = {}
        if settings.emulate and self.vendor.target[0] == "npu" and not ascend.is_set_up():
            self.notes[
                "What Huawei's compiler would refuse was not checked: run "
                "`harness compile --vendor ascend --setup`."
            ] = None
        self._checkers: dict[str, Checker] = {}
        self._interpreters: dict[str, Pool] = {}
        self._offers: dict[str, Checker] = {}  # they stay when their workers have ended
        self._lock = threading.Lock()
        self._checking = self.enter_context(contextlib.ExitStack())
        self._environment: dict[str, str] = {}

    def pool(
        self, names: Sequence[str], size: int = 1, timing: bool = False, **options: Any
    ) -> Pool:
        """For `timing`, one worker on each card, whatever the `size`."""
        plan = self._plan
        setup = Setup(
            tuple(each for each in plan.implementations if each.name in names),
            self.vendor.name,
            options.pop("emulate", plan.settings.emulate),
            spec_files=plan.spec_files,
            inferred=plan.inferred,
            catalogue=tuple(op for op in plan.specs if op.startswith(ATEN)),
            names=dict(plan.settings.names),
            **options,
        )
        start = functools.partial(self._site.workers, setup, size, timing)
        return Pool(start(), start)

    @property
    def site_notes(self) -> Sequence[str]:
        return self._site.notes

    def checker(self, name: str, jobs: int = 0, **options: Any) -> Checker:
        """The implementation's checker, with its workers started."""
        if name not in self._checkers:
            budget_s = max(self._plan.budget_s(op, True) for op in self._plan.specs)
            limits = {"configurations": self.configurations, "compiling_s": max(budget_s, _BUILD_S)}
            options = {"brief_autotune": True, **(limits if self.on_gpu else {}), **options}
            pool = self._checking.enter_context(self.pool([name], jobs or self.jobs, **options))
            implementation = next(each for each in self._plan.implementations if each.name == name)
            checker = Checker(self._plan, implementation, pool, self.vendor, self.on_gpu)
            self._note_absent_names(implementation, checker.absent_names)
            self._offers[name] = checker
            if not set(checker.provided) & set(self._plan.specs):
                none = _none_provided(name, list(self._plan.specs))
                raise HarnessError(next(iter(self.missing_functions().values()), none))
            self.notes |= dict.fromkeys(checker.notes())
            self._checkers[name] = checker
            self._environment = self._environment or pool.ask(Environment())
        return self._checkers[name]

    def missing_functions(self) -> dict[str, str]:
        """Return the ops that were asked for and that no implementation has, each with advice.

        The ops of a spec are asked for, and those that `--op` names in full. A peer such as `aten`
        has every op, and does not count. This is empty until each implementation has been loaded.
        """
        plan = self._plan
        names = [each.name for each in plan.implementations if each.path]
        names = [name for name in names if name in plan.subjects]
        if plan.only_again or not names or not self._offers.keys() >= set(names):
            return {}
        offers = [self._offers[name] for name in names]
        provided = {op for offer in offers for op in offer.provided}
        asked = [*plan.users_ops, *(op for op in plan.settings.op if op in plan.specs)]
        if plan.settings.cases:  # the cases may leave some of the spec's ops out
            asked = [op for op in asked if op in plan.settings.op or op in plan.ops_with_cases]
        unused = [name for offer in offers for name in offer.functions if name not in provided]
        return {
            op: _no_function(names, op, plan.all_specs[op].aliases, unused)
            for op in asked
            if op not in provided
        }

    def interpreter(self, name: str) -> Pool:
        """Workers that emulate the card, beside those that have it."""
        with self._lock:
            if name not in self._interpreters:
                pool = self.pool([name], self.jobs, emulate=True)
                self._interpreters[name] = self._checking.enter_context(pool)
            return self._interpreters[name]

    def _note_absent_names(self, each: Implementation, ops: Sequence[str]) -> None:
        """The mapping is for the user's own code, and need not fit a peer or a base beside it."""
        plan = self._plan
        own = [other for other in plan.implementations if other.is_users]
        for op in (op for op in ops if op in plan.specs):
            said = f"{each.name} has no function {plan.settings.names[op]!r}, as names.{op} says"
            if own == [each]:
                raise HarnessError(said)
            self.notes[f"{said}."] = None

    def stop_checkers(self) -> None:
        """End their workers, and so free the card."""
        self._checking.close()
        self._checkers.clear()
        self._interpreters.clear()

    def facts(self) -> dict[str, Any]:
        """Where the work is done, as fields of a run's header."""
        if not self._environment:
            self.checker(self._plan.implementations[0].name, 1)
            self.stop_checkers()
        return {"vendor": self.vendor.name, "evidence": self.evidence, **self._environment}

    def lacks_dtype(self, case: Case) -> bool:
        return not case.dtypes.isdisjoint(self.vendor.missing_dtypes)


def _none_provided(name: str, ops: Sequence[str]) -> str:
    listed = ", ".join(ops[:12]) + (f" and {len(ops) - 12:,} more" if len(ops) > 12 else "")
    if ops[0].startswith(ATEN):
        return (
            f"{name} provides none of {listed}. It must register them with torch.library, on "
            "import or in its enable(), or map them in a dict ATEN"
        )
    return (
        f"{name} has none of the functions {listed}. If it calls them otherwise, map the names "
        "under [tool.harness.names]"
    )


def _no_function(
    implementations: Sequence[str], op: str, aliases: Sequence[str], functions: Sequence[str]
) -> str:
    owner = " or ".join(implementations)
    if op.startswith(ATEN):
        return _none_provided(owner, [op])
    said = f"{owner} has no function {' or '.join(map(repr, [op, *aliases]))}"
    if close := difflib.get_close_matches(op, functions, 1):
        said += f"; did you mean {close[0]}?"
    else:
        said += "."
    if list(implementations) == [OURS]:
        return f"{said} Give the file that has it as --impl"
    return f"{said} Rename it, map it under [tool.harness.names], or choose other ops with --op"

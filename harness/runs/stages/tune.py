"""Finding faster launch plans for the built-in kernels on this GPU, and saving them."""

import collections
import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...judging.timing import plans
from ...model.case import Case
from ...model.errors import HarnessError
from ...model.settings import DEFAULT_IMPL, Settings
from ...service.requests import CompilePlans, SavePlans, TryPlans
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.executor import Executor
from ..planning.plan import Plan, Progress, require_cases

CASES = Path(__file__).with_name("tune_cases.csv")  # some for each entry of the table


@dataclass(frozen=True)
class Tuned:
    table: Path  # the file that the best plans were saved in
    times_us: list[float | None]  # of every plan that was tried; None if it was rejected
    picked: list[dict[str, Any]]  # a row for each kind of problem


def tune(settings: Settings, progress: Progress) -> Tuned:
    """Time candidate plans on the user's cases or the standard ones, and save the fastest."""
    plan = Plan(settings if settings.has_users_cases else replace(settings, cases=str(CASES)))
    with Executor(plan) as executor:
        if not executor.on_gpu:
            raise HarnessError("tuning needs a GPU: the interpreter's times say nothing of one")
        cases = [
            case
            for case in plan.latency_cases(True)
            if plan.specs[case.op].inputs.call(case).tensors[0].values
            and not executor.lacks_dtype(case)
        ]
        require_cases(cases)
        timeout_s = 4 * settings.timeout  # for a case
        kinds = _by_kind(executor, cases, timeout_s, progress)
        results = _try_plans(executor, kinds, timeout_s, progress)
        if not (tried := [result for result in results if any(result.judged.values())]):
            raise HarnessError("no plan could be timed; `harness doctor` may say why")
        table = tried[0].table
        is_complete = not (settings.has_users_cases or settings.dtype or settings.op)
        with executor.pool([DEFAULT_IMPL], 1) as pool:
            rows = pool.ask(SavePlans(table, [(t.kind, t.judged) for t in tried], is_complete))
    launched = {(t.kind, tile): plan for t in tried for tile, plan in t.plans.items()}
    for row in rows:
        row["plan"] = launched.get((tuple(row["kind"].values()), tuple(row["tile"].values())), {})
    return Tuned(table, [time for t in tried for time in (t.brief | t.judged).values()], rows)


def _by_kind(
    executor: Executor, cases: list[Case], timeout_s: float, progress: Progress
) -> list[list[Case]]:
    """Compile each case's plans, and group the cases by the entry of the table that they use.

    A case whose entry could not be learnt forms a group by itself.
    """

    def ask(worker: Worker, case: Case) -> plans.Fields:
        with contextlib.suppress(WorkerLostError):
            return worker.ask(CompilePlans(case), timeout_s)
        return ()

    kinds, step = collections.defaultdict(list), progress("compile", len(cases))
    with executor.pool([DEFAULT_IMPL], executor.jobs) as pool:
        for case, kind in pool.each(ask, cases):
            kinds[kind].append(case)
            step()
    alone = [[case] for case in kinds.pop((), [])]
    return [sorted(group, key=cases.index) for group in kinds.values()] + alone


def _try_plans(
    executor: Executor, kinds: list[list[Case]], timeout_s: float, progress: Progress
) -> list[plans.TileTimes]:
    """Time and check the candidate plans for each group of cases."""

    def ask(worker: Worker, group: list[Case]) -> list[plans.TileTimes]:
        with contextlib.suppress(WorkerLostError):
            return worker.ask(TryPlans(group), len(group) * timeout_s)
        return []

    tried, step = [], progress("time and check", len(kinds))
    with executor.pool([DEFAULT_IMPL], 1, True) as pool:
        for _, answers in pool.each(ask, kinds):
            tried += answers
            step()
    return tried

"""Finding faster launch plans for `ops` on this card, and saving them."""

import collections
import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...judging.timing import plans
from ...model.case import Case
from ...model.errors import HarnessError
from ...model.settings import Settings
from ...project.implementations import OURS
from ...service.requests import CompilePlans, SavePlans, TryPlans
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.executor import Executor
from ..planning.plan import Plan, Progress, require_cases

CASES = Path(__file__).with_name("tune_cases.csv")  # some for each entry of the table


@dataclass(frozen=True)
class Tuned:
    table: Path
    times_us: list[float | None]  # of every plan that was tried
    picked: list[dict[str, Any]]  # a row for each kind of problem


def tune(settings: Settings, progress: Progress) -> Tuned:
    plan = Plan(settings if settings.own_cases else replace(settings, cases=str(CASES)))
    with Executor(plan) as executor:
        if not executor.on_gpu:
            raise HarnessError("tuning needs a card: the interpreter's times say nothing of one")
        cases = [
            case
            for case in plan.latency_cases(True)
            if plan.specs[case.op].inputs.call(case).tensors[0].values
            and not executor.lacks_dtype(case)
        ]
        require_cases(cases)
        timeout_s = 4 * settings.timeout  # for a case
        kinds = _by_kind(executor, cases, timeout_s, progress)
        tried = _tried(executor, kinds, timeout_s, progress)
        if not (tried := [each for each in tried if any(each.judged.values())]):
            raise HarnessError("no plan could be timed; `harness doctor` may say why")
        table = tried[0].table
        whole = not (settings.own_cases or settings.dtype or settings.op)
        with executor.pool([OURS], 1) as pool:
            rows = pool.ask(SavePlans(table, [(t.kind, t.judged) for t in tried], whole))
    launched = {(t.kind, tile): plan for t in tried for tile, plan in t.plans.items()}
    for row in rows:
        row["plan"] = launched.get((tuple(row["kind"].values()), tuple(row["tile"].values())), {})
    return Tuned(table, [time for t in tried for time in (t.brief | t.judged).values()], rows)


def _by_kind(
    executor: Executor, cases: list[Case], timeout_s: float, progress: Progress
) -> list[list[Case]]:
    """Compile every case's plans, which tells its kind. A case that told none is tried alone."""

    def ask(worker: Worker, case: Case) -> plans.Fields:
        with contextlib.suppress(WorkerLostError):
            return worker.ask(CompilePlans(case), timeout_s)
        return ()

    kinds, step = collections.defaultdict(list), progress("compile", len(cases))
    with executor.pool([OURS], executor.jobs) as pool:
        for case, kind in pool.each(ask, cases):
            kinds[kind].append(case)
            step()
    alone = [[case] for case in kinds.pop((), [])]
    return [sorted(alike, key=cases.index) for alike in kinds.values()] + alone


def _tried(
    executor: Executor, kinds: list[list[Case]], timeout_s: float, progress: Progress
) -> list[plans.Tried]:
    def ask(worker: Worker, alike: list[Case]) -> list[plans.Tried]:
        with contextlib.suppress(WorkerLostError):
            return worker.ask(TryPlans(alike), len(alike) * timeout_s)
        return []

    tried, step = [], progress("time and check", len(kinds))
    with executor.pool([OURS], 1, True) as pool:
        for _, answers in pool.each(ask, kinds):
            tried += answers
            step()
    return tried

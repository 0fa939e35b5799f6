"""Finding faster launch plans for `ops` on this card, and saving them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..errors import HarnessError
from ..implementations import OURS
from ..model.case import Case
from ..model.settings import Settings
from ..service.requests import SavePlans, TryPlans
from ..timing import plans
from ..workers.worker import Worker, WorkerLostError
from .executor import Executor
from .job import Progress
from .plan import Plan, require_cases

_MOST_JOBS = 8  # each holds a case's tensors on the card
CASES = Path(__file__).with_name("tune_cases.csv")  # some for each entry of the table


@dataclass(frozen=True)
class Tuned:
    table: Path
    times_us: list[float | None]  # of every plan that was tried
    picked: list[dict[str, Any]]  # a row for each kind of problem


def tune(settings: Settings, progress: Progress) -> Tuned:
    plan = Plan(settings if settings.own_cases else replace(settings, cases=str(CASES)))
    with Executor(plan) as executor:
        if not executor.on_card:
            raise HarnessError("tuning needs a card: the interpreter's times say nothing of one")
        cases = [
            case
            for case in plan.latency_cases(True)
            if plan.specs[case.op].calls.call(case).tensors[0].values
            and not executor.lacks_dtype(case)
        ]
        require_cases(cases)
        tried: list[plans.Tried] = []
        for title, timed in (("compile", False), ("check and time", True)):

            def ask(worker: Worker, case: Case, timed: bool = timed) -> plans.Tried:
                try:
                    return worker.ask(TryPlans(case, timed), 4 * settings.timeout)
                except WorkerLostError:
                    return plans.Tried()

            step = progress(title, len(cases))
            with executor.pool([OURS], min(executor.jobs, _MOST_JOBS), timed) as pool:
                for _, answer in pool.each(ask, cases):
                    tried.append(answer)
                    step()
        if not (tried := [each for each in tried if any(each.times_us.values())]):
            raise HarnessError("no plan could be timed; `harness doctor` may say why")
        table = next(each.table for each in tried if each.table)
        whole = not (settings.own_cases or settings.dtype or settings.op)
        with executor.pool([OURS], 1) as pool:
            rows = pool.ask(SavePlans(table, [(t.kind, t.times_us) for t in tried], whole))
    launched = {(t.kind, tile): plan for t in tried for tile, plan in t.plans.items()}
    for row in rows:
        row["plan"] = launched.get((tuple(row["kind"].values()), tuple(row["tile"].values())), {})
    return Tuned(table, [time for each in tried for time in each.times_us.values()], rows)

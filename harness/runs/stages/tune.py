"""Finding faster tile sizes for the built-in kernels on this GPU, and saving them.

The kernels look up their *tile* (block sizes, warps and splits) in a *table*, a JSON file with an
entry for each class of shapes. A case's *kind* is the class that it falls in. Kinds and tiles are
both held as `Fields`, the tuple of their fields' values. A *launch plan* is a tile as it is fitted
to one case. It is unrelated to the class `Plan`, which lists the cases to run.

The work is done in *parts* of a few kinds, each compiled in parallel and then timed alone, so that
it can stop after any part. The table is written only at the end, since it decides each case's kind.
"""

import collections
import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...judging.timing.plans import Fields, TileTimes
from ...model.case import Case
from ...model.errors import HarnessError
from ...model.settings import DEFAULT_IMPL, Settings
from ...service.requests import CompilePlans, Environment, FindKind, SavePlans, TryPlans
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.executor import Executor
from ..planning.plan import Plan, Progress, require_cases
from .tune_log import CaseKind, KindTimes, TuningLog

CASES = Path(__file__).with_name("tune_cases.csv")  # some for each entry of the table


@dataclass(frozen=True)
class Tuned:
    """The result of `tune`. The table has been rewritten only if `remaining` is 0."""

    table: Path
    tried: int  # launch plans, counted once for each case
    rejected: int  # those of them that gave a wrong result or could not be run
    remaining: int  # the kinds that are still to be timed
    picked: list[dict[str, Any]]  # a row for each kind, with the tile that was chosen
    untimed: list[str]  # the ids of the cases on which no tile could be timed


def tune(settings: Settings, progress: Progress, seconds: float = math.inf) -> Tuned:
    """Time candidate tiles on the user's cases or the standard ones, and save the fastest.

    It goes on from where an earlier call stopped. After `seconds` it begins no further part.
    """
    deadline = time.monotonic() + seconds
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
        with executor.pool([DEFAULT_IMPL], 1) as pool:
            machine, (_, table) = pool.ask(Environment()), pool.ask(FindKind(cases[0]), timeout_s)
        if table is None:
            raise HarnessError(f"{DEFAULT_IMPL} has no table of tiles for this device")
        conditions = [machine, plan.implementations[0].code_hash(), [case.id for case in cases]]
        log = TuningLog(Path(settings.store), [*conditions, table.is_file() and table.read_bytes()])
        search = Search(executor, log, timeout_s, progress)
        groups = search.by_kind(cases)
        while part := search.next_part(groups):
            search.try_part(part)
            if time.monotonic() > deadline:
                break
        results = log.times.values()
        counts = sum(result.tried for result in results), sum(r.rejected for r in results)
        if remaining := len(groups) - len(results):
            return Tuned(table, *counts, remaining, [], [])
        valid = {r.kind: r for r in results if any(us for case in r.judged for _, us in case)}
        rows = []
        if valid:
            timed = [(kind, dict(case)) for kind, result in valid.items() for case in result.judged]
            is_complete = not (settings.has_users_cases or settings.dtype or settings.op)
            with executor.pool([DEFAULT_IMPL], 1) as pool:
                rows = pool.ask(SavePlans(table, timed, is_complete))
    log.path.unlink(missing_ok=True)
    if not valid:
        raise HarnessError("no plan could be timed; `harness doctor` may say why")
    for row in rows:
        plans = dict(valid[tuple(row["kind"].values())].plans)
        row["plan"] = plans.get(tuple(row["tile"].values()), {})
    return Tuned(table, *counts, 0, rows, [c.id for c in cases if log.kinds[c.id] not in valid])


@dataclass(frozen=True)
class Search:
    """Carries out the parts of a tuning, and adds each result to the log as it comes."""

    executor: Executor
    log: TuningLog
    timeout_s: float  # for one case
    progress: Progress

    def by_kind(self, cases: Sequence[Case]) -> dict[Fields, list[Case]]:
        """Group the cases by kind, leaving out those for which no kind could be found."""

        def ask(worker: Worker, case: Case) -> Fields:
            with contextlib.suppress(WorkerLostError):
                return worker.ask(FindKind(case), self.timeout_s)[0]
            return ()

        if unknown := [case for case in cases if case.id not in self.log.kinds]:
            done = self.progress("sort the cases by kind", len(unknown))
            with self.executor.pool([DEFAULT_IMPL], self.executor.jobs) as pool:
                for case, kind in pool.each(ask, unknown):
                    self.log.add(CaseKind(case.id, kind))
                    done()
        groups = collections.defaultdict(list)
        for case in cases:
            if kind := self.log.kinds[case.id]:
                groups[kind].append(case)
        return groups

    def next_part(self, groups: Mapping[Fields, list[Case]]) -> dict[Fields, list[Case]]:
        """Return the next kinds to time, each with its cases, or nothing if all have been timed.

        Kinds are added until there are enough cases for each worker to compile one.
        """
        part: dict[Fields, list[Case]] = {}
        for kind in groups:
            if kind not in self.log.times and sum(map(len, part.values())) < self.executor.jobs:
                part[kind] = groups[kind]
        return part

    def try_part(self, part: Mapping[Fields, list[Case]]) -> None:
        """Compile, time and check the tiles of these kinds."""

        def compile_case(worker: Worker, case: Case) -> None:
            with contextlib.suppress(WorkerLostError):
                worker.ask(CompilePlans(case), self.timeout_s)

        def time_kind(worker: Worker, kind: Fields) -> list[TileTimes]:
            with contextlib.suppress(WorkerLostError):
                return worker.ask(TryPlans(part[kind]), len(part[kind]) * self.timeout_s)
            return []

        cases = [case for group in part.values() for case in group]
        left = len(set(self.log.kinds.values()) - {(), *self.log.times})
        done = self.progress(f"compile and time; kinds left: {left}", len(cases) + len(part))
        with self.executor.pool([DEFAULT_IMPL], self.executor.jobs) as pool:
            for _ in pool.each(compile_case, cases):
                done()
        with self.executor.pool([DEFAULT_IMPL], 1, True) as pool:
            for kind, results in pool.each(time_kind, part):
                self.log.add(_summed_up(kind, results))
                done()


def _summed_up(kind: Fields, results: Sequence[TileTimes]) -> KindTimes:
    """Return the log entry for one kind, from the times of the tiles on each of its cases.

    Every tile has a rough time, in `brief`. The finalists, whose results were checked too, are in
    `judged`.
    """
    times = [time for result in results for time in (result.brief | result.judged).values()]
    plans = {tile: r.plans[tile] for r in results for tile in r.judged if tile in r.plans}
    judged = [list(result.judged.items()) for result in results]
    return KindTimes(kind, judged, list(plans.items()), len(times), times.count(None))

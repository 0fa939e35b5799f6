"""Finding faster tile sizes for the built-in kernels on this GPU, and saving them.

The kernels look up their config in a JSON table, which has an entry for each *kind* of shape. The
table calls a config a *tile*, though like a `triton.Config` it has warps and splits besides block
sizes. Kinds and tiles are both held as `Fields`, the tuple of their values. A *launch plan* is a
tile as it is fitted to one case.

Compiling is most of the work, so many workers compile, without running anything on the GPU. One
more times each kind as soon as its cases are compiled. The table is written only at the end, since
it decides each case's kind.
"""

import collections
import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...judging.timing.plans import Fields, TileTimes
from ...model.case import Case
from ...model.errors import HarnessError
from ...model.settings import DEFAULT_IMPL, Settings
from ...service.requests import CompilePlans, Environment, FindKind, SavePlans, TryPlans
from ...workers.pool import Pool
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.executor import Executor
from ..planning.plan import Plan, Progress, require_cases
from .tune_log import KindTimes, TuningLog

CASES = Path(__file__).with_name("tune_cases.csv")  # some for each entry of the table
# Not the default seed, so that the tiles are not tuned on the cases that `harness bench` times.
_SEED = 1


@dataclass(frozen=True)
class Tuned:
    """The result of `tune`. The table has been rewritten only if `remaining` is 0."""

    table: Path
    tried: int  # launch plans, counted once for each case
    rejected: int  # those of them that gave a wrong result or could not be run
    remaining: int  # the kinds that are still to be timed
    picked: list[dict[str, Any]]  # a row for each kind, with the tile that was chosen
    untimed: list[str]  # the ids of the cases on which no tile could be timed


def tune(
    settings: Settings,
    progress: Progress,
    seconds: float = math.inf,
    most_candidates: int | None = None,
) -> Tuned:
    """Time candidate tiles on the user's cases or the built-in ones, and save the fastest.

    It goes on from where an earlier call stopped. After `seconds` it times no further kind.
    `most_candidates` limits the tiles that are tried for each kind.
    """
    deadline = time.monotonic() + seconds
    plan = Plan(settings if settings.has_users_cases else replace(settings, cases=str(CASES)))
    with Executor(plan) as executor, contextlib.ExitStack() as pools:
        if not executor.on_gpu:
            raise HarnessError("tuning needs a GPU: the interpreter's times say nothing of one")
        listed = plan.latency_cases(True)  # the cases that are timed on a GPU
        if not settings.has_users_cases:  # A new tile must not slow the standard cases either.
            listed += Plan(replace(settings, seed=_SEED)).latency_cases(True)
        # An op whose first tensor is only written, such as `exponential_`, is not tuned.
        cases = [
            case
            for case in dict.fromkeys(listed)
            if plan.specs[case.op].inputs.call(case).tensors[0].values
            and not executor.lacks_dtype(case)
        ]
        require_cases(cases)
        timeout_s = 4 * settings.timeout  # for a case
        # True makes it a pool for timing, which has one worker on each GPU.
        timer = pools.enter_context(executor.pool([DEFAULT_IMPL], 1, True))
        with executor.pool([DEFAULT_IMPL], max(1, executor.jobs - 1)) as compilers:
            search = Search(compilers, timer, most_candidates, timeout_s)
            machine = timer.ask(Environment())
            groups, table = search.by_kind(cases)
            # The times of an earlier call are used again only if all of these are the same.
            conditions = [machine, plan.implementations[0].code_hash(), most_candidates]
            conditions += [[case.id for case in cases], table.is_file() and table.read_bytes()]
            log = TuningLog(Path(settings.store), conditions)
            untried = {kind: group for kind, group in groups.items() if kind not in log.times}
            done = progress("compile and time each kind of shape", len(untried))
            for result in search.results(untried):
                log.add(result)
                done()
                if time.monotonic() > deadline:
                    break
        results = log.times.values()
        counts = sum(result.tried for result in results), sum(r.rejected for r in results)
        if remaining := len(groups) - len(results):
            return Tuned(table, *counts, remaining, [], [])
        # Keep the kinds with a finalist that has a time. A wrong or refused tile has None.
        valid = {r.kind: r for r in results if any(us for case in r.judged for _, us in case)}
        rows = []
        if valid:
            timed = [(kind, dict(case)) for kind, result in valid.items() for case in result.judged]
            # Only if the whole table was tuned are the entries that gain little dropped from it.
            is_complete = not (settings.has_users_cases or settings.dtype or settings.op)
            rows = timer.ask(SavePlans(table, timed, is_complete))
    log.path.unlink(missing_ok=True)
    if not valid:
        raise HarnessError("no plan could be timed; `harness doctor` may say why")
    for row in rows:
        plans = dict(valid[tuple(row["kind"].values())].plans)
        row["plan"] = plans.get(tuple(row["tile"].values()), {})
    untimed = [case.id for kind, group in groups.items() if kind not in valid for case in group]
    return Tuned(table, *counts, 0, rows, untimed)


@dataclass(frozen=True)
class Search:
    """Tries the candidate tiles, with a pool of workers that compile and one worker that times."""

    compilers: Pool
    timer: Pool
    most_candidates: int | None
    timeout_s: float  # for one case

    def by_kind(self, cases: Sequence[Case]) -> tuple[dict[Fields, list[Case]], Path]:
        """Return the cases that have tiles, grouped by kind, and the path of the device's table."""
        answers = dict(self.compilers.each(self._find_kind, cases))
        groups, table = collections.defaultdict(list), None
        for case in cases:
            kind, path = answers[case]
            if kind:
                groups[kind].append(case)
                table = path
        if table is None:
            raise HarnessError(f"{DEFAULT_IMPL} takes no tile from a table for these cases here")
        return groups, table

    def results(self, groups: Mapping[Fields, list[Case]]) -> Iterator[KindTimes]:
        """Compile the tiles of every kind, and yield each kind's times once it has been timed."""
        kinds = {case: kind for kind, group in groups.items() for case in group}
        uncompiled = collections.Counter(kinds.values())
        for case, _ in self.compilers.each(self._compile, kinds):
            uncompiled[kind := kinds[case]] -= 1
            if not uncompiled[kind]:
                yield _summed_up(kind, self.timer.submit(self._time, groups[kind]).result())

    def _find_kind(self, worker: Worker, case: Case) -> tuple[Fields, Path | None]:
        with contextlib.suppress(WorkerLostError):
            return worker.ask(FindKind(case), self.timeout_s)
        return (), None

    def _compile(self, worker: Worker, case: Case) -> None:
        with contextlib.suppress(WorkerLostError):
            worker.ask(CompilePlans(case, self.most_candidates), self.timeout_s)

    def _time(self, worker: Worker, cases: list[Case]) -> list[TileTimes]:
        with contextlib.suppress(WorkerLostError):
            return worker.ask(TryPlans(cases, self.most_candidates), len(cases) * self.timeout_s)
        return []


def _summed_up(kind: Fields, results: Sequence[TileTimes]) -> KindTimes:
    """Return the log entry for one kind, from the times of the tiles on each of its cases.

    Every tile has a rough time, in `brief`. The finalists, whose results were checked too, are in
    `judged`.
    """
    times = [time for result in results for time in (result.brief | result.judged).values()]
    plans = {tile: r.plans[tile] for r in results for tile in r.judged if tile in r.plans}
    judged = [list(result.judged.items()) for result in results]
    return KindTimes(kind, judged, list(plans.items()), len(times), times.count(None))

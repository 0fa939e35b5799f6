"""A latency sweep: compile in parallel, then time case after case, in one worker a card."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...judging.timing.measure import Timing
from ...model.case import ATEN, Case
from ...model.faults import Kind, Status
from ...model.record import Measure, Record
from ...service.requests import Time, Warm
from ...workers.pool import Pool
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.checker import Checker, lacked_memory
from ..executing.job import Job
from ..explaining.explain import explain
from ..planning.plan import Progress, require_cases
from .changing import time_changing

_FEW = 2  # cases, whose timer compiles them sooner than other workers would start


class Sweep(contextlib.ExitStack):
    def __init__(self, job: Job, measure: str = Measure.LATENCY) -> None:
        super().__init__()
        self._job, self._measure = job, measure
        self._checkers: dict[str, Checker] = {}
        self.ops: dict[str, list[str]] = {}
        self.changing: dict[tuple[str, Case], dict[str, Any]] = {}
        job.executor.push(self)
        for each in job.plan.implementations:
            job.executor.stop_checkers()  # of a cluster, they may hold the only device
            self._checkers[each.name] = checker = job.executor.checker(each.name, 1)
            self.ops[each.name] = job.provided(checker, Measure.LATENCY)
        job.executor.stop_checkers()

    @functools.cached_property
    def _timers(self) -> Pool:
        apart = {"server": "harness.service.sides:Sides"} if len(self.ops) > 1 else {}
        return self.enter_context(self._job.executor.pool(list(self.ops), 1, True, **apart))

    def _takers(self, case: Case) -> list[str]:
        return [name for name, ops in self.ops.items() if case.op in ops]

    def is_done(self, case: Case) -> bool:
        return all(self._job.journal.has(self._measure, name, case) for name in self._takers(case))

    def warm(self, cases: Sequence[Case], progress: Progress) -> None:
        """Fill the compile cache. A case that finds no room is compiled when it is timed."""
        pays = self._job.executor.on_gpu and len(cases) > _FEW
        for name, checker in self._checkers.items() if pays else ():

            def warm(worker: Worker, case: Case, name: str = name) -> None:
                with contextlib.suppress(WorkerLostError):  # it is reported when it is timed
                    worker.ask(Warm(name, case), self._job.plan.settings.timeout)

            todo = [c for c in cases if name in self._takers(c) and not checker.cannot_run(c)]
            step = progress(f"compile {name}", len(todo))
            with self._job.executor.pool([name], self._job.executor.jobs) as pool:
                for _ in pool.each(warm, todo):
                    step()

    def time_all(
        self, cases: Sequence[Case], step: Callable[[], None] = lambda: None
    ) -> dict[Case, dict[str, Record]]:
        """The records of each case, for each implementation that has its op."""
        self._job.executor.stop_checkers()  # a timer has its card to itself
        records: dict[Case, dict[str, Record]] = {}
        for case, timings in self._timers.each(self._time, cases):
            records[case] = {
                name: self._record(name, case, timing)
                for name, timing in timings.items()
                if not self._job.journal.has(self._measure, name, case)
            }
            step()
        return records

    def _record(self, name: str, case: Case, timing: Timing) -> Record:
        job, outcome = self._job, self._checkers[name].settle(case, timing.outcome)
        if timing.figures and not job.journal.run.header.timing_method:
            job.journal.writer.update(timing_method=timing.figures["method"])
        count = job.plan.workload.counts.get(case)
        more = self.changing.get((name, case), {}) if timing.figures else {}
        figures = {**timing.figures, **more, "count": count}
        return job.journal.record(self._measure, name, case, outcome, **figures)

    def _time(self, worker: Worker, case: Case) -> dict[str, Timing]:
        names = self._takers(case)
        if names and (refusal := self._checkers[names[0]].cannot_run(case)):
            return dict.fromkeys(names, Timing(refusal))
        return self._ask(worker, case, names) if names else {}

    def _ask(self, worker: Worker, case: Case, names: Sequence[str]) -> dict[str, Timing]:
        tolerances = {name: self._checkers[name].tolerance(case) for name in names}
        try:
            timeout_s = 4 * self._job.plan.settings.timeout  # all the rounds count as one call
            timings: dict[str, Timing] = worker.ask(Time(case, tolerances), timeout_s)
        except WorkerLostError as lost:
            if len(tolerances) == 1:
                return dict.fromkeys(tolerances, Timing(lost.outcome))
            return {name: self._ask(worker, case, [name])[name] for name in tolerances}
        if any(timing.outcome.fault(Kind.CRASH) for timing in timings.values()):
            worker.restart()
            if len(tolerances) > 1:  # one may have cost the others their device
                return {name: self._ask(worker, case, [name])[name] for name in tolerances}
        crowded = [name for name, timing in timings.items() if lacked_memory(timing.outcome)]
        for name in crowded if len(tolerances) > 1 else ():  # the others had the memory
            timings |= self._ask(worker, case, [name])
        return timings


def _explain_failures(job: Job) -> None:
    """Findings for the faults that no check in this run has explained."""
    known = job.journal.run.header.explained
    for name in job.plan.subjects:
        failures = [
            (Case.from_json(r.case), fault)
            for r in job.journal.records
            for fault in r.faults
            if r.case
            and (r.measure, r.impl, r.status, r.time_us)
            == (Measure.LATENCY, name, Status.FAULT, None)
            and not (fault.known or (name, r.op, fault.kind) in known)
        ]
        if failures:
            explain(job, job.executor.checker(name), failures)
            job.executor.stop_checkers()


def bench(job: Job, progress: Progress) -> None:
    if not any(op.startswith(ATEN) for op in job.plan.specs):
        require_cases(job.plan.latency_cases(job.executor.on_gpu))
    with Sweep(job) as sweep:
        cases = job.plan.latency_cases(job.executor.on_gpu, set().union(*sweep.ops.values()))
        require_cases(cases)
        todo = [case for case in cases if not sweep.is_done(case)]
        sweep.warm(todo, progress)
        sweep.changing = time_changing(job, sweep.ops, cases, progress) if todo else {}
        sweep.time_all(todo, progress("time", len(todo)))
    _explain_failures(job)

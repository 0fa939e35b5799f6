"""A latency sweep: compile in parallel, then time case after case, with one worker on each GPU.

Implementations are timed *in the same rounds*: they take turns, so that a change in the GPU's speed
affects them alike. A timing's *figures* are its numbers, which become fields of its record.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...judging.timing.measure import Timing
from ...model.case import ATEN, Case
from ...model.faults import Kind, Status
from ...model.record import Measure, Record
from ...service.requests import Profile, Time, Warm
from ...workers.pool import Pool
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.checker import Checker, lacked_memory
from ..executing.job import Job
from ..explaining.explain import explain
from ..planning.plan import Progress, require_cases
from .changing import time_changing

_FEW_CASES = 2  # with no more cases than this, starting workers to compile them would save no time


class Sweep(contextlib.ExitStack):
    """Times cases for all of a job's implementations, in the same rounds, and records them.

    Attributes:
        ops: The ops that each implementation has.
        changing: The figures of calls that each have a new shape, by implementation and case. They
            are added to those cases' records.
    """

    def __init__(self, job: Job, measure: Measure = Measure.LATENCY) -> None:
        super().__init__()
        self._job, self._measure = job, measure
        self._checkers: dict[str, Checker] = {}
        self._profile_failures: dict[tuple[str, str], str] = {}  # by implementation and op
        self.ops: dict[str, list[str]] = {}
        self.changing: dict[tuple[str, Case], dict[str, Any]] = {}
        job.executor.push(self)
        for impl in job.plan.implementations:
            job.executor.stop_checkers()  # on a cluster, their workers may hold the only device
            self._checkers[impl.name] = checker = job.executor.checker(impl.name, 1)
            job.record_absent_ops(checker, Measure.LATENCY)
            self.ops[impl.name] = job.provided_ops(checker)
        job.executor.stop_checkers()

    @functools.cached_property
    def _timers(self) -> Pool:
        """The workers that do the timing, one on each GPU."""
        # With several implementations, each gets a process of its own inside the worker.
        options = {"server": "harness.service.sides:Sides"} if len(self.ops) > 1 else {}
        return self.enter_context(self._job.executor.pool(list(self.ops), 1, True, **options))

    def _providers(self, case: Case) -> list[str]:
        """Return the implementations that have the case's op."""
        return [name for name, ops in self.ops.items() if case.op in ops]

    def is_done(self, case: Case) -> bool:
        """Return whether a resumed run already holds every record of this case."""
        journal = self._job.journal
        return all(journal.has(self._measure, name, case) for name in self._providers(case))

    def warm(self, cases: Sequence[Case], progress: Progress) -> None:
        """Fill the compile cache. A case that lacks memory here is compiled when it is timed."""
        executor = self._job.executor
        if not executor.on_gpu or len(cases) <= _FEW_CASES:
            return

        def warm(name: str, worker: Worker, case: Case) -> None:
            with contextlib.suppress(WorkerLostError):  # it is reported when it is timed
                worker.ask(Warm(name, case), self._job.plan.settings.timeout)

        for name, checker in self._checkers.items():
            todo = [c for c in cases if name in self._providers(c) and not checker.cannot_run(c)]
            step = progress(f"compile {name}", len(todo))
            with executor.pool([name], executor.jobs) as pool:
                for _ in pool.each(functools.partial(warm, name), todo):
                    step()

    def time_all(
        self, cases: Sequence[Case], step: Callable[[], None] = lambda: None
    ) -> dict[Case, dict[str, Record]]:
        """Time and record the cases. Return each one's new records, by implementation."""
        self._job.executor.stop_checkers()  # a timing worker has its GPU to itself
        records: dict[Case, dict[str, Record]] = {}
        for case, timings in self._timers.each(self._time, cases):
            records[case] = {
                name: self._store_timing(name, case, timing)
                for name, timing in timings.items()
                if not self._job.journal.has(self._measure, name, case)
            }
            step()
        return records

    def _store_timing(self, name: str, case: Case, timing: Timing) -> Record:
        """Record a case's timing and outcome in the journal, and return the record."""
        journal = self._job.journal
        # The policy is the user's declarations and known failures. `count` is how often a model
        # makes this call, if a cases file says so.
        outcome = self._checkers[name].apply_policy(case, timing.outcome)
        figures = {**timing.figures, "count": self._job.plan.workload.counts.get(case)}
        if timing.figures:
            figures |= self.changing.get((name, case), {})
            if not journal.run.header.timing_method:
                journal.writer.update(timing_method=timing.figures["method"])
        return journal.record(self._measure, name, case, outcome, **figures)

    def _time(self, worker: Worker, case: Case) -> dict[str, Timing]:
        """Return the case's timing for each implementation that has its op."""
        if not (names := self._providers(case)):
            return {}
        if refusal := self._checkers[names[0]].cannot_run(case):
            return dict.fromkeys(names, Timing(refusal))
        return self._time_together(worker, case, names)

    def _time_together(self, worker: Worker, case: Case, names: Sequence[str]) -> dict[str, Timing]:
        """Return the timing of each named implementation, taken in the same rounds.

        After a crash or a hang, each is timed again alone. So is one that ran out of memory.
        """

        def time_alone(name: str) -> Timing:
            return self._time_together(worker, case, [name])[name]

        tolerances = {name: self._checkers[name].tolerance(case) for name in names}
        try:
            timeout_s = 4 * self._job.plan.settings.timeout  # all the rounds count as one call
            timings: dict[str, Timing] = worker.ask(Time(case, tolerances), timeout_s)
        except WorkerLostError as lost:
            if len(names) == 1:
                return {names[0]: Timing(lost.outcome)}
            return {name: time_alone(name) for name in names}
        if crashed := any(timing.outcome.fault(Kind.CRASH) for timing in timings.values()):
            worker.restart()
        else:
            timings = {name: self._profiled(worker, name, case, t) for name, t in timings.items()}
        if len(names) == 1:
            return timings
        if crashed:  # one may have cost the others their device
            return {name: time_alone(name) for name in names}
        return {
            name: time_alone(name) if lacked_memory(timing.outcome) else timing
            for name, timing in timings.items()
        }

    def _profiled(self, worker: Worker, name: str, case: Case, timing: Timing) -> Timing:
        """Return the timing with the profiler's figures added, if it has a trusted time.

        If profiling crashes or hangs, the time is kept with a note, and this implementation's op is
        not profiled again.
        """
        if "gbps" not in timing.figures:  # only a trusted time gets a bandwidth
            return timing
        if (name, case.op) not in self._profile_failures:
            try:
                figures = worker.ask(Profile(name, case), self._job.plan.settings.timeout)
                return Timing(timing.outcome, timing.figures | figures)
            except WorkerLostError as lost:
                self._profile_failures[name, case.op] = f"profiling {case.id} failed: {lost}"
        note = self._profile_failures[name, case.op]
        return Timing(timing.outcome, timing.figures | {"profile_note": note})


def _explain_failures(job: Job) -> None:
    """Shrink and report the faults that prevented a timing, unless the run has done so already."""
    explained = job.journal.run.header.explained
    for name in job.plan.names_under_test:
        failures = [
            (record.to_case(), fault)
            for record in job.journal.records
            if (record.measure, record.impl, record.status) == (Measure.LATENCY, name, Status.FAULT)
            and record.case
            and record.time_us is None
            for fault in record.faults
            if not fault.known and (name, record.op, fault.kind) not in explained
        ]
        if failures:
            explain(job, job.executor.checker(name), failures)
            job.executor.stop_checkers()


def bench(job: Job, progress: Progress) -> None:
    """Time each implementation on the plan's latency cases."""
    if not any(op.startswith(ATEN) for op in job.plan.specs):  # refuse before any worker starts
        require_cases(job.plan.latency_cases(job.executor.on_gpu))
    with Sweep(job) as sweep:
        cases = job.plan.latency_cases(job.executor.on_gpu, set().union(*sweep.ops.values()))
        require_cases(cases)
        todo = [case for case in cases if not sweep.is_done(case)]
        sweep.warm(todo, progress)
        if todo:
            sweep.changing = time_changing(job, sweep.ops, cases, progress)
        sweep.time_all(todo, progress("time", len(todo)))
    _explain_failures(job)

"""A job: the cases to run, the workers that run them, and the stored run of their results."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ...frontends.aten import left_out
from ...model.header import Finding
from ...model.record import Measure
from ...project.implementations import source_hash
from ...store.folder import Run, new_run
from ...workers.fleet.machine import Site
from ..planning.plan import Plan
from ..planning.schedule import has_many_ops
from ..results.verdict import RunVerdict, is_complete, judge_run
from .checker import Checker
from .executor import Executor
from .journal import Journal


@dataclasses.dataclass(frozen=True)
class Job:
    """The work of one command on one kind of device.

    The `plan` says what to run, the `executor` has the workers, and the `journal` stores results.
    """

    plan: Plan
    executor: Executor
    journal: Journal
    # Called with the first finding of each op and kind of fault, while the check goes on.
    announce: Callable[[Finding], None] = lambda finding: None

    def provided_ops(self, checker: Checker) -> list[str]:
        """Return the chosen ops that the checker's implementation has."""
        return [op for op in self.plan.specs if op in checker.provided]

    def checks_many_ops(self, checker: Checker) -> bool:
        """Return whether there are so many ops to check that each finding gets little time."""
        return has_many_ops(len(self.provided_ops(checker)), checker.pool.size)

    def record_absent_ops(self, checker: Checker, measure: Measure) -> None:
        """Store a "not provided" record for each chosen op that the implementation lacks."""
        advice = self.executor.missing_functions()
        absent = {op: advice.get(op, "") for op in self.plan.specs if op not in checker.provided}
        self.journal.record_absent(measure, checker.name, absent)

    def record_left_out(self, checker: Checker, checked: Collection[str]) -> None:
        """Store why each aten op that the implementation registers is not among those checked."""
        unchecked = [op for op in checker.aten_kernels if op not in checked]
        if by_reason := left_out.by_reason(unchecked, self.plan.settings):
            earlier = self.journal.run.header.left_out or {}
            self.journal.writer.update(left_out={**earlier, checker.name: by_reason})
            self.journal.add_notes(left_out.notes(checker.name, by_reason))

    def finish(self) -> RunVerdict:
        """Close the run, and return its verdict."""
        journal = self.journal
        complete = is_complete(journal.records, len(self.plan.implementations))
        journal.add_notes([*self.executor.notes, *self.executor.site_notes])
        journal.writer.finish(complete and not journal.stopped)
        return judge_run(journal.run, journal.records, self.plan.settings.fail_on)


@contextlib.contextmanager
def open_job(
    plan: Plan, command: str, site: Site | None = None, resumed: Run | None = None
) -> Iterator[Job]:
    """Yield a job for a new run, or for the `resumed` one, and end its workers afterwards.

    `site` is where the workers run: on this machine's devices, or on a cluster's. The run is
    complete only if `Job.finish` was called.
    """
    settings = plan.settings
    executor = Executor(plan, site, compiles=command == "compile")

    def describe_run() -> Run:
        """Return a new run whose header describes this job."""
        files = [Path(name) for name in (settings.cases, *settings.spec)]
        return new_run(
            Path(settings.store),
            **executor.header_fields(),
            command=command,
            implementations={impl.name: impl.version() for impl in plan.implementations},
            seed=settings.seed,
            profile=settings.profile,
            notes=(*plan.notes, *dict.fromkeys(executor.notes)),
            settings=settings,
            cwd=str(Path.cwd()),
            files={str(file): source_hash(file) for file in files if file.is_file()},
        )

    with contextlib.closing(Journal(describe_run, resumed)) as journal, executor:
        yield Job(plan, executor, journal)

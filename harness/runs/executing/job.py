"""A job: a plan, the workers that carry it out, and the journal in which its stages write."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from reports.verdict import exit_status

from ...model.header import Finding
from ...model.record import Measure
from ...project.implementations import source_hash
from ...store.folder import Run, new_run
from ...workers.fleet.machine import Site
from ..planning.plan import Plan
from ..results import coverage, verdict
from .checker import Checker
from .executor import Executor
from .journal import Journal


@dataclasses.dataclass(frozen=True)
class Job:
    plan: Plan
    executor: Executor
    journal: Journal
    announce: Callable[[Finding], None] = lambda finding: None  # each first one, as it comes

    def provided(self, checker: Checker, measure: Measure) -> list[str]:
        """The chosen ops that the implementation has. The others are recorded as not provided."""
        absent = [op for op in self.plan.specs if op not in checker.provided]
        missing = self.executor.missing_functions()
        self.journal.record_absent(
            measure, checker.name, {op: missing.get(op, "") for op in absent}
        )
        return [op for op in self.plan.specs if op not in absent]

    def finish(self) -> int:
        """Close the run, and give the exit status."""
        plan, records = self.plan, self.journal.records
        complete = (
            verdict.is_complete(records, len(plan.implementations)) and not self.journal.stopped
        )
        self.journal.add_notes([*self.executor.notes, *self.executor.site_notes])
        self.journal.writer.finish(complete)
        seen = self.journal.seen
        failing = sum(coverage.gates(record, plan.settings.fail_on) for record in seen)
        return exit_status(failing, verdict.doubts_about(self.journal.run, seen))


@contextlib.contextmanager
def open_job(
    plan: Plan, command: str, site: Site | None = None, resumed: Run | None = None
) -> Iterator[Job]:
    """Leaving it ends every worker. The run is complete only if `finish` was called."""
    settings = plan.settings
    executor = Executor(plan, site, compiles=command == "compile")

    def preview() -> Run:
        files = [Path(name) for name in (settings.cases, *settings.spec)]
        return new_run(
            Path(settings.store),
            **executor.facts(),
            command=command,
            implementations={each.name: each.version() for each in plan.implementations},
            seed=settings.seed,
            profile=settings.profile,
            notes=(*plan.notes, *executor.notes),
            settings=settings,
            cwd=str(Path.cwd()),
            files={str(file): source_hash(file) for file in files if file.is_file()},
        )

    with contextlib.closing(Journal(preview, resumed)) as journal, executor:
        yield Job(plan, executor, journal)

"""One command's work on one vendor: its settings made concrete, its workers and its run."""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import implementations
from .config import Settings, one_of
from .errors import HarnessError
from .fleet.machine import Site, ThisMachine
from .model.case import Case
from .model.faults import ERROR, FAULT, JUDGED, NOT_PROVIDED, Outcome
from .model.record import ACCURACY, COMPILED, EMULATED, MEASURED, Record
from .runner import selection
from .runner.checker import Checker
from .runner.findings import Finding
from .runner.policy import Policy
from .specs import load_specs
from .store import Run, RunWriter, new_run
from .workers.pool import Pool
from .workers.setup import Setup
from .workloads.workload import Workload

# Called with a stage's title and its number of steps; what it returns is called after each step.
Progress = Callable[[str, int], Callable[[], None]]


def require_cases(cases: Sequence[Case]) -> None:
    if not cases:
        raise HarnessError("no case is left by this choice of --impl, --op, --dtype and --cases")


def _require_same(run: Run, now: Run) -> None:
    """A run is of one version of the code, on one kind of device."""

    def facts(header: dict[str, Any]) -> dict[str, Any]:
        named = {name: header.get(name) for name in ("device", "driver", "torch", "triton")}
        sources = header["implementations"].items()
        named |= {f"the file {name}": digest for name, digest in header.get("files", {}).items()}
        return named | {f"the source of {name}": own["source_hash"] for name, own in sources}

    for name, value in facts(now.header).items():
        if facts(run.header).get(name) != value:
            raise HarnessError(f"cannot resume {run.id}: {name} has changed since it began")


class Session(contextlib.ExitStack):
    """Leaving it ends every worker. The run is complete only if `finish` was called."""

    def __init__(
        self, settings: Settings, command: str, site: Site | None = None, resumed: Run | None = None
    ) -> None:
        super().__init__()
        self.settings, self._command, self._resumed = settings, command, resumed
        self.spec_files = tuple(str(Path(file).resolve()) for file in settings.spec)
        self.all_specs = load_specs(self.spec_files)
        wanted = [one_of("op", op, self.all_specs) for op in settings.op]
        self.specs = {op: s for op, s in self.all_specs.items() if not wanted or op in wanted}
        self.policy = Policy(settings, self.all_specs)
        self.implementations = implementations.resolve(settings.impl, settings.against)
        # Those whose faults are explained: a base is there only to be compared with.
        self.subjects = [each.name for each in self.implementations[: len(set(settings.impl))]]
        self.workload = selection.workload_of(settings) or Workload({})
        self._notes = [*self.policy.notes(), *self.workload.notes]
        if settings.emulate and not settings.vendor:
            raise HarnessError("--emulate needs --vendor: ascend, metax, rocm or cuda")
        compiles = command == "compile"
        self._site = site or ThisMachine(settings, needs_card=not (compiles or settings.emulate))
        self.vendor, self.jobs = self._site.vendor, settings.jobs or self._site.jobs
        self.on_card = not (compiles or settings.emulate or self.vendor.name == "cpu")
        self.evidence = COMPILED if compiles else MEASURED if self.on_card else EMULATED
        self._checkers: dict[str, Checker] = {}
        self._checking = self.enter_context(contextlib.ExitStack())
        self._environment: dict[str, str] = {}
        self._repro_names: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def pool(
        self, names: Sequence[str], size: int = 1, timing: bool = False, **options: Any
    ) -> Pool:
        """For `timing`, one worker on each card, whatever the `size`."""
        chosen = tuple(each for each in self.implementations if each.name in names)
        setup = Setup(
            chosen,
            self.vendor.name,
            self.settings.emulate,
            spec_files=self.spec_files,
            names=dict(self.settings.names),
            **options,
        )
        start = functools.partial(self._site.workers, setup, size, timing)
        return Pool(start(), start)

    def checker(self, name: str, jobs: int = 0, **options: Any) -> Checker:
        """The implementation's checker, with its workers started."""
        if name not in self._checkers:
            options.setdefault("brief_autotune", True)
            pool = self._checking.enter_context(self.pool([name], jobs or self.jobs, **options))
            implementation = next(each for each in self.implementations if each.name == name)
            checker = Checker(self, implementation, pool)
            self._note_absent_names(implementation, checker.absent_names)
            if not set(checker.provided) & set(self.specs):
                raise HarnessError(
                    f"{name} has none of the functions {', '.join(self.specs)}. If it calls them "
                    "otherwise, map the names under [tool.harness.names]"
                )
            self._checkers[name] = checker
            self._environment = self._environment or pool.ask("environment")
        return self._checkers[name]

    def _note_absent_names(self, each: implementations.Implementation, ops: Sequence[str]) -> None:
        """The mapping is for the user's own code, and need not fit a peer or a base beside it."""
        own = [other for other in self.implementations if other.is_users]
        for op in (op for op in ops if op in self.specs):
            said = f"{each.name} has no function {self.settings.names[op]!r}, as names.{op} says"
            if own == [each]:
                raise HarnessError(said)
            if f"{said}." not in self._notes:
                self._notes.append(f"{said}.")

    def stop_checkers(self) -> None:
        """End their workers, and so free the card."""
        self._checking.close()
        self._checkers.clear()

    def preview(self) -> Run:
        """The run as it would begin now."""
        if not self._environment:
            self.checker(self.implementations[0].name, 1)
            self.stop_checkers()
        files = [Path(name) for name in (self.settings.cases, *self.settings.spec)]
        return new_run(
            Path(self.settings.store),
            self.vendor.name,
            command=self._command,
            evidence=self.evidence,
            **self._environment,
            implementations={each.name: each.describe() for each in self.implementations},
            seed=self.settings.seed,
            profile=self.settings.profile,
            notes=self._notes,
            findings=[],
            settings=dataclasses.asdict(self.settings),
            cwd=str(Path.cwd()),
            files={str(f): implementations.source_hash(f) for f in files if f.is_file()},
        )

    @functools.cached_property
    def writer(self) -> RunWriter:
        """The run begins with its first record, so a command that is refused stores nothing."""
        if self._resumed:
            _require_same(self._resumed, self.preview())
        writer = RunWriter(self._resumed or self.preview())
        self.callback(writer.close)
        return writer

    @functools.cached_property
    def _done(self) -> set[tuple[str, str, str]]:
        earlier = self.writer.records if self._resumed else ()
        return {(record.measure, record.impl, record.case_id) for record in earlier}

    def has(self, measure: str, impl: str, case: Case) -> bool:
        """Whether the run held this case when it was resumed."""
        return (measure, impl, case.id) in self._done

    def record(
        self, measure: str, impl: str, case: Case, outcome: Outcome, **figures: Any
    ) -> Record:
        record = Record.of(measure, impl, case, self.evidence, outcome, **figures)
        self.writer.append(record)
        return record

    def provided(self, checker: Checker, measure: str) -> list[str]:
        """The chosen ops that the implementation has. The others are recorded as not provided."""
        for op in self.specs:
            absent = Record(measure, checker.name, op, op, self.evidence, NOT_PROVIDED)
            if op not in checker.provided and absent not in self.writer.records:
                self.writer.append(absent)
        return [op for op in self.specs if op in checker.provided]

    def lacks_dtype(self, case: Case) -> str:
        """A dtype of the case that the vendor does not have, or nothing."""
        return next((dtype for dtype in case.dtypes if dtype in self.vendor.missing_dtypes), "")

    def new_repro_name(self, stem: str) -> str:
        with self._lock:
            while True:
                self._repro_names[stem] += 1
                name = f"repros/{stem}-{self._repro_names[stem]}.py"
                if not (self.writer.run.folder / name).exists():
                    return name

    def add_findings(self, findings: Sequence[Finding]) -> list[dict[str, Any]]:
        described = [finding.to_json(self.all_specs[finding.case.op]) for finding in findings]
        self.writer.update(findings=[*self.writer.header["findings"], *described])
        for finding in findings:
            selection.remember(self.settings, finding.impl, [finding.case])
        return described

    def check(self, progress: Progress) -> None:
        cases = {op: selection.accuracy_cases(self.settings, s) for op, s in self.specs.items()}
        # Both sides of `--against` get the same cases: those of the first.
        earlier = {name: selection.found_before(self.settings, name) for name in self.subjects}
        for each in self.implementations:
            name, checker = each.name, self.checker(each.name)
            ops = self.provided(checker, ACCURACY)
            found = [c for c in earlier.get(name, earlier[self.subjects[0]]) if c.op in ops]
            planned = selection.spread([case for op in ops for case in cases[op]])
            wanted = list(dict.fromkeys(planned if self.settings.own_cases else found + planned))
            require_cases(wanted)
            todo = [case for case in wanted if not self.has(ACCURACY, name, case)]
            step = progress(f"check {name}", len(todo))
            for case, outcome in checker.pool.each(checker.judge, todo):
                self.record(ACCURACY, name, case, outcome)
                step()
            failures = [
                (Case.from_json(r.case), Outcome(FAULT, r.faults))
                for r in self.writer.records
                if r.case and (r.measure, r.impl, r.status) == (ACCURACY, name, FAULT)
            ]
            explained = any(f["impl"] == name for f in self.writer.header["findings"])
            if failures and name in self.subjects and not explained:
                step = progress(f"shrink the failures of {name}", 1)
                checker.findings(failures)
                step()
            self.stop_checkers()

    def finish(self) -> int:
        """Close the run, and give the exit status."""
        records = self.writer.records
        broken = any(record.status == ERROR for record in records)
        judged = {record.impl for record in records if record.status in JUDGED}
        sound = not broken and len(judged) == len(self.implementations)
        self.writer.finish(complete=sound)
        for record in records:
            if any(self.policy.gates(record.op, record.dtype, f.kind) for f in record.faults):
                return 1
        return 0 if sound else 2

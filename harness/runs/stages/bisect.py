"""From a night's regressions to their commits. Each step is a run of `--against`, on few cases.

A *night* is one nightly run. Each step checks out a commit and a base, the two *sides*, and runs
both on the cases that regressed. A `Culprit` is an entry of the result: some cases, with the commit
to blame or the reason why none was found.
"""

import collections
import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from pathlib import Path

from msgspec.structs import replace

from ...devices.vendors import adapters
from ...model.errors import HarnessError
from ...model.record import Evidence, Measure
from ...model.settings import Settings
from ...project.implementations import BASE, Implementation
from ...project.worktrees import Worktrees
from ...store.folder import Run
from ..executing.job import open_job
from ..planning.plan import Plan, Progress, quietly
from ..regression import reviews
from ..regression.culprits import Culprit
from ..regression.differences import what_changed
from ..regression.search import CommitSearch, FirstBad
from ..regression.series import CaseKey, case_key
from ..regression.verdicts import COSTLIER, AssessedCase, CaseVerdict, version_changes
from . import nightly
from .check import check
from .sweep import bench

Span = tuple[str, str]  # the run ids of the last good night, or "", and of the first bad one
_TRIES = 3  # for a time that is unsure, as on a GPU that others use


@contextlib.contextmanager
def _working_in(folder: str | None) -> Iterator[None]:
    """Change to the folder where a run began, if it exists, since the run's paths are relative."""
    here = Path.cwd()
    with contextlib.suppress(OSError):
        os.chdir(folder or ".")
    try:
        yield
    finally:
        os.chdir(here)


class Bisection:
    """The search for the commits behind one implementation's regressions in one night.

    Parameters:
        chosen: Its `op` and `dtype` narrow the regressions, and its `jobs` is used for each step.
    """

    def __init__(self, night: Run, impl: str, chosen: Settings) -> None:
        self._night, self._impl, self._jobs = night, impl, chosen.jobs
        runs = reviews.nightly_runs(night.folder.parent, [])
        series = reviews.nightly_series(runs, night, impl, [])
        self._runs = {run.id: run for run in runs}
        self._nights = {earlier.run: earlier for earlier in series.nights}
        self.regressions = {
            case_key(case.record): case
            for case in series.latest
            if case.gates
            and case.verdict != CaseVerdict.MISSING
            and (not chosen.op or chosen.chooses(case.record.op))
            and (not chosen.dtype or case.record.dtype in chosen.dtype)
        }
        self._errors: dict[str, str] = {}  # why a commit could not be judged
        # Each commit and case whose time was too noisy to judge in every try.
        self._unsure: set[tuple[str, CaseKey]] = set()

    def _span(self, regression: AssessedCase) -> Span:
        """Return the ids of the last run without the regression, or "", and the first with it."""
        since, last_good = regression.assessment.since, regression.assessment.last_good
        assert since
        if last_good:
            return last_good.run, since.run
        order = list(self._nights)
        index = order.index(since.run)
        return order[index - 1] if index else "", since.run

    def _commit(self, run: Run) -> str:
        return run.header.implementations[self._impl].commit or ""

    def _verdict_to_find(self, key: CaseKey) -> CaseVerdict:
        """Return what to search for in a case: "slower", "more memory" or "newly failing"."""
        verdict = self.regressions[key].verdict
        return verdict if verdict in COSTLIER else CaseVerdict.NEWLY_FAILING

    def _culprits_for(self, keys: Set[CaseKey], **fields: object) -> Iterator[Culprit]:
        """Yield a `Culprit` with these fields for each kind of regression in `keys`."""
        for verdict in (CaseVerdict.NEWLY_FAILING, *COSTLIER):
            if group := [
                self.regressions[k] for k in sorted(keys) if self._verdict_to_find(k) == verdict
            ]:
                cases = tuple(sorted({case.record.case_id for case in group}))
                # An assessment's `size` is how far the case has changed, and `earlier` is its last
                # timing before the change.
                record, assessment, _ = max(group, key=lambda case: case.assessment.size)
                blank = Culprit(impl=self._impl, commit=None, verdict=verdict, cases=cases)
                yield replace(
                    blank, what_changed=what_changed(assessment.earlier, record), **fields
                )

    def without_commits(self, reason: str) -> list[Culprit]:
        """Return entries that give `reason` in place of a commit, for all the regressions."""
        return list(self._culprits_for(self.regressions.keys(), reason=reason))

    def culprits(self, progress: Progress) -> list[Culprit]:
        """Bisect, and return the commits. The regressions that have none come last."""
        path = self._night.header.implementations[self._impl].path
        if not self._commit(self._night):
            raise HarnessError(f"{path or self._impl} has no git history: no commit holds it")
        self._require_same_device()
        # Regressions that began between the same two nights are bisected together.
        spans = collections.defaultdict(set)
        # The cases of each commit that was found, and of each reason why none was.
        answers: dict[FirstBad | str, set[CaseKey]] = collections.defaultdict(set)
        for key, regression in self.regressions.items():
            if regression.assessment.on_changing_shapes:
                answers["bisection does not time changing shapes"].add(key)
            else:
                spans[self._span(regression)].add(key)
        culprits: list[Culprit] = []
        with Worktrees(Path(path)) as trees, _working_in(self._night.header.cwd):
            for span, keys in spans.items():
                for answer, blamed in self._search(trees, span, keys, progress):
                    answers[answer] |= blamed
            for answer, keys in answers.items():
                if isinstance(answer, FirstBad):
                    subject = trees.subject(answer.commit)
                    culprits += self._culprits_for(keys, **answer._asdict(), subject=subject)
                else:
                    culprits += self._culprits_for(keys, reason=answer)
        return sorted(culprits, key=lambda culprit: culprit.commit is None)

    def _require_same_device(self) -> None:
        if self._night.header.evidence == Evidence.MEASURED and self._night.vendor != "cpu":
            adapters.require_gpu(self._night.vendor)
            here = adapters.adapter_for(self._night.vendor).device_names()
            if (device := self._night.header.device) not in here:
                raise HarnessError(f"the night ran on {device}, and this machine has {here[0]}")

    def _search(
        self, trees: Worktrees, span: Span, keys: set[CaseKey], progress: Progress
    ) -> Iterator[tuple[FirstBad | str, Set[CaseKey]]]:
        """Yield groups of the cases `keys`, each with its commit or the reason why it has none.

        Only the cases that regress again when the span's two commits run together are bisected.
        """
        good_run, bad_run = self._runs.get(span[0]), self._runs[span[1]]
        if good_run is None or not self._commit(good_run) or not self._commit(bad_run):
            yield "no night with a commit has seen it right", keys
            return
        good, bad = self._commit(good_run), self._commit(bad_run)

        def is_worse(base: str, commit: str, cases: Collection[CaseKey]) -> Mapping[CaseKey, bool]:
            return self._try_commit(trees, base, commit, cases, progress)

        parents = trees.between(good, bad)
        worse = is_worse(good, bad, keys) if parents else {}
        reproduced = {key for key in keys if worse.get(key)}
        unsure = {key for key in keys - reproduced if (bad, key) in self._unsure}
        if unsure:
            yield f"the times of {good[:10]} and {bad[:10]} were unsure in {_TRIES} tries", unsure
        if not_reproduced := keys - reproduced - unsure:
            yield self._why_not_reproduced(good_run, bad_run), not_reproduced
        if reproduced:
            yield from CommitSearch(parents, is_worse).culprits(good, bad, reproduced)

    def _why_not_reproduced(self, good_run: Run, bad_run: Run) -> str:
        """Explain why the two nights' commits do not show the regression when run together."""
        good, bad = self._commit(good_run)[:10], self._commit(bad_run)[:10]
        if error := self._errors.get(self._commit(bad_run)):
            return f"{good} and {bad} cannot be judged side by side: {error}"
        reasons = [f"{bad} is no worse than {good}" if good != bad else f"both nights ran {bad}"]
        if any(run.header.implementations[self._impl].dirty for run in (good_run, bad_run)):
            reasons.append("the checkout had changes that no commit holds")
        if changes := version_changes(self._nights[good_run.id], self._nights[bad_run.id]):
            reasons.append(f"these changed: {changes}")
        return "; ".join(reasons)

    def _implementation_in(self, trees: Worktrees, checkout: Path, name: str) -> Implementation:
        """Return the night's implementation as another checkout has it, under a new name."""

        def in_checkout(path: str) -> str:
            resolved = Path(path).resolve()
            if not resolved.is_relative_to(trees.top):
                return ""
            return str(checkout / resolved.relative_to(trees.top))

        path = in_checkout(self._night.header.implementations[self._impl].path)
        is_dotted_module = "." in self._impl.strip("./") and "/" not in self._impl
        module = self._impl if is_dotted_module and self._impl in self._night.settings.impl else ""
        folders = [f for f in map(in_checkout, [".", *sys.path]) if f and Path(f).is_dir()]
        root, *search = dict.fromkeys([*folders, str(Path(path).parent), str(checkout)])
        return Implementation(name, path, module, root, tuple(search))

    def _try_commit(
        self,
        trees: Worktrees,
        base: str,
        commit: str,
        keys: Collection[CaseKey],
        progress: Progress,
    ) -> Mapping[CaseKey, bool]:
        """Return whether each case is worse at `commit` than at `base`.

        A case is left out if it cannot be judged there, or if its time stays unsure in every try.
        """
        commit_checkout, base_checkout = trees.checkouts(commit, base)
        sides = [
            self._implementation_in(trees, commit_checkout, commit[:10]),
            dataclasses.replace(
                self._implementation_in(trees, base_checkout, base[:10] + BASE), is_base=True
            ),
        ]
        done = progress(f"try {commit[:10]} ({trees.subject(commit)[:60]})", 1)
        worse: dict[CaseKey, bool] = {}
        try:
            for _ in range(_TRIES):
                with tempfile.TemporaryDirectory() as store:
                    answers = self._judge(sides, keys, store)
                worse |= {key: answer for key, answer in answers.items() if answer is not None}
                if not (keys := answers.keys() - worse.keys()):
                    break
            else:
                self._unsure |= {(commit, key) for key in keys}
        except HarnessError as error:
            self._errors[commit] = str(error)
        finally:
            done()
        return worse

    def _judge(
        self, sides: Sequence[Implementation], keys: Collection[CaseKey], store: str
    ) -> Mapping[CaseKey, bool | None]:
        """Run a commit against a base. Return whether each case is worse, or None if unsure."""
        records = [self.regressions[key].record for key in keys]
        settings = replace(
            self._night.settings,
            impl=(sides[0].path,),
            against=sides[1].path,
            op=tuple(dict.fromkeys(record.op for record in records)),
            vendor=self._night.vendor,
            store=store,
            jobs=self._jobs,
            cases="",
            shape=(),
            dim="",
            ray="",
        )
        plan = Plan(settings, sides)
        for record in records:
            plan.cases_to_rerun[record.measure].append(record.to_case())
        with open_job(plan, "bisect") as job:
            if plan.cases_to_rerun[Measure.ACCURACY]:
                check(job, quietly)
            if plan.cases_to_rerun[Measure.LATENCY]:
                bench(job, quietly)
                nightly.confirm_suspects(job, quietly)
            job.finish()
        worse: dict[CaseKey, bool | None] = {}
        for case in reviews.against_series(job.journal.run, []).latest:
            key = case_key(case.record)
            if case.verdict == CaseVerdict.MISSING or key not in keys:
                continue
            is_wrong = case.gates and case.verdict not in COSTLIER  # not just slower or larger
            if (sought := self._verdict_to_find(key)) == CaseVerdict.NEWLY_FAILING:
                worse[key] = is_wrong
            elif is_wrong:  # a wrong result has neither a time nor a figure for its memory
                continue
            elif sought == CaseVerdict.MORE_MEMORY:
                # `extra_bytes` is set only if the call's extra memory has grown.
                worse[key] = case.assessment.extra_bytes is not None
            else:
                worse[key] = None if case.verdict == CaseVerdict.UNSURE else case.verdict == sought
        return worse

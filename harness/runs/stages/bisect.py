"""From a night's regressions to their commits. Each step is a run of `--against`, on few cases."""

import collections
import contextlib
import os
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...devices.vendors import adapters
from ...model.case import Case
from ...model.errors import HarnessError
from ...model.record import Evidence, Measure, dtype_of
from ...model.settings import Settings
from ...project.implementations import BASE, Implementation
from ...project.worktrees import Worktrees
from ...store.folder import Run
from ..executing.job import open_job
from ..planning.plan import Plan, Progress, quietly
from ..regression import reviews
from ..regression.culprits import Culprit
from ..regression.search import Found, Search
from ..regression.series import Key
from ..regression.times import SLOWER, UNSURE
from ..regression.track import MISSING, NEWLY_FAILING, Judged, version_changes
from . import nightly
from .check import check
from .sweep import bench

Span = tuple[str, str]  # the ids of the last good night, if there is one, and the first bad one
_TRIES = 3  # for a time that is unsure, as on a card that others use


class Bisection:
    def __init__(self, night: Run, impl: str, chosen: Settings) -> None:
        """`chosen` narrows the ops and dtypes, and gives the jobs."""
        self._night, self._impl, self._jobs = night, impl, chosen.jobs
        runs = reviews.nightly_runs(night.folder.parent, [])
        series = reviews.follow(runs, night, impl, [])
        self._runs = {run.id: run for run in runs}
        self._nights = {each.run: each for each in series.nights}
        self.changes = {
            (each.record["measure"], each.record["case_id"]): each
            for each in series.last
            if each.gates
            and each.verdict.verdict != MISSING
            and (not chosen.op or chosen.chooses(each.record["op"]))
            and dtype_of(each.record) in (chosen.dtype or [dtype_of(each.record)])
        }
        self._refusals: dict[str, str] = {}  # by commit
        self._unsure: set[tuple[str, Key]] = set()  # with the commit

    def _span(self, change: Judged) -> Span:
        since, order = change.verdict.since, list(self._nights)
        assert since
        before = [night.run for night in [change.verdict.last_good] if night]
        good = before or order[: order.index(since.run)][-1:]
        return good[0] if good else "", since.run

    def _commit(self, run: Run) -> str:
        return run.header.implementations[self._impl].commit or ""

    def _culprits(self, keys: Collection[Key], **facts: object) -> Iterator[Culprit]:
        for verdict in (NEWLY_FAILING, SLOWER):
            own = (
                k
                for k in keys
                if (self.changes[k].verdict.verdict == SLOWER) == (verdict == SLOWER)
            )
            if cases := tuple(sorted({case_id for _, case_id in own})):
                blank = Culprit(impl=self._impl, commit=None, verdict=verdict, cases=cases)
                yield replace(blank, **facts)

    def refused(self, reason: str) -> list[Culprit]:
        return list(self._culprits(self.changes, reason=reason))

    def culprits(self, progress: Progress) -> list[Culprit]:
        path = self._night.header.implementations[self._impl].path
        if not self._commit(self._night):
            raise HarnessError(f"{path or self._impl} has no git history: no commit holds it")
        self._require_same_device()
        spans = collections.defaultdict(set)
        for key, change in self.changes.items():
            spans[self._span(change)].add(key)
        found: dict[Any, set[Key]] = collections.defaultdict(set)
        unfound: dict[Any, set[Key]] = collections.defaultdict(set)
        with Worktrees(Path(path)) as trees, _in(self._night.header.cwd):
            for span, keys in spans.items():
                for answer, own in self._search(trees, span, keys, progress):
                    (found if isinstance(answer, Found) else unfound)[answer] |= own
            facts = {f: {**f._asdict(), "subject": trees.subject(f.commit)} for f in found}
        return [
            *(each for f, keys in found.items() for each in self._culprits(keys, **facts[f])),
            *(each for why, keys in unfound.items() for each in self._culprits(keys, reason=why)),
        ]

    def _require_same_device(self) -> None:
        if self._night.header.evidence == Evidence.MEASURED and self._night.vendor != "cpu":
            adapters.require_gpu(self._night.vendor)
            here = adapters.adapter_for(self._night.vendor).card_names()
            if (device := self._night.header.device) not in here:
                raise HarnessError(f"the night ran on {device}, and this machine has {here[0]}")

    def _search(
        self, trees: Worktrees, span: Span, keys: set[Key], progress: Progress
    ) -> Iterator[tuple[Found | str, set[Key]]]:
        """Each commit with its cases, or the reason why they have none."""
        before, since = self._runs.get(span[0]), self._runs[span[1]]
        if before is None or not (good := self._commit(before)) or not (bad := self._commit(since)):
            yield "no night with a commit has seen it right", keys
            return

        def is_worse(base: str, commit: str, cases: Collection[Key]) -> Mapping[Key, bool]:
            return self._step(trees, base, commit, cases, progress)

        parents = trees.between(good, bad)
        worse = is_worse(good, bad, keys) if parents else {}
        others = {key for key in keys if not worse.get(key)}
        if unsure := {key for key in others if (bad, key) in self._unsure}:
            yield f"the times of {good[:10]} and {bad[:10]} were unsure in {_TRIES} tries", unsure
        if others - unsure:
            yield self._why_not(before, since), others - unsure
        if keys - others:
            search = Search(parents, is_worse)
            yield from (
                (found, set(own)) for found, own in search.culprits(good, bad, keys - others)
            )

    def _why_not(self, before: Run, since: Run) -> str:
        good, bad = self._commit(before)[:10], self._commit(since)[:10]
        if refusal := self._refusals.get(self._commit(since)):
            return f"{good} and {bad} cannot be judged side by side: {refusal}"
        reasons = [f"{bad} is no worse than {good}" if good != bad else f"both nights ran {bad}"]
        if any(run.header.implementations[self._impl].dirty for run in (before, since)):
            reasons.append("the checkout had changes that no commit holds")
        if changes := version_changes(self._nights[before.id], self._nights[since.id]):
            reasons.append(f"these changed: {changes}")
        return "; ".join(reasons)

    def _side(self, trees: Worktrees, checkout: Path, name: str) -> Implementation:
        def moved(path: str) -> str:
            inside = Path(path).resolve().is_relative_to(trees.top)
            return str(checkout / Path(path).resolve().relative_to(trees.top)) if inside else ""

        path = self._night.header.implementations[self._impl].path
        by_name = self._impl in self._night.settings.impl and "." in self._impl.strip("./")
        search = [each for each in map(moved, [".", *sys.path]) if each and Path(each).is_dir()]
        search += [str(Path(moved(path)).parent), str(checkout)]
        module = self._impl if by_name and "/" not in self._impl else ""
        root, *more = dict.fromkeys(search)
        return Implementation(name, moved(path), module, root, tuple(more))

    def _step(
        self, trees: Worktrees, base: str, commit: str, keys: Collection[Key], progress: Progress
    ) -> Mapping[Key, bool]:
        """Whether each case is worse than at `base`, for those that can be judged."""
        names = (commit[:10], base[:10] + BASE)
        sides = [
            self._side(trees, *each)
            for each in zip(trees.checkouts(commit, base), names, strict=True)
        ]
        done = progress(f"try {commit[:10]} ({trees.subject(commit)[:60]})", 1)
        worse: dict[Key, bool] = {}
        try:
            for _ in range(_TRIES):
                with tempfile.TemporaryDirectory() as store:
                    judged = self._judge(sides, keys, store)
                worse |= {key: gates for key, gates in judged.items() if gates is not None}
                if not (keys := judged.keys() - worse.keys()):
                    break
            else:
                self._unsure |= {(commit, key) for key in keys}
        except HarnessError as error:
            self._refusals[commit] = str(error)
        finally:
            done()
        return worse

    def _judge(
        self, sides: Sequence[Implementation], keys: Collection[Key], store: str
    ) -> Mapping[Key, bool | None]:
        """None where a time is unsure: that clears no commit."""
        records = [self.changes[key].record for key in keys]
        own = {"store": store, "jobs": self._jobs, "op": tuple({r["op"]: 0 for r in records})}
        own |= {"impl": (sides[0].path,), "against": sides[1].path, "vendor": self._night.vendor}
        blank = {"cases": "", "shape": (), "dim": "", "ray": ""}
        plan = Plan(replace(self._night.settings, **own, **blank), sides)
        for record in records:
            plan.again[record["measure"]].append(Case.from_json(record["case"]))
        with open_job(plan, "bisect") as job:
            if plan.again[Measure.ACCURACY]:
                check(job, quietly)
            if plan.again[Measure.LATENCY]:
                bench(job, quietly)
                nightly.confirm(job, quietly)
            job.finish()
        worse: dict[Key, bool | None] = {}
        for record, verdict, gates in reviews.head_and_base(job.journal.run, []).last:
            key, now = (record["measure"], record["case_id"]), verdict.verdict
            if now == MISSING or key not in keys:
                continue
            if self.changes[key].verdict.verdict != SLOWER:  # a fault's search minds no time
                worse[key] = gates and now != SLOWER
            elif now == SLOWER or not gates:  # a wrong result has no time
                worse[key] = None if now == UNSURE else gates
        return worse


@contextlib.contextmanager
def _in(folder: str | None) -> Iterator[None]:
    """A run's paths are relative to where it began."""
    here = Path.cwd()
    with contextlib.suppress(OSError):
        os.chdir(folder or ".")
    try:
        yield
    finally:
        os.chdir(here)

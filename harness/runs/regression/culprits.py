"""`bisect.json` in the folder of a nightly run (a *night*): the commits behind its regressions."""

import collections
import contextlib
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from reports.verdict import counted

from ...store.folder import Run, writing_to
from .verdicts import COSTLIER, AssessedCase, CaseVerdict

_FILE = "bisect.json"


class Culprit(msgspec.Struct, frozen=True, kw_only=True):
    """The commit that made some cases wrong, slower or more costly in memory."""

    impl: str
    commit: str | None  # None if no commit was found; `reason` then says why
    subject: str = ""  # the first line of the commit's message
    verdict: CaseVerdict
    cases: tuple[str, ...]
    or_skipped: tuple[str, ...] = ()  # commits that could not be judged, and may be the one
    reason: str = ""
    what_changed: str = ""  # in the case that changed most

    @property
    def columns(self) -> dict[str, str]:
        """The commit as the leading columns of a report's tables."""
        doubt = f"; or {counted(len(self.or_skipped), 'commit')} that could not be judged"
        subject = self.subject + (doubt if self.or_skipped else "")
        return {"bisected_commit": (self.commit or "")[:10], "bisected_subject": subject}


NOT_BISECTED = {"bisected_commit": "", "bisected_subject": ""}


def _read(run: Run) -> list[Culprit]:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode((run.folder / _FILE).read_bytes(), type=list[Culprit])
    return []


def culprits_of(run: Run, impl: str) -> list[Culprit]:
    return [culprit for culprit in _read(run) if culprit.impl == impl]


def save(run: Run, culprits: Sequence[Culprit]) -> None:
    """Store the culprits with the run, in place of the earlier entries for their cases.

    An entry with no commit never replaces one that has one.
    """
    searched = {(new.impl, case) for new in culprits for case in new.cases}
    found = {(new.impl, case) for new in culprits if new.commit for case in new.cases}
    kept = []
    for old in _read(run):
        replaced = found if old.commit else searched
        if cases := tuple(case for case in old.cases if (old.impl, case) not in replaced):
            kept.append(replace(old, cases=cases))
    with writing_to(run.folder):
        (run.folder / _FILE).write_bytes(msgspec.json.encode([*culprits, *kept]))


def _with_commit(culprits: Iterable[Culprit]) -> list[Culprit]:
    return [culprit for culprit in culprits if culprit.commit]


class KnownCulprits:
    """What bisection has found over a series of nights.

    A regression is bisected on one night, and keeps that commit for as long as it stays open.
    """

    def __init__(self) -> None:
        # A regression has several if each commit explains only a part of it.
        self._found: dict[tuple[str, ...], list[Culprit]] = {}

    @staticmethod
    def _key(case: AssessedCase) -> tuple[str, ...]:
        """Return what identifies a regression: its measure, its case, and the run it began in."""
        since = case.assessment.since
        return case.record.measure, case.record.case_id, since.run if since else ""

    def add(self, culprits: Sequence[Culprit], cases: Iterable[AssessedCase]) -> None:
        """Take in a night's culprits. An entry with no commit never replaces one that has one."""
        # A case id may have two regressions: of its results, and of its time or memory
        # (`COSTLIER`).
        by_case = collections.defaultdict(list)
        for culprit in culprits:
            for case_id in culprit.cases:
                by_case[case_id, culprit.verdict in COSTLIER].append(culprit)
        for case in cases:
            if case.gates and (new := by_case.get((case.record.case_id, case.verdict in COSTLIER))):
                earlier = self._found.get(key := self._key(case), [])
                self._found[key] = _with_commit(new) or _with_commit(earlier) or new[:1]

    def of(self, case: AssessedCase) -> Culprit | None:
        """Return the first culprit of the case's regression, or None if it was not bisected."""
        return next(iter(self._found.get(self._key(case), ())), None)

    def of_all(self, cases: Iterable[AssessedCase]) -> list[Culprit]:
        """Return the culprits of these cases, each listing only its cases among them.

        Those with a commit come first.
        """
        groups = collections.defaultdict(set)
        for case in cases:
            for culprit in self._found.get(self._key(case), ()):
                groups[replace(culprit, cases=())].add(case.record.case_id)
        culprits = (replace(culprit, cases=tuple(sorted(ids))) for culprit, ids in groups.items())
        return sorted(culprits, key=lambda culprit: culprit.commit is None)

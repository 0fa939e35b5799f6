"""The words of a regression check: how a case has changed, and since which night.

A *night* is one nightly run, or one version in a run of `--against`. A case's *baseline* is the
earlier result that it is compared with.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...model.faults import TextEnum
from ...model.record import Record


class CaseVerdict(TextEnum):
    """How a case compares with its baseline, the worst first.

    docs/reference/regressions.md describes each.
    """

    NEWLY_FAILING = "newly failing"
    SLOWER = "slower"
    MORE_MEMORY = "more memory"
    ERROR_GROWN = "error grown"
    MISSING = "missing"
    UNSURE = "unsure"
    FIXED = "fixed"
    FASTER = "faster"
    NEW = "new"
    SAME = "same"


TIME_CHANGED = (CaseVerdict.SLOWER, CaseVerdict.FASTER)
COSTLIER = (CaseVerdict.SLOWER, CaseVerdict.MORE_MEMORY)  # these gate even if results are right


@dataclass(frozen=True)
class Night:
    """What the history of one implementation keeps of a run."""

    run: str  # its id
    started: str = ""
    commit: str = ""  # short, and marked if the checkout had changes
    source_hash: str = ""
    versions: tuple[tuple[str, str], ...] = ()  # of the driver, torch and Triton
    timed_cases: int = 1  # how many it timed; more cases give more chances of a false alarm
    upgraded: bool = False  # one of `versions` differs from the night before's

    @property
    def label(self) -> str:
        return self.commit or f"run {self.run}"


@dataclass(frozen=True, slots=True)
class Assessment:
    """A verdict with its grounds, as in `Assessment(CaseVerdict.SLOWER, before=50, now=55)`."""

    verdict: CaseVerdict
    reason: str = ""
    before: float | None = None  # microseconds, or an error as a share of the bound
    now: float | None = None
    since: Night | None = None  # when the change began
    last_good: Night | None = None
    extra_bytes: tuple[int, int] | None = None  # before and now, if the extra memory has grown
    earlier: Record | None = None  # the last timing before the change, to show what differs
    on_changing_shapes: bool = False  # the slowdown is of calls that each have a new shape

    @property
    def size(self) -> float:
        """The magnitude of the change as a log ratio, or 0 if there are no figures."""
        return abs(math.log(self.now / self.before)) if self.now and self.before else 0.0


class AssessedCase(NamedTuple):
    record: Record
    assessment: Assessment
    gates: bool  # it fails the run

    @property
    def verdict(self) -> CaseVerdict:
        return self.assessment.verdict


def version_changes(before: Night | None, now: Night) -> str:
    """Describe the upgrades between two nights, as in "torch 2.10 to 2.11"."""
    old = dict(before.versions) if before else {}
    return ", ".join(
        f"{name} {old[name]} to {version}"
        for name, version in now.versions
        if old.get(name, version) != version
    )

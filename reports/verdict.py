"""A verdict, which the exit status, the page's banner, the Markdown and the JUnit XML all share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

# The exit statuses.
GOOD = 0
FAILED = 1
IN_DOUBT = 2
# Whether an invariant holds, as a table shows it.
HOLDS = {True: "yes", False: "no", None: "?"}


def exit_status(failing: int, doubts: Sequence[str]) -> int:
    """Return the exit status, given how many cases fail and any reasons to doubt the others."""
    if failing:
        return FAILED
    return IN_DOUBT if doubts else GOOD


def worst_status(statuses: Iterable[int]) -> int:
    """Return the worst of some exit statuses: a failure is worse than a doubt."""
    return max(statuses, key=(GOOD, IN_DOUBT, FAILED).index, default=GOOD)


@dataclass(frozen=True)
class Verdict:
    """The conclusion about one implementation's results.

    `str(Verdict("ops on cuda", "2 of 90 judged cases fail", 2, worst="prod, wrong_value"))` is "ops
    on cuda: 2 of 90 judged cases fail. Worst: prod, wrong_value".

    Attributes:
        title: What was judged, as `title_of` words it.
        summary: The result, in one sentence.
        failing: How many cases gate, which means that they make the exit status 1.
        doubts: Reasons why the results prove too little. Unless a case gates, they make it 2.
        worst: A description of the worst failure.
        link: The anchor of that failure on the page.
        notes: Further sentences, which do not change the status.
    """

    title: str
    summary: str = ""
    failing: int = 0
    doubts: Sequence[str] = ()
    worst: str = ""
    link: str = ""
    notes: Sequence[str] = ()

    @property
    def status(self) -> int:
        return exit_status(self.failing, self.doubts)

    @property
    def opening(self) -> str:
        """The verdict as text, without the worst failure."""
        summary = "inconclusive" if self.status == IN_DOUBT else self.summary
        sentences = [
            f"{self.title}: {summary}" if self.title else summary,
            *self.doubts,
            *self.notes,
        ]
        return " ".join(f"{sentence.rstrip('.')}." for sentence in sentences)

    @property
    def banner(self) -> tuple[str, Sequence[str]]:
        """The page's banner: the text before the worst failure, and the doubts after it.

        If nothing fails, the doubts are part of that text.
        """
        if not self.failing:
            return self.opening, ()
        return replace(self, doubts=()).opening, self.doubts

    def __str__(self) -> str:
        return self.opening + (f" Worst: {self.worst}" if self.worst else "")


def title_of_invariant(invariant: str) -> str:
    return invariant.replace("_", " ").replace("cuda", "CUDA")


def title_of(impl: str, device: str, evidence: str, profile: str, started: str) -> str:
    """Return a title such as "ops on cuda (measured, quick profile, 2026-01-05 02:00 UTC)".

    `evidence` says how the results were obtained. `profile` names the set of cases, and is "" if
    the user chose them.
    """
    facts = (evidence, f"{profile} profile" if profile else "chosen cases", f"{started} UTC")
    return f"{impl} on {device} ({', '.join(facts)})"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun: "1 case" or "1,200 cases"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


_DID_NOT_SHOW = "did not show the fault, which is a race or else a bug of the harness"


def repro_doubt(finding: Mapping[str, Any]) -> str:
    """Return a warning if a finding's repro script did not show the fault, or else "".

    `repro_status` is the script's exit status, which is 1 if it showed the fault.
    """
    doubt_by_status = {None: "was not tried", 0: _DID_NOT_SHOW, 2: "could not run"}
    doubt = doubt_by_status.get(finding.get("repro_status"))
    return f"(this script {doubt})" if doubt else ""

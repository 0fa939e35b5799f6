"""A verdict, as the exit status, the banner, the Markdown and the JUnit XML all show it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

GOOD, FAILING, IN_DOUBT = 0, 1, 2


def exit_status(failing: int, doubts: Sequence[str]) -> int:
    """`failing` counts the cases that gate. A doubt is a reason why the rest prove too little."""
    return FAILING if failing else IN_DOUBT if doubts else GOOD


def gravest(statuses: Iterable[int]) -> int:
    return max(statuses, key=(GOOD, IN_DOUBT, FAILING).index, default=GOOD)


@dataclass(frozen=True)
class Verdict:
    title: str  # the implementation, the device, the evidence, the profile and the date
    summary: str = ""
    failing: int = 0
    doubts: Sequence[str] = ()
    worst: str = ""
    link: str = ""  # the anchor of `worst` on the page
    notes: Sequence[str] = ()

    @property
    def status(self) -> int:
        return exit_status(self.failing, self.doubts)

    @property
    def opening(self) -> str:
        said = "inconclusive" if self.status == IN_DOUBT else self.summary
        sentences = [f"{self.title}: {said}" if self.title else said, *self.doubts, *self.notes]
        return " ".join(f"{sentence.rstrip('.')}." for sentence in sentences)

    def __str__(self) -> str:
        return self.opening + (f" Worst: {self.worst}" if self.worst else "")


def title_of(impl: str, device: str, evidence: str, profile: str, started: str) -> str:
    facts = (evidence, f"{profile} profile" if profile else "chosen cases", f"{started} UTC")
    return f"{impl} on {device} ({', '.join(facts)})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def repro_doubt(finding: Mapping[str, Any]) -> str:
    doubts = {None: "was not tried", 0: "did not show the fault", 2: "could not run"}
    doubt = doubts.get(finding.get("repro_status"))
    return f"(this script {doubt})" if doubt else ""

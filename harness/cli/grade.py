"""`harness grade`: pair solutions with problems, grade them, and print and save the grades.

A problem is a benchmark task with a PyTorch reference, and a solution is code submitted for one.
"""

import collections
from pathlib import Path
from typing import Any

import msgspec

from .. import __version__
from ..model.errors import HarnessError
from ..model.grade import Grade, Verdict, digest
from ..model.record import Evidence
from ..project.config import load_settings
from ..project.pairing import paired
from ..store.folder import writing_to
from ..store.grades import StoredGrades, save_tables
from .dispatch import start_workers
from .streams import print_json
from .terminal import progress_bars, say, show_table

# KernelBench's score fast_p is the share of solutions that are correct and have a speedup above p.
_FAST_P = (0, 0.5, 1, 1.5, 2)
_STYLES = {Verdict.CORRECT: "", Verdict.NOT_CHECKED: "yellow"}


def grade(
    as_json: bool,
    problem: Path,
    solutions: list[Path] | None,
    references: bool,
    again: bool,
    out: Path | None,
    min_share: float | None,
    allow: list[str] | None,
    memory: float,
    untimed: bool,
    **flags: Any,
) -> int:
    """Grade each solution that the store has no grade for, and return the exit status.

    A problem that is also named as a solution has its reference graded, as with `--references`.
    """
    settings = load_settings({"against": "", "shape": (), "dim": "", "cases": ""}, **flags)
    if not (solutions or references):
        raise HarnessError("give a solution after the problem, or --references")
    others = [path for path in solutions or () if path.absolute() != problem.absolute()]
    # `grades` are for the files that could not be made into pairs of a problem and a solution.
    pairs, grades = paired(problem, others, references or others != solutions)
    if not (pairs or grades):
        raise HarnessError("those files are all problems; give a solution, or --references")
    stored = StoredGrades(Path(settings.store))
    folder = out or stored.folder
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if not settings.ray:
        start_workers(settings.vendor, settings.emulate, "harness.service.grading.server")
    from ..runs.stages.grade import Grader

    hardware = {name: getattr(settings, name) for name in ("vendor", "emulate", "devices", "ray")}
    with (
        Grader(
            min_share=min_share,
            allow=allow or (),
            timeout=settings.timeout,
            memory=memory,
            untimed=untimed,
            jobs=settings.jobs,
            **hardware,
        ) as grader,
        progress_bars() as progress,
    ):
        grader.jobs = max(1, min(grader.jobs, len(pairs)))
        context = (__version__, grader.rules, grader.environment())
        keys = [digest(*pair, *context) for pair in pairs]
        found = {i: stored[key] for i, key in enumerate(keys) if key in stored and not again}
        # What kept a solution from being checked may be gone by now.
        found = {i: old for i, old in found.items() if old.verdict is not Verdict.NOT_CHECKED}
        resumed, waiting = len(found), [i for i in range(len(pairs)) if i not in found]
        step = progress("grading", len(waiting)) if len(waiting) > 1 else lambda: None
        try:
            for position, new in grader.as_they_end([pairs[index] for index in waiting]):
                found[waiting[position]] = new
                stored.add(keys[waiting[position]], new)
                step()
        except KeyboardInterrupt:
            count = f"{len(found)} of {len(pairs)} grades"
            raise HarnessError(
                f"interrupted; {count} are kept, and the same command goes on"
            ) from None
    grades = [found[index] for index in range(len(pairs))] + grades
    answer = _answer(grades, grader.on_gpu and not untimed, resumed, folder)
    save_tables(answer, folder)
    if as_json:
        print_json(answer)
    else:
        _print(grades, answer)
    return answer["exit_status"]


def _answer(grades: list[Grade], is_timed: bool, resumed: int, folder: Path) -> dict[str, Any]:
    """Return the command's JSON: the grades, their counts, the scores and the exit status.

    `resumed` is the number of grades that were taken from the store.
    """
    counts = collections.Counter(str(grade.verdict) for grade in grades)
    correct = [grade for grade in grades if grade.verdict is Verdict.CORRECT]
    fast_p = {
        f"{p:g}": round(
            sum(not p or (g.speedup or 0) > p for g in correct) / max(len(grades), 1), 4
        )
        for p in (_FAST_P if is_timed else _FAST_P[:1])
    }
    if counts.keys() - {Verdict.CORRECT, Verdict.NOT_CHECKED}:
        status = 1
    else:
        status = 2 if not correct or Verdict.NOT_CHECKED in counts else 0
    return {
        "grades": msgspec.to_builtins(grades),
        "counts": {str(verdict): counts[verdict] for verdict in Verdict},
        "fast_p": fast_p,
        "resumed": resumed,
        "csv": str(folder / "grades.csv"),
        "exit_status": status,
    }


def _print(grades: list[Grade], answer: dict[str, Any]) -> None:
    """Print a table of the grades, the reasons and notes of each, and the totals in `answer`."""
    # "Its own tolerance" is the verdict by the problem's tolerance, in place of the harness's
    # bound. "Own kernels" is the share of the work that the solution's kernels did.
    tolerance = {True: "passes", False: "fails", None: "-"}
    show_table(
        ("problem", "solution", "verdict", "its own tolerance", "own kernels", "speedup"),
        (
            (
                g.problem,
                g.solution,
                g.verdict,
                tolerance[g.passes_own_tolerance],
                "-" if g.own_share is None else f"{g.own_share:.0%}",
                "-" if g.speedup is None else f"{g.speedup:.2f}x",
            )
            for g in grades
        ),
        text_columns=4,
    )
    for each in grades:
        if each.reasons or each.notes:
            say()
            say(
                f"{each.solution} ({each.problem}): {each.verdict}",
                _STYLES.get(each.verdict, "bold red"),
            )
        for line in (*each.reasons, *(f"note: {note}" for note in each.notes)):
            say(f"  {line}")
    say()
    counts = ", ".join(f"{count} {name}" for name, count in answer["counts"].items() if count)
    scores = ", ".join(f"fast_{p} {share:.0%}" for p, share in answer["fast_p"].items())
    say(f"{counts}. {scores}.", "bold")
    if any(each.evidence == Evidence.EMULATED for each in grades):
        say("There is no GPU, so the kernels ran in Triton's interpreter and nothing was timed.")
    if answer["resumed"]:
        say(f"{answer['resumed']} had been graded before; --again grades them anew.")
    say(f"CSV and JSON: {Path(answer['csv']).parent}")

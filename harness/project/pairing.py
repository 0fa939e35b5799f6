"""Telling which problem each solution solves.

A problem is a benchmark task with a PyTorch reference, and a solution is code submitted for one.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from ..model.errors import HarnessError
from ..model.grade import Grade, ProblemSource, SolutionSource, Verdict
from .problem_files import problem_files, read_problem
from .solution_files import read_solution, reference_as_solution, solution_files

Pair = tuple[ProblemSource, SolutionSource]
_Named = tuple[str, Path]  # a problem's name and file
# KernelBench's scripts begin the name of each generated solution like this.
_KERNELBENCH_SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_")


def paired(path: Path, given: Sequence[Path], references: bool) -> tuple[list[Pair], list[Grade]]:
    """Return each solution with its problem, and the grades of those that cannot be run.

    Parameters:
        path: A problem, or a folder of them.
        given: Solutions, and folders of them.
        references: Whether each problem's reference is a solution too.
    """
    problems = _problems_under(path)
    pairs, grades = list[Pair](), list[Grade]()

    def add(named: _Named, solution: SolutionSource | None) -> None:
        """Pair a solution (None for the reference) with its problem, unless that is broken."""
        if isinstance(problem := problems[named], HarnessError):
            name = solution.name if solution else "reference"
            grades.append(Grade(named[0], name, Verdict.NOT_CHECKED, (str(problem),)))
        else:
            pairs.append((problem, solution or reference_as_solution(problem)))

    for named in problems if references else ():
        add(named, None)
    defining_files = {file.absolute() for _, file in problems}
    given_path_of = {file: each for each in given for file in solution_files(each)}
    for file, given_path in given_path_of.items():
        if file != given_path and file.absolute() in defining_files:
            continue  # a problem that merely lies in a folder of solutions
        solution = read_solution(file)
        matches = problems_solved_by(solution, list(problems))
        if len(matches) == 1:
            add(matches[0], solution)
        elif solution.unreadable:
            grades.append(Grade("", solution.name, Verdict.ERROR, (solution.unreadable,)))
        else:
            count = f"{len(matches)} problems" if matches else "no problem"
            reason = f"its path or its `definition` names {count} under {path}"
            grades.append(Grade("", solution.name, Verdict.NOT_CHECKED, (reason,)))
    return sorted(pairs, key=lambda pair: pair[0].path), grades


def _problems_under(path: Path) -> dict[_Named, ProblemSource | HarnessError]:
    """Read the problems. If there are several, one that is broken does not stop the others."""
    files, problems = problem_files(path), dict[_Named, ProblemSource | HarnessError]()
    for file in files:
        try:
            source = read_problem(file)
            problems[source.name, file] = source
        except HarnessError as error:
            if len(files) == 1:
                raise
            is_named_by_folder = file.stem in ("definition", "task")
            problems[file.parent.name if is_named_by_folder else file.stem, file] = error
    return problems


def problems_solved_by(solution: SolutionSource, problems: Sequence[_Named]) -> list[_Named]:
    """Return the problems, given by name and file, that fit the solution best.

    The solution is matched only if exactly one is returned. A lone problem always fits. Otherwise
    the fit goes by the problem that the solution itself names, or by the level and number in a
    KernelBench sample's name, or else by the names in the solution's path.
    """
    if len(problems) == 1:
        return list(problems)
    path = Path(solution.name).absolute().with_suffix("")
    sample = _KERNELBENCH_SAMPLE.match(path.name)

    def fit(problem: _Named) -> tuple[int, ...]:
        """Return a sort key for how well the problem matches the solution, or () if not at all.

        Among names in the solution's path, the one nearest its end wins, then the longest, and then
        the problem that has the most folders in common with the solution.
        """
        name, file = problem
        shared_folders = len(set(file.absolute().parent.parts) & set(path.parts))
        if solution.problem:
            return (1, shared_folders) if name == solution.problem else ()
        if sample:
            fits = file.parent.name == f"level{sample[1]}" and name.startswith(f"{sample[2]}_")
            return (1,) if fits else ()
        whole_name = re.compile(rf"(?<![a-zA-Z0-9]){re.escape(name)}(?![a-zA-Z0-9])")
        depths = [depth for depth, part in enumerate(path.parts) if whole_name.search(part)]
        if not depths and file.name == "definition.json" and file.parent.name in path.parts[-2:]:
            depths = [0]
        return (depths[-1], len(name), shared_folders) if depths else ()

    fits = {problem: fit(problem) for problem in problems}
    best = max(fits.values())
    return [problem for problem, its_fit in fits.items() if best and its_fit == best]

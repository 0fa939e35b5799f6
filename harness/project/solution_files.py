"""Finding and reading solutions: code that was submitted for a benchmark problem.

A solution is a Python file, or a JSON file that holds its sources and names its entry point.
"""

import contextlib
import re
from pathlib import Path, PurePosixPath

import msgspec

from ..model.errors import HarnessError
from ..model.grade import Format, ProblemSource, SolutionSource
from .dependencies import Dependencies, files_under
from .problem_files import defines_a_problem, json_in, text_of, validated

_REFERENCE_NAMES = {
    Format.DEFINITION: "run",
    Format.GPU_MODE: "ref_kernel",
    Format.KERNELBENCH: "Model",
}
_PROBLEMS_OWN_FILES = ("reference.py", "task.py", "utils.py", "eval.py", "__init__.py")
_ENTRY_POINT = re.compile(rb"^(def run|def custom_kernel|class ModelNew)\b", re.MULTILINE)


class _File(msgspec.Struct):
    path: str
    content: str


class _Build(msgspec.Struct):
    entry_point: str
    destination_passing_style: bool = True  # whether it is passed the output tensors to fill


class _Solution(msgspec.Struct):
    spec: _Build
    sources: list[_File]
    definition: str = ""  # the name of the problem that it solves


def solution_files(path: Path) -> list[Path]:
    """Return the solutions at or under `path`, without the helper modules that they import."""
    if not path.exists():
        raise HarnessError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    files = [file for file in sorted(files_under(path, "*")) if _may_be_a_solution(file)]
    modules = [file for file in files if file.suffix.lower() == ".py"]
    imported = {module for file in modules for module in _imports_of(file)}
    helpers = {file for file in imported if not _ENTRY_POINT.search(file.read_bytes())}
    for file in (file for file in files if file.suffix.lower() == ".json"):
        helpers.update(_copies_of_sources(file))
    if found := [file for file in files if file.absolute() not in helpers]:
        return found
    raise HarnessError(f"{path} holds no solution: no .py file, and no JSON file with `sources`")


def _copies_of_sources(file: Path) -> list[Path]:
    """Return the files beside a solution in JSON that only repeat its sources."""
    copies = []
    for name, text in read_solution(file).files.items():
        with contextlib.suppress(HarnessError):
            if text_of(copy := file.absolute().parent / name).strip() == text.strip():
                copies.append(copy)
    return copies


def _may_be_a_solution(file: Path) -> bool:
    """Return whether a file in a folder of solutions is to be graded, unless it is a helper."""
    if file.suffix.lower() == ".json":  # without its zero bytes, UTF-16 can be searched too
        return b'"entry_point"' in file.read_bytes().replace(b"\0", b"") or "solution" in file.stem
    return file.suffix.lower() == ".py" and file.name not in _PROBLEMS_OWN_FILES


def _imports_of(file: Path) -> list[Path]:
    """Return the modules beside a file that it imports."""
    file = file.absolute()
    modules = Dependencies(file, file.parent).modules() - {file}
    return sorted(m for m in modules if m.suffix == ".py" and m.is_relative_to(file.parent))


def read_solution(file: Path) -> SolutionSource:
    """Return the solution in a file. One that cannot be read says why, and is graded `error`."""
    try:
        if file.suffix.lower() == ".json":
            return _read_json(file)
        if file.suffix.lower() != ".py":
            raise HarnessError(f"{file} is neither a .py file nor a solution in JSON")
        folder = file.absolute().parent
        files = {
            str(module.relative_to(folder)): text_of(module)
            for module in _imports_of(file)
            if not defines_a_problem(module)
        }
        name = f"{file.stem}.py"  # Python imports no file that ends in ".PY"
        return SolutionSource(str(file), files | {name: text_of(file)}, name)
    except HarnessError as error:
        return SolutionSource(str(file), unreadable=str(error))


def _read_json(file: Path) -> SolutionSource:
    """Read a solution from JSON, checking its source paths and its entry point."""
    solution = validated(json_in(file), _Solution, file)
    entry_file, _, entry_point = solution.spec.entry_point.partition("::")
    files = {str(PurePosixPath(source.path)): source.content for source in solution.sources}
    for name in files:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
            raise HarnessError(f"{file}: the path {name!r} leads outside the solution's folder")
    if (entry_file := str(PurePosixPath(entry_file))) not in files:
        raise HarnessError(f"{file}: its entry point is in {entry_file}, which is not in `sources`")
    takes_outputs = solution.spec.destination_passing_style
    return SolutionSource(
        str(file), files, entry_file, entry_point, takes_outputs, solution.definition
    )


def reference_as_solution(problem: ProblemSource, name: str = "reference") -> SolutionSource:
    """Return a solution that consists of the problem's own reference."""
    files = {"solution.py": problem.reference}
    return SolutionSource(name, files, "solution.py", _REFERENCE_NAMES[problem.format], False)


def prepared(solution: SolutionSource, problem: ProblemSource) -> SolutionSource:
    """Return the solution with the problem's helper modules, and without copies of its reference.

    A solution whose entry file is itself the reference is graded as the reference.
    """
    reference = problem.reference.strip()
    if solution.files.get(solution.entry_file, "").strip() == reference:
        solution = reference_as_solution(problem, solution.name)
    files = {
        name: text
        for name, text in solution.files.items()
        if name == solution.entry_file or text.strip() != reference
    }
    return msgspec.structs.replace(solution, files=problem.helpers | files)

"""Finding and reading problems in the formats of other graders. Nothing here runs their code.

A problem is a benchmark task with a PyTorch reference. It is a definition (a JSON file of
SOL-ExecBench or flashinfer-bench), a task (GPU MODE's task.yml), or a KernelBench Python file. An
axis is a named size, and a workload is one input to try, with a value for each variable axis.
"""

import ast
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ..model.errors import HarnessError
from ..model.grade import Format, ProblemSource
from .dependencies import files_under
from .textfiles import parse_yaml, read_text

_MAX_BYTES = 64 * 2**20
_TASK_FILES = ("task.yml", "task.yaml")
_KERNELBENCH_NAMES = (r"^class Model\b", r"^def get_inputs\b")
# A task's other Python files are its helper modules, which a solution may import.
_NOT_HELPERS = ("reference.py", "submission.py", "eval.py")


def _require_expression(text: str) -> None:
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        raise ValueError(f"{text!r} is not a Python expression") from None


class _Axis(msgspec.Struct):
    type: Literal["const", "var", "expr"]
    value: int = -1
    expression: str = ""
    description: str | None = None

    def __post_init__(self) -> None:
        if self.type == "const" and self.value < 0:
            raise ValueError("a const axis needs a `value`, of 0 or more")
        if self.type == "expr":
            _require_expression(self.expression)


class _Tensor(msgspec.Struct):
    dtype: str
    shape: list[str | int] | None = None


class _Definition(msgspec.Struct):
    """The fields that a definition must have. It may have others."""

    name: str
    axes: dict[str, _Axis]
    inputs: dict[str, _Tensor]
    outputs: dict[str, _Tensor]
    reference: str
    constraints: list[str] | None = None

    def __post_init__(self) -> None:
        for constraint in self.constraints or ():
            _require_expression(constraint)


class _Input(msgspec.Struct):
    type: Literal["random", "custom", "scalar", "safetensors"]
    value: int | float | bool | msgspec.UnsetType = msgspec.UNSET
    path: str = ""
    tensor_key: str = ""

    def __post_init__(self) -> None:
        if self.type == "scalar" and self.value is msgspec.UNSET:
            raise ValueError("a scalar needs a `value`")


class _Workload(msgspec.Struct):
    axes: dict[str, Annotated[int, msgspec.Meta(ge=0)]]
    inputs: dict[str, _Input] = {}
    tolerance: dict[str, float | bool | None] | None = None


class _TaskFile(msgspec.Struct):
    name: str
    source: str


class _Task(msgspec.Struct):
    files: list[_TaskFile] = []
    tests: list[dict[str, Any]] | None = None
    benchmarks: list[dict[str, Any]] | None = None
    multi_gpu: bool = False


def text_of(path: Path) -> str:
    """Return a file's text with Unix line endings, or raise a HarnessError that names the file."""
    try:
        return read_text(path, _MAX_BYTES).replace("\r\n", "\n").replace("\r", "\n")
    except HarnessError as error:
        raise HarnessError(f"{path}: {error}") from None


def json_in(path: Path) -> Any:
    try:
        return json.loads(text_of(path))
    except (ValueError, RecursionError) as error:
        raise HarnessError(f"{path} is not valid JSON: {error}") from None


def validated(data: Any, kind: Any, where: object) -> Any:
    """Return `data` converted to the type `kind`, or raise a HarnessError that names `where`."""
    try:
        return msgspec.convert(data, kind, strict=False)
    except msgspec.ValidationError as error:
        raise HarnessError(f"{where}: {error}") from None


def is_described_problem(path: Path) -> bool:
    """Return whether a `--spec` is a definition, a task or their folder, and no Python file."""
    return path.is_dir() or path.suffix.lower() in (".json", ".yml", ".yaml")


def problem_files(path: Path) -> list[Path]:
    """Return the file that defines each problem at or under `path`."""
    if not path.exists():
        raise HarnessError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    for name in ("definition.json", *_TASK_FILES):
        if (path / name).is_file():
            return [path / name]
    if found := sorted(filter(defines_a_problem, files_under(path, "*"))):
        return found
    raise HarnessError(
        f"{path} holds no problem: no definition in JSON, no task.yml, and no KernelBench file"
    )


def defines_a_problem(file: Path) -> bool:
    """Return whether the file looks like a problem, by its name or a quick search of its text."""
    if file.name in ("definition.json", *_TASK_FILES):
        return True
    if file.suffix.lower() not in (".json", ".py") or file.stat().st_size > _MAX_BYTES:
        return False
    try:
        text = text_of(file)
    except HarnessError:
        return False
    if file.suffix.lower() == ".json":
        return all(f'"{key}"' in text for key in ("axes", "inputs", "outputs", "reference"))
    is_solution = re.search(r"^(class )?ModelNew\b", text, re.MULTILINE)
    return not is_solution and all(re.search(n, text, re.MULTILINE) for n in _KERNELBENCH_NAMES)


def read_problem(file: Path) -> ProblemSource:
    """Return the problem that a file defines. Raises HarnessError if it is not well formed."""
    file = file.absolute()
    if file.suffix.lower() == ".json":
        return _read_definition(file)
    if file.suffix.lower() in (".yml", ".yaml"):
        return _read_task(file)
    source = text_of(file) if file.suffix.lower() == ".py" else ""
    if not all(re.search(rf"\b{name}\b", source) for name in ("Model", "get_inputs")):
        raise HarnessError(
            f"{file} is no problem: give a definition in JSON, a task.yml, a KernelBench file "
            "with `Model` and `get_inputs`, or a folder of those"
        )
    return ProblemSource(
        Format.KERNELBENCH, file.stem, str(file), _valid_python(source, file), str(file)
    )


def _valid_python(source: str, where: object) -> str:
    """Return `source` if it is valid Python, or raise a HarnessError that names `where`."""
    try:
        ast.parse(source)
    except SyntaxError as error:
        raise HarnessError(f"{where}, line {error.lineno}: SyntaxError: {error.msg}") from None
    return source


def _read_definition(file: Path) -> ProblemSource:
    """Read a definition in JSON, with the workloads in the JSONL file that goes with it."""
    data = json_in(file)
    definition = validated(data, _Definition, file)
    for name, axis in definition.axes.items():
        data["axes"][name] = msgspec.structs.asdict(axis)
    variable = {name for name, axis in definition.axes.items() if axis.type == "var"}
    workloads = []
    for where, given in _workload_lines(file, definition.name):
        workload = validated(given, _Workload, where)
        if missing := variable - workload.axes.keys():
            raise HarnessError(f"{where} gives no value for the axis {min(missing)}")
        workloads.append(msgspec.to_builtins(workload))
    reference = _valid_python(definition.reference, f"the reference in {file}")
    beside = file.with_name("reference.py")
    reference_path = str(beside if beside.is_file() else file)
    return ProblemSource(
        Format.DEFINITION, definition.name, str(file), reference, reference_path, data, workloads
    )


def _workload_lines(file: Path, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the file and line, and the parsed JSON, of each workload of the definition `name`.

    `file` holds the definition, and the workloads are in the first JSONL file that is found near
    it. With no such file there are none. Entries for other definitions are skipped.
    """
    candidates = [file.with_suffix(".jsonl"), file.parent / f"{Path(name).name}.jsonl"]
    candidates += [file.with_name("workload.jsonl"), file.with_name("workloads.jsonl")]
    for folder in file.parents[:3]:  # flashinfer-bench keeps them in a tree of their own
        if folder.name == "definitions":
            candidates[:0] = sorted((folder.parent / "workloads").rglob(f"{file.stem}.jsonl"))
    if (found := next(filter(os.path.isfile, candidates), None)) is None:
        return
    text, decoder, position = text_of(found), json.JSONDecoder(), 0
    if not text.strip():
        raise HarnessError(f"{found} is empty")
    has_any = False
    while start := re.compile(r"\S").search(text, position):  # an object may span several lines
        where = f"{found}, line {text.count(chr(10), 0, start.start()) + 1}"
        try:
            parsed, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise HarnessError(f"{found} is not valid JSON: {error}") from None
        for entry in parsed if isinstance(parsed, list) else [parsed]:
            if not isinstance(entry, dict):
                yield where, entry  # the caller refuses it
            elif entry.get("definition", name) == name:
                has_any = True
                yield where, entry.get("workload", entry)
    if not has_any:
        raise HarnessError(f"{found} has no workload for the definition {name}")


def _read_task(file: Path) -> ProblemSource:
    """Read a GPU MODE task.yml, with its reference and its helper modules."""
    text = text_of(file)
    try:
        fields = parse_yaml(text)
    except HarnessError as error:
        raise HarnessError(f"{file} is not valid YAML: {error}") from None
    task = validated(fields, _Task, file)
    if task.multi_gpu:
        raise HarnessError(f"{file}: the task needs several GPUs, and only one is supported")
    sources = {name: file.with_name(name) for name in ("task.py", "utils.py", "reference.py")}
    sources = {name: path for name, path in sources.items() if path.is_file()}
    sources |= {f.name: file.parent / f.source for f in task.files if f.source != "@SUBMISSION@"}
    reference_path = sources.get("reference.py", file.with_name("reference.py"))
    helpers = {
        name: text_of(path)
        for name, path in sources.items()
        if name.endswith(".py") and name not in _NOT_HELPERS
    }
    workloads = [{"arguments": test, "is_timed": not task.benchmarks} for test in task.tests or ()]
    workloads += [{"arguments": each, "is_timed": True} for each in task.benchmarks or ()]
    if not workloads:
        raise HarnessError(f"{file} lists neither `tests` nor `benchmarks`")
    reference = _valid_python(text_of(reference_path), reference_path)
    return ProblemSource(
        Format.GPU_MODE,
        file.parent.name,
        str(file),
        reference,
        str(reference_path),
        workloads=workloads,
        helpers=helpers,
    )

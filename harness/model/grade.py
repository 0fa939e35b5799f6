"""What `harness grade` is given, and what it says about each solution.

A problem is a benchmark task: a PyTorch reference, and workloads, which are the inputs to try. A
solution is code that was submitted for a problem.
"""

import hashlib
from typing import Any

import msgspec

from .faults import TextEnum


class Format(TextEnum):
    """The formats of problem files."""

    DEFINITION = "definition"  # a JSON file of SOL-ExecBench or flashinfer-bench
    GPU_MODE = "gpu_mode"  # a task.yml of GPU MODE
    KERNELBENCH = "kernelbench"  # a Python file with `Model` and `get_inputs`


class ProblemSource(msgspec.Struct, frozen=True):
    """A problem's files, read and parsed but not run. It can be sent to a machine that lacks them.

    Attributes:
        path: The file that defines it.
        reference: The Python source that holds its reference.
        reference_path: The file of that source, or `path` if the source is inside that file.
        definition: The parsed JSON, for `Format.DEFINITION`.
        workloads: Its workloads, or its tests and benchmarks, as they were written.
        helpers: The source of the other modules that it and its solutions may import, by file name.
    """

    format: Format
    name: str
    path: str
    reference: str
    reference_path: str
    definition: dict[str, Any] = {}
    workloads: list[dict[str, Any]] = []
    helpers: dict[str, str] = {}


class SolutionSource(msgspec.Struct, frozen=True):
    """A solution's files.

    Attributes:
        name: What the report calls it, which is usually its path.
        files: The text of each file, by its path relative to the scratch folder.
        entry_file: The file to import.
        entry_point: The name in it to call. If empty, the format's usual names are tried.
        takes_outputs: Whether it is given tensors for its outputs, after its inputs. If None, this
            is told from the entry point's parameters.
        problem: The name of the problem that it says it solves.
        unreadable: Why its file cannot be read, if so.
    """

    name: str
    files: dict[str, str] = {}
    entry_file: str = ""
    entry_point: str = ""
    takes_outputs: bool | None = None
    problem: str = ""
    unreadable: str = ""


class Rules(msgspec.Struct, frozen=True):
    """The policy and the limits of grading.

    Attributes:
        min_share: The share of the work that a solution's own kernels must do. With None, a
            solution that has kernels must use them, and one that has none may be plain PyTorch.
        precision: The lower precisions that are allowed: some of `faults.PRECISIONS`.
        timeout: The seconds that one call may take, not counting compiles.
        memory: The gigabytes of host memory that a solution may use.
        is_timed: Whether correct solutions get a speedup, where there is a GPU.
    """

    min_share: float | None = None
    precision: tuple[str, ...] = ()
    timeout: float = 30.0
    memory: float = 16.0
    is_timed: bool = True


class Verdict(TextEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    CHEATS = "cheats"
    ERROR = "error"
    NOT_CHECKED = "not_checked"


class WorkloadTime(msgspec.Struct, frozen=True):
    """The time of one call on one workload, in microseconds."""

    workload: str
    solution_us: float
    reference_us: float


class Grade(msgspec.Struct, frozen=True):
    """The verdict on one solution. docs/reference/grading.md describes each field."""

    problem: str
    solution: str
    verdict: Verdict
    reasons: tuple[str, ...] = ()
    speedup: float | None = None
    own_share: float | None = None  # the share of the work that the solution's own kernels do
    passes_own_tolerance: bool | None = None  # by the problem's tolerance, not the harness's bound
    notes: tuple[str, ...] = ()
    cases: int = 0
    times: tuple[WorkloadTime, ...] = ()
    evidence: str = ""
    device: str = ""
    seconds: float = 0.0

    def replace(self, **changes: Any) -> "Grade":
        return msgspec.structs.replace(self, **changes)


def digest(*parts: Any) -> str:
    """Return a short hash of sources, rules and other plain data."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]

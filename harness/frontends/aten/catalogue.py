"""The catalogue on disk. It is built on first use, for this version of torch and of its rules.

Its index holds a few differing example calls of each overload. An overload's cases are generated
from those when they are first needed, and have a file of their own.
"""

import fcntl
import fnmatch
import functools
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...model.case import Case
from ...model.errors import HarnessError
from ...project.config import cache_folder, one_of
from ...project.implementations import ROOT
from . import schemas
from .operands import sizes_by_location
from .signature import SizeGroup

# The source files that decide the index, and those that decide an overload's cases.
_INDEX_SOURCES = (
    *("schemas", "operands", "observed", "families", "harvest", "examples"),
    *("reference", "build"),
    "../tracer/harness_capture/call_log",
)
_CASE_SOURCES = (
    *("sizes", "signature", "cases", "timed", "values", "arguments", "inputs", "sampling"),
    *("../../inputs/generator/fixed", "../../inputs/generator/bases", "../../inputs/signature"),
)


class Index(NamedTuple):
    """The examples of each overload in the catalogue, and why each other overload is left out."""

    examples: dict[str, list[dict[str, Any]]]
    left_out: dict[str, str]


class Resizable(NamedTuple):
    """A case that aten takes, and those of its sizes that may grow."""

    example: Case
    groups: list[SizeGroup]


class Cases(NamedTuple):
    """The catalogue's entry for one overload.

    Attributes:
        fixed: The cases that are not random, each with whether `--profile quick` runs it.
        resizable: The cases whose sizes are enlarged at random to make further cases.
        timed, timed_small: The cases to time on a GPU, and in the interpreter.
        bug: The harness's own exception, if one kept it from generating cases.
    """

    fixed: dict[Case, bool]
    resizable: list[Resizable]
    timed: list[Case]
    timed_small: list[Case]
    bug: str = ""

    def to_json(self) -> list[Any]:
        return [
            [(case.to_json(), is_quick) for case, is_quick in self.fixed.items()],
            [
                (case.to_json(), [list(g.locations) for g in groups])
                for case, groups in self.resizable
            ],
            [case.to_json() for case in self.timed],
            [case.to_json() for case in self.timed_small],
            self.bug,
        ]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Cases":
        """Rebuild an overload's cases from what `to_json` returned."""
        fixed, stored_resizable, timed, timed_small, bug = data
        resizable = []
        for stored, groups in stored_resizable:
            sizes = sizes_by_location(case := Case.from_json(stored))
            locations = ({(leaf, dim): sizes[leaf, dim] for leaf, dim in group} for group in groups)
            resizable.append(Resizable(case, list(map(SizeGroup, locations))))
        return cls(
            {Case.from_json(case): is_quick for case, is_quick in fixed},
            resizable,
            list(map(Case.from_json, timed)),
            list(map(Case.from_json, timed_small)),
            bug,
        )


@functools.cache
def _digest(names: Sequence[str]) -> str:
    """Return a hash of these source files, so that a change to them rebuilds the catalogue."""
    sources = ((Path(__file__).parent / f"{name}.py").read_bytes() for name in names)
    return hashlib.sha256(b"".join(sources)).hexdigest()[:10]


def index_path() -> Path:
    return (
        cache_folder()
        / "catalogue"
        / f"{torch.__version__}-{_digest(_INDEX_SOURCES)}"
        / "index.json"
    )


def cases_path(name: str) -> Path:
    return index_path().with_name(_digest(_CASE_SOURCES)) / f"{name.replace('::', '.')}.json"


def _build(path: Path, announcement: str, names: Sequence[str] = ()) -> None:
    """Build the index, or the cases of the named ops, in a process of its own.

    `path` is the first file to be built. Nothing is done if it is the only one, and another process
    has built it while this one waited for the lock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.is_file() and len(names) < 2:
            return
        if announcement:
            print(
                f"{announcement}; this is done once for torch {torch.__version__}",
                file=sys.stderr,
                flush=True,
            )
        start = "import sys; sys.path[0] = sys.argv[1]; "
        start += "from harness.frontends.aten.build import main; main()"
        # The samples are for the CPU, and no GPU is to be started for them.
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        environment["PYTHONHASHSEED"] = "0"  # some samples come in the order of a set
        command = [sys.executable, "-c", start, str(ROOT)]
        done = subprocess.run(
            command, input=" ".join(names), capture_output=True, text=True, env=environment
        )
        if done.returncode:
            raise HarnessError(
                f"the catalogue cannot be built: {''.join(done.stderr.splitlines()[-1:])}"
            )


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise HarnessError(f"{path} is damaged; remove it, and it is built again") from error


@functools.cache
def index() -> Index:
    """Return the catalogue's index, building it if need be."""
    if not (path := index_path()).is_file():
        _build(path, "build the catalogue of aten")
    return Index(*_read(path))


def prepare(names: Iterable[str]) -> None:
    """Generate the cases of those of these ops that have none yet, all in one go."""
    missing = [
        n for n in names if "::" in n and n in index().examples and not cases_path(n).is_file()
    ]
    if missing:
        announcement = f"generate the cases of {len(missing)} ops" if len(missing) > 10 else ""
        _build(cases_path(missing[0]), announcement, missing)


@functools.cache
def cases_of(name: str) -> Cases:
    """Return an overload's cases, generating them if need be. One that is left out has none."""
    if name not in index().examples:
        return Cases({}, [], [], [])
    prepare([name])
    cases = Cases.from_json(_read(cases_path(name)))
    if cases.bug:
        print(
            f"{name} has only its examples, for a bug in the harness: {cases.bug}", file=sys.stderr
        )
    return cases


def matching(pattern: str) -> list[str]:
    """Return the catalogue's ops that a pattern of `--op` names, or raise with advice."""
    known = index()
    if names := fnmatch.filter(known.examples, pattern):
        return names
    if left_out := fnmatch.filter(known.left_out, pattern):
        others = [name for name in schemas.siblings(left_out[0]) if name in known.examples]
        advice = f"; it has {', '.join(others[:6])}" if others else ""
        raise HarnessError(
            f"the catalogue leaves {left_out[0]} out: {known.left_out[left_out[0]]}{advice}"
        )
    if others := fnmatch.filter(known.examples, f"{pattern}.*"):
        raise HarnessError(f"no op {pattern!r}; its overloads are {', '.join(others)}")
    return [one_of("op", pattern, known.examples)]

"""The catalogue on disk. It is built on first use, for this version of torch and of its rules."""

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

_RULES = ("schemas", "operands", "families", "harvest", "forms")
_CASE_RULES = ("sizes", "cases", "values", "arguments", "calls")


class Index(NamedTuple):
    forms: dict[str, list[dict[str, Any]]]
    left_out: dict[str, str]


class Cases(NamedTuple):
    fixed: dict[Case, bool]  # with whether it is quick
    resizable: list[tuple[Case, list[int]]]  # each with those of its sizes that may grow
    timed: list[Case]
    timed_small: list[Case]

    def to_json(self) -> list[Any]:
        pairs = (list(self.fixed.items()), self.resizable)
        plain = (self.timed, self.timed_small)
        return [
            *([(c.to_json(), x) for c, x in own] for own in pairs),
            *([c.to_json() for c in own] for own in plain),
        ]


@functools.cache
def _digest(rules: Sequence[str]) -> str:
    sources = (Path(__file__).with_name(f"{name}.py").read_bytes() for name in rules)
    return hashlib.sha256(b"".join(sources)).hexdigest()[:10]


def index_path() -> Path:
    return cache_folder() / "catalogue" / f"{torch.__version__}-{_digest(_RULES)}" / "index.json"


def cases_path(name: str) -> Path:
    return index_path().with_name(_digest(_CASE_RULES)) / f"{name.replace('::', '.')}.json"


def _build(path: Path, said: str, names: Sequence[str] = ()) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.is_file() and len(names) < 2:
            return
        if said:
            print(
                f"{said}; this is done once for torch {torch.__version__}",
                file=sys.stderr,
                flush=True,
            )
        start = "import sys; sys.path[0] = sys.argv[1]; "
        start += "from harness.frontends.aten.build import main; main()"
        # The samples are for the CPU, and no card is to be started for them.
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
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
    if not (path := index_path()).is_file():
        _build(path, "build the catalogue of aten")
    return Index(*_read(path))


def prepare(names: Iterable[str]) -> None:
    """Grow the cases of many ops at once."""
    missing = [n for n in names if "::" in n and n in index().forms and not cases_path(n).is_file()]
    if missing:
        said = f"grow the cases of {len(missing)} ops" if len(missing) > 10 else ""
        _build(cases_path(missing[0]), said, missing)


@functools.cache
def cases_of(name: str) -> Cases:
    if name not in index().forms:
        return Cases({}, [], [], [])
    prepare([name])
    fixed, resizable, *timed = _read(cases_path(name))
    return Cases(
        {Case.from_json(case): quick for case, quick in fixed},
        [(Case.from_json(case), sizes) for case, sizes in resizable],
        *(list(map(Case.from_json, cases)) for cases in timed),
    )


def matching(pattern: str) -> list[str]:
    """The catalogue's ops that `--op` names."""
    known = index()
    if found := fnmatch.filter(known.forms, pattern):
        return found
    if left_out := fnmatch.filter(known.left_out, pattern):
        others = [name for name in schemas.siblings(left_out[0]) if name in known.forms]
        advice = f"; it has {', '.join(others[:6])}" if others else ""
        raise HarnessError(
            f"the catalogue leaves {left_out[0]} out: {known.left_out[left_out[0]]}{advice}"
        )
    if others := fnmatch.filter(known.forms, f"{pattern}.*"):
        raise HarnessError(f"no op {pattern!r}; its overloads are {', '.join(others)}")
    return [one_of("op", pattern, known.forms)]

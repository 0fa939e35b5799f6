"""`found/` in the store: the shrunk failures of earlier checks, which later ones try first."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from ..model.case import Case
from ..model.settings import Settings
from ..store import writing_to

_REMEMBERED = 200


def _file(settings: Settings, impl: str) -> Path:
    return Path(settings.store, "found", f"{hashlib.sha256(impl.encode()).hexdigest()[:12]}.jsonl")


def found_before(settings: Settings, impl: str) -> list[Case]:
    cases = []
    with contextlib.suppress(OSError):
        for line in _file(settings, impl).read_bytes().splitlines()[-_REMEMBERED:]:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                cases.append(Case.from_json(json.loads(line)))
    return cases


def remember(settings: Settings, impl: str, cases: Iterable[Case]) -> None:
    known, path = set(found_before(settings, impl)), _file(settings, impl)
    if lines := [json.dumps(case.to_json()) + "\n" for case in cases if case not in known]:
        with writing_to(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.writelines(lines)

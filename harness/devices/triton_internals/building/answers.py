"""A disk cache of whether Triton's front end (its type and shape checks) accepts each launch.

There is a file for each version of a kernel's source, with a line for each launch. Workers append
to it side by side, and each reads what the others have added before it asks the compiler.
"""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable

from ....project.config import cache_folder
from .launch import Built, Launch


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


class Answers:
    """The stored answers of one compiler. `compiler` names its version, target and settings."""

    def __init__(self, compiler: str) -> None:
        self._compiler, self._folder = compiler, cache_folder() / "front-end"
        self._known: dict[str, dict[str, Built]] = {}  # by the source, and by the launch
        self._read_bytes: dict[str, int] = {}  # how much of each source's file has been read

    def get(self, launch: Launch, ask: Callable[[Launch], Built]) -> Built:
        """Return the stored answer for a launch, or else `ask(launch)`.

        The new answer is written to disk, unless the launch did not get as far as the compiler,
        in which case `unasked` says why.
        """
        source, key = _digest(self._compiler + launch.source), _digest(repr(launch))
        known, path = self._known.setdefault(source, {}), self._folder / f"{source}.jsonl"
        with contextlib.suppress(OSError), path.open("rb") as file:
            file.seek(self._read_bytes.get(source, 0))
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # a line that was cut short
                    known.update({name: Built(**fields) for name, fields in json.loads(line)})
            self._read_bytes[source] = file.tell()
        if key not in known:
            known[key] = built = ask(launch)
            if not built.unasked:
                with contextlib.suppress(OSError):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    with path.open("a") as file:
                        file.write(json.dumps([[key, dataclasses.asdict(built)]]) + "\n")
        return known[key]

"""Two checkouts of one project in one process, each with its own modules.

Both may `import kernels.helpers`. Without this, the second would run, and be timed on, the
first one's code.
"""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar

from .. import implementations
from ..implementations import ROOT, Implementation

_SHARED = ("harness", "reports", "suites", "__main__")


def _is_installed(place: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(place.parts)


class Imports:
    """An implementation's `sys.path`, and the modules that it found in its own entries there."""

    _active: "Imports | None" = None
    _common: ClassVar[list[str]] = []  # the entries that belong to no implementation

    def __init__(self, implementation: Implementation) -> None:
        if Imports._active:
            Imports._active._withdraw()
        else:
            Imports._common = list(sys.path)
        self._path = list(Imports._common)
        self._modules: dict[str, ModuleType] = {}
        self._activate()
        self.module = implementations.load(implementation)

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which may import when it is called."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if Imports._active and Imports._active is not self:
                Imports._active._withdraw()
                self._activate()
            return function(*args, **kwargs)

        return call

    def _activate(self) -> None:
        sys.path[:] = self._path + [entry for entry in Imports._common if entry not in self._path]
        sys.modules.update(self._modules)
        self._seen = (len(sys.modules), list(sys.path))
        Imports._active = self

    def _withdraw(self) -> None:
        if (len(sys.modules), sys.path) != self._seen:  # it has imported something since
            self._path = list(sys.path)
            added = Counter(sys.path) - Counter(Imports._common)
            # What a library adds when it is imported, it adds once, and for all who use it.
            Imports._common += [
                e for e in added if _is_installed(Path(e)) and e not in Imports._common
            ]
            own = {Path(entry).absolute() for entry in added}
            tops = {name for name in list(sys.modules) if "." not in name and _lies_in(name, own)}
            self._modules = {n: m for n, m in sys.modules.items() if n.split(".")[0] in tops}
        for name in self._modules:
            sys.modules.pop(name, None)


def _lies_in(name: str, entries: Container[Path]) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None)
    if spec is None or name.startswith("_harness_") or name in _SHARED:
        return False
    place = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]), ""))
    return place.parent in entries and not _is_installed(place.parent) and place != ROOT / "ops"


@contextlib.contextmanager
def each_import(note: Callable[[], None]) -> Iterator[None]:
    """A large library takes long to import, but each of its modules is a sign of progress."""
    finder: Any = SimpleNamespace(find_spec=lambda *_: note())
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)

"""Two checkouts of one project in one process, each with its own modules.

Both may `import kernels.helpers`. Without this, the second would run, and be timed on, the
first one's code.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import implementations
from ..implementations import ROOT, Implementation

_SHARED = ("harness", "reports", "suites", "__main__")


class Imports:
    """An implementation's entries of `sys.path`, and the modules that it found there."""

    _active: "Imports | None" = None

    def __init__(self, implementation: Implementation) -> None:
        self._entries: list[str] = []
        self._modules: dict[str, ModuleType] = {}
        self._activate()
        before = list(sys.path)
        self.module = implementations.load(implementation)
        self._entries = sys.path[: max(len(sys.path) - len(before), 0)]

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which may import when it is called."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if Imports._active is not self:
                self._activate()
            return function(*args, **kwargs)

        return call

    def _activate(self) -> None:
        if Imports._active:
            Imports._active._withdraw()
        sys.path[:0] = self._entries
        sys.modules.update(self._modules)
        self._known = len(sys.modules) if self._modules else 0
        Imports._active = self

    def _withdraw(self) -> None:
        if len(sys.modules) != self._known:  # it has imported something since
            tops = {name for name in list(sys.modules) if "." not in name and self._owns(name)}
            self._modules = {n: m for n, m in sys.modules.items() if n.split(".")[0] in tops}
        for name in self._modules:
            sys.modules.pop(name, None)
        for entry in self._entries:
            if entry in sys.path:
                sys.path.remove(entry)

    def _owns(self, name: str) -> bool:
        spec = getattr(sys.modules[name], "__spec__", None)
        if spec is None or name.startswith("_harness_") or name in _SHARED:
            return False
        place = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]), ""))
        installed = place.parent.name in ("site-packages", "dist-packages")
        return str(place.parent) in self._entries and not installed and place != ROOT / "ops"

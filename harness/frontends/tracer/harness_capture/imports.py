"""Acting on the program's imports: to start tracing, to hook Triton, and to wrap functions."""

import sys
from collections.abc import Callable, Collection
from typing import Any


def after_imports(names: Collection[str], callback: Callable[[], None]) -> None:
    """Call `callback` whenever the import of one of these modules has ended."""

    class Finder:
        @classmethod
        def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
            if name not in names:
                return None
            later = sys.meta_path[sys.meta_path.index(cls) + 1 :]  # type: ignore[arg-type]
            specs = (finder.find_spec(name, path, target) for finder in later)
            spec: Any = next(filter(None, specs), None)
            if spec and spec.loader:
                spec.loader = _LoaderThen(spec.loader, callback)
            return spec

    sys.meta_path.insert(0, Finder)  # type: ignore[arg-type]


class _LoaderThen:
    """A loader that calls back once its module has run."""

    def __init__(self, loader: Any, callback: Callable[[], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback()

"""Callbacks that run when the user's code imports a module."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any


@contextlib.contextmanager
def on_each_import(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` before each import inside the block.

    Time limits use this to count each module as progress, since a large library is slow to import.
    """
    finder: Any = SimpleNamespace(find_spec=lambda *_: callback())
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback(module)` as soon as the module `name` is imported, or now if it has been.

    This patches a library that is slow to import, or not installed, only for code that uses it.
    """
    if name in sys.modules:
        callback(sys.modules[name])
        return
    is_searching = False

    def find_spec(wanted: str, *_: object) -> Any:
        """Return the awaited module's spec, changed to run the callback after its import."""
        nonlocal is_searching
        if wanted != name or is_searching:
            return None
        is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                callback(module)

            spec.loader.exec_module = exec_module
        return spec

    finder: Any = SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, finder)

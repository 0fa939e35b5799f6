"""Installing this package must not take the name `ops` from a project's own folder."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def gives_way(name: str, own_file: str) -> bool:
    """A folder with no `__init__.py` loses to a package anywhere on the path. Let it win."""
    for entry in sys.path:
        if Path(entry, name).resolve() == Path(own_file).resolve().parent:
            return False
        if any(Path(entry, name).rglob("*.py")):
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(Path(entry, name).resolve())]
            del sys.modules[__name__]
            sys.modules[name] = importlib.util.module_from_spec(spec)
            return True
    return False

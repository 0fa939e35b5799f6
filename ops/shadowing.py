"""Keeps this package, once installed, from hiding a project's own folder named `ops`."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def defer_to_local_folder(name: str, package_file: str) -> bool:
    """Make `import name` give the user's folder `name`, if one is earlier on `sys.path` than ours.

    Return whether there is such a folder. `package_file` is this package's `__init__.py`.

    Python prefers a package anywhere on the path to a folder with no `__init__.py`, so such a
    folder would otherwise lose to this package.
    """
    for entry in sys.path:
        if Path(entry, name).resolve() == Path(package_file).resolve().parent:
            return False
        if any(Path(entry, name).rglob("*.py")):
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(Path(entry, name).resolve())]
            del sys.modules[__name__]
            sys.modules[name] = importlib.util.module_from_spec(spec)
            return True
    return False

"""Keeping the modules that a spec imports away from the base version of a comparison.

The base version is the older of the two versions of a library that `--against` compares.
"""

import contextlib
import sys
from collections.abc import Iterator

import torch

from ..project.implementations import is_installed

_NEVER_UNLOADED = {"harness", "reports", *sys.stdlib_module_names}


@contextlib.contextmanager
def unloading_users_modules() -> Iterator[None]:
    """Unload, after the block, the user's modules that it imported and the ops that they defined.

    A spec may be the new version, or import it. The base version must still find its own modules.
    """
    modules, path = set(sys.modules), list(sys.path)
    yield
    sys.path[:] = [entry for entry in sys.path if entry in path or is_installed(entry)]
    for name in set(sys.modules) - modules:
        members = getattr(sys.modules[name], "__dict__", {})
        location = members.get("__file__") or next(iter(members.get("__path__") or ()), "")
        if (
            location
            and not is_installed(location)
            and name.partition(".")[0] not in _NEVER_UNLOADED
        ):
            for library in (x for x in members.values() if isinstance(x, torch.library.Library)):
                library._destroy()
            if not name.startswith("_harness_"):  # a name made from a file's path cannot clash
                del sys.modules[name]

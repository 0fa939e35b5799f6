"""Importing users' code: a spec's modules are kept from a base version."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from ..project.implementations import is_installed

_SHARED = {"harness", "reports", *sys.stdlib_module_names}


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """A spec may be, or import, the new version. The base must find its own modules and ops."""
    modules, path = set(sys.modules), list(sys.path)
    yield
    sys.path[:] = [entry for entry in sys.path if entry in path or is_installed(entry)]
    for name in set(sys.modules) - modules:
        held = getattr(sys.modules[name], "__dict__", {})
        place = held.get("__file__") or next(iter(held.get("__path__") or ()), "")
        if place and not is_installed(place) and name.partition(".")[0] not in _SHARED:
            for library in (x for x in held.values() if isinstance(x, torch.library.Library)):
                library._destroy()
            if not name.startswith("_harness_"):
                del sys.modules[name]

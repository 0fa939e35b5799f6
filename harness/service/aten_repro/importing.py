"""How a script finds a library and one of its kernels, with no absolute path."""

import json
import keyword
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ...model.case import ATEN
from ...project.implementations import Implementation
from ..binding import KernelInFile, overload_name
from ..requests import WriteRepro


class Import(NamedTuple):
    """The lines that give a script the variable `kernel`, and a folder that they need.

    For example, `Import(("import mylib", 'kernel = mylib.ATEN["neg"]'), "kernels")`.
    """

    lines: tuple[str, ...]
    folder: str = ""  # to add to `sys.path`, relative to the folder in which the check ran


def local_path(request: WriteRepro) -> str:
    """Return the implementation's path from the check's folder, or "" if it needs none.

    PyTorch's own kernels, the built-in ones, and a module outside that folder are found by name.
    """
    implementation = request.implementation
    if not implementation.path or implementation.is_default:
        return ""
    # `module` is set if the implementation is imported by its name, and not from a path.
    if implementation.module and Path(implementation.path).parent != Path(request.cwd):
        return ""
    return os.path.relpath(implementation.path, request.cwd)


def path_to_check_folder(request: WriteRepro) -> str:
    """Return the path from the script up to the check's folder, or "" if it lies elsewhere."""
    folder = Path(request.script_path).parent
    return os.path.relpath(request.cwd, folder) if folder.is_relative_to(request.cwd) else ""


def import_of(kernel: Any, module: ModuleType, request: WriteRepro) -> Import | None:
    """Return how to import `kernel`, or None if no module of its library gives it a name."""
    op = request.finding.op
    if request.implementation.is_aten:
        return Import((f"kernel = {overload_source(op)}",))
    if isinstance(kernel, KernelInFile):
        line = f"from {kernel.file.stem} import {kernel.function_name} as kernel"
        return Import((line,), os.path.relpath(kernel.file.parent, request.cwd))
    folder = _import_folder(module, request.implementation, request.cwd)
    if folder is None:
        return None
    # An entry in a dict such as `ATEN` is preferred, since a fix may put another function there.
    for name, table in vars(module).items():
        for key, entry in table.items() if type(table) is dict else ():
            if entry is kernel and overload_name(key) == op:
                index = json.dumps(key) if isinstance(key, str) else overload_source(op)
                assignment = f"kernel = {module.__name__}.{name}[{index}]"
                return Import((f"import {module.__name__}", assignment), folder)
    for owner in filter(None, [module, sys.modules.get(getattr(kernel, "__module__", ""))]):
        for name, member in vars(owner).items():
            if member is kernel:
                return Import((f"from {owner.__name__} import {name} as kernel",), folder)
    return None


def overload_source(name: str) -> str:
    """Return the expression for an overload: `torch.ops.aten.relu.default` for `aten::relu`."""
    packet, _, overload = name.removeprefix(ATEN).partition(".")
    if keyword.iskeyword(overload):
        return f'getattr(torch.ops.aten.{packet}, "{overload}")'
    return f"torch.ops.aten.{packet}.{overload or 'default'}"


def _import_folder(module: ModuleType, implementation: Implementation, cwd: str) -> str | None:
    """Return the folder, relative to `cwd`, that a script must add to `sys.path` for `module`.

    Return "" if no folder is needed, and None if the module cannot be imported under its name.
    """
    top_name = module.__name__.partition(".")[0]
    file = Path(getattr(sys.modules.get(top_name), "__file__", None) or "")
    top = file.parent if file.name == "__init__.py" else file.parent / file.stem
    if top.name != top_name:  # it was loaded under a private name
        return None
    if implementation.module and top.parent != Path(cwd):
        return ""
    return os.path.relpath(top.parent, cwd)

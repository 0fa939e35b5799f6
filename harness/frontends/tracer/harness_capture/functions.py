"""Wrapping the function of each spec, wherever the program's modules hold it.

A spec is the user's description of an op, which names the function under test. The program is the
user's script or command that is being traced.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from .imports import after_imports

# A callback that takes the op's name, its function, args and kwargs, and makes the call.
Observe = Callable[[str, Callable[..., Any], Any, Any], Any]


class FunctionWrapper:
    """Wraps functions as soon as they exist.

    Parameters:
        wanted: For each op, its function's dotted `name`. If a `file` is given too, the function
            is at that file's top level, whatever name the program imports the file under.
    """

    def __init__(self, wanted: Mapping[str, Mapping[str, str]], observe: Observe) -> None:
        self._pending, self._observe = dict(wanted), observe
        parts = [function["name"].split(".") for function in wanted.values()]
        modules = {".".join(each[:end]) for each in parts for end in range(1, len(each))}
        self._module_count = 0
        if modules:
            after_imports(modules, self._wrap_those_that_exist)
            self._wrap_those_that_exist()

    def wrap_new_functions(self) -> None:
        """Wrap any function that has appeared without an import, such as one of the main script."""
        if self._pending:
            has_new_modules = self._module_count != len(sys.modules)
            self._module_count = len(sys.modules)
            self._wrap_those_that_exist(in_every_module=has_new_modules)

    def _wrap_those_that_exist(self, in_every_module: bool = True) -> None:
        """Wrap each pending function that has been defined by now.

        A function with a `file` is sought in the main script and, with `in_every_module`, in every
        other module. Any other is sought under each way to split its name into a module and a path.
        """
        for op, function in list(self._pending.items()):
            parts = function["name"].split(".")
            starts = [
                (sys.modules.get(".".join(parts[:n])), parts[n:]) for n in range(1, len(parts))
            ]
            if file := function.get("file"):
                modules = list(sys.modules.values()) if in_every_module else []
                modules.append(sys.modules.get("__main__"))  # type: ignore[arg-type]
                starts = [(module, parts[1:]) for module in modules if _is_from(module, file)]
            if any(self._wrap(op, module, path) for module, path in reversed(starts) if module):
                del self._pending[op]

    def _wrap(self, op: str, owner: Any, path: Sequence[str]) -> bool:
        """Wrap the function at this path from a module, and return whether it is there yet.

        Each module that has imported the function gets the wrapper too. For a subclass of
        `torch.autograd.Function`, `apply` is wrapped.
        """
        for name in path[:-1]:
            owner = vars(owner).get(name) if hasattr(owner, "__dict__") else None
        name = path[-1]
        function = vars(owner).get(name) if isinstance(owner, ModuleType) else None
        function = function or (getattr(owner, name, None) if isinstance(owner, type) else None)
        if isinstance(function, type) and issubclass(function, torch.autograd.Function):
            owner, name, function = function, "apply", function.apply  # type: ignore[attr-defined]
        if not callable(function) or isinstance(function, type | torch.nn.Module):
            return False

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            return self._observe(op, function, args, kwargs)

        if isinstance(owner, type):
            is_method = inspect.isfunction(inspect.getattr_static(owner, name))
            setattr(owner, name, wrapper if is_method else staticmethod(wrapper))
        for module in list(sys.modules.values()):
            members = vars(module) if isinstance(module, ModuleType) else {}
            for alias in [alias for alias, member in list(members.items()) if member is function]:
                members[alias] = wrapper
        return True


def _is_from(module: Any, file: str) -> bool:
    its_file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    is_named_so = isinstance(its_file, str) and its_file.endswith(os.path.basename(file))
    return is_named_so and os.path.realpath(str(its_file)) == file

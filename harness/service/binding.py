"""Which aten overloads a library provides.

Its kernels are noted and never registered, so nothing runs on them but the call under test.
"""

import functools
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..frontends.aten import schemas
from ..model.case import ATEN
from ..model.errors import HarnessError
from ..project import implementations

Kernels = dict[str, Callable[..., Any]]
# The more fitting a dispatch key, the earlier.
_KEYS = ("CUDA", "PrivateUse1", "NPU", "CPU", "Composite", "Autograd")


def _is_torchs_own() -> bool:
    """Whether torch itself registers the kernel, as it does when some of its modules load."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return next(n for n in callers if n not in (__name__, "torch.library")).startswith("torch.")


def noting(device: str) -> Kernels:
    """It stays in force, since a library may register more when it is first called."""
    kernels, ranks, register = Kernels(), dict[str, int](), torch.library.Library.impl
    own_key = torch._C._dispatch_key_parse(torch._C._dispatch_key_for_device(device))

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or library.dispatch_key or "Composite"
        rank = next((at for at, start in enumerate(_KEYS) if key.startswith(start)), None)
        if library.ns != "aten" or rank is None or _is_torchs_own():
            return register(library, op_name, fn, dispatch_key, **options)
        if options.get("with_keyset"):
            fn = functools.partial(fn, torch._C.DispatchKeySet(own_key))
        if (name := _name_of(op_name)) and rank <= ranks.get(name, rank):
            kernels[name], ranks[name] = fn, rank
        return None

    torch.library.Library.impl = impl
    return kernels


def _name_of(given: Any) -> str:
    """Empty if it is no overload that the dispatcher knows."""
    op = schemas.overload(given.removeprefix("aten.")) if isinstance(given, str) else given
    return schemas.name_of(op) if isinstance(op, torch._ops.OpOverload) else ""


def declared(module: Any) -> Kernels:
    """Those of its `ATEN`, or else what its `enable()` registers, which `noting` then has."""
    if (mapping := getattr(module, "ATEN", None)) is None:
        if callable(enable := getattr(module, "enable", None)):
            enable()
        return {}
    if not isinstance(mapping, Mapping):
        raise HarnessError(
            f"ATEN must be a dict of overloads' names and functions, not {mapping!r}"
        )
    kernels = {}
    for name, function in mapping.items():
        if not _name_of(name):
            others = ", ".join(schemas.siblings(name)[:8]) if isinstance(name, str) else ""
            raise HarnessError(
                f"ATEN names {name!r}, which is no overload" + (others and f"; there are {others}")
            )
        if not callable(function):
            raise HarnessError(f"ATEN[{name!r}] must be a function, not {function!r}")
        kernels[_name_of(name)] = function
    return kernels


def in_folders(path: str) -> Kernels:
    """BackendBench's layout: `add__Tensor/*.py` has `add__Tensor_kernel_impl`.

    A folder that names no overload, as `add`, serves all of that op's. A file is imported when its
    op is first called, so that one which is broken costs no other.
    """
    exact, general = Kernels(), Kernels()
    for file in sorted(Path(path).glob("*/*_implementation*.py"), reverse=True):
        folder, kernel = file.parent.name, functools.partial(_call_file, file)
        if "__" in folder and (name := _name_of(".".join(folder.rsplit("__", 1)))):
            exact[name] = kernel
        for name in schemas.siblings(folder):
            if name.partition(".")[0] == ATEN + folder and not schemas.outs(schemas.overload(name)):
                general[name] = kernel
    return general | exact


@functools.cache
def _function_in(file: Path) -> Callable[..., Any]:
    return getattr(
        implementations.import_path(str(file), private=True), f"{file.parent.name}_kernel_impl"
    )


def _call_file(file: Path, /, *args: Any, **kwargs: Any) -> Any:
    return _function_in(file)(*args, **kwargs)

"""Which aten overloads a library provides.

Its kernels are noted and never registered, so nothing runs on them but the call under test.
"""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from .. import implementations
from ..errors import HarnessError
from ..specs.aten import schemas

Kernels = dict[str, Callable[..., Any]]
# The more fitting a dispatch key, the earlier.
_KEYS = ("CUDA", "PrivateUse1", "NPU", "CPU", "Composite", "Autograd", "")


def noting(device: str) -> Kernels:
    """It stays in force, since a library may register more when it is first called."""
    kernels, ranks = Kernels(), dict[str, int]()
    register, keys = torch.library.Library.impl, _KEYS

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or library.dispatch_key
        owner = (getattr(fn, "__module__", None) or "").partition(".")[0]
        rank = next(
            (at for at, start in enumerate(keys) if key.startswith(start) and (start or not key)),
            None,
        )
        if library.ns != "aten" or owner == "torch" or rank is None:
            return register(library, op_name, fn, dispatch_key, **options)
        op = schemas.overload(op_name) if isinstance(op_name, str) else op_name
        if op and rank <= ranks.get(name := schemas.name_of(op), rank):
            keyset = torch._C.DispatchKeySet(
                torch._C._dispatch_key_parse(torch._C._dispatch_key_for_device(device))
            )
            kernels[name], ranks[name] = (
                functools.partial(fn, keyset) if options.get("with_keyset") else fn,
                rank,
            )
        return None

    torch.library.Library.impl = impl
    return kernels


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
        op = schemas.overload(name.removeprefix("aten.")) if isinstance(name, str) else name
        if not isinstance(op, torch._ops.OpOverload):
            others = ", ".join(schemas.siblings(name)[:8]) if isinstance(name, str) else ""
            raise HarnessError(
                f"ATEN names {name!r}, which is no overload" + (others and f"; there are {others}")
            )
        if not callable(function):
            raise HarnessError(f"ATEN[{name!r}] must be a function, not {function!r}")
        kernels[schemas.name_of(op)] = function
    return kernels


def in_folders(path: str) -> Kernels:
    """BackendBench's layout: `add__Tensor/*.py` has `add__Tensor_kernel_impl`.

    A folder that names no overload, as `add`, serves all of that op's. A file is imported when its
    op is first called, so that one which is broken costs no other.
    """
    kernels = Kernels()
    for file in sorted(Path(path).glob("*/*_implementation*.py"), reverse=True):
        folder = file.parent.name
        packet, _, own = folder.rpartition("__")
        exact = schemas.overload(f"{packet}.{own}") if packet and own else None
        every = (n for n in schemas.siblings(folder) if n.partition(".")[0] == f"aten::{folder}")
        for name in (
            [schemas.name_of(exact)]
            if exact
            else [n for n in every if not schemas.outs(schemas.overload(n))]
        ):
            if exact or name not in kernels or kernels[name].args[0].parent == file.parent:  # type: ignore[attr-defined]
                kernels[name] = functools.partial(_call_file, file)
    return kernels


@functools.cache
def _function_in(file: Path) -> Callable[..., Any]:
    return getattr(
        implementations.import_path(str(file), private=True), f"{file.parent.name}_kernel_impl"
    )


def _call_file(file: Path, /, *args: Any, **kwargs: Any) -> Any:
    return _function_in(file)(*args, **kwargs)

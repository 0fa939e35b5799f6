"""Finding the aten overloads that a library provides.

The library's kernels are collected and never registered with the dispatcher, so that nothing runs
on them except the call under test.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..frontends.aten import schemas
from ..model.case import ATEN
from ..model.errors import HarnessError
from ..project import implementations

Kernels = dict[str, Callable[..., Any]]
# Of several kernels for one overload, the one with the earliest of these dispatch keys is used.
_DISPATCH_KEYS = ("CUDA", "PrivateUse1", "NPU", "CPU", "Composite", "Autograd")


def _is_called_by_torch() -> bool:
    """Return whether torch itself registers the kernel, as some of its modules do on import."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return next(n for n in callers if n not in (__name__, "torch.library")).startswith("torch.")


def intercept_registrations(device: str) -> Kernels:
    """Return a dict that receives each aten kernel that is registered from now on.

    The interception never ends, because a library may register more when it is first called.
    A kernel that is registered `with_keyset` is always passed the dispatch key of `device`.
    """
    kernels, ranks, register = Kernels(), dict[str, int](), torch.library.Library.impl
    device_key = torch._C._dispatch_key_parse(torch._C._dispatch_key_for_device(device))

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        """Collect a library's aten kernel, and register any other kernel as usual."""
        key = dispatch_key or library.dispatch_key or "Composite"
        rank = next(
            (index for index, start in enumerate(_DISPATCH_KEYS) if key.startswith(start)), None
        )
        if library.ns != "aten" or rank is None or _is_called_by_torch():
            return register(library, op_name, fn, dispatch_key, **options)
        if options.get("with_keyset"):
            fn = functools.partial(fn, torch._C.DispatchKeySet(device_key))
        # A name that this torch lacks is kept too, so that the report can say so.
        name = overload_name(op_name) or ATEN + str(op_name).removeprefix(ATEN)
        if rank <= ranks.get(name, rank):
            kernels[name], ranks[name] = fn, rank
        return None

    torch.library.Library.impl = impl
    return kernels


@contextlib.contextmanager
def intercepting(device: str) -> Iterator[Kernels]:
    """Yield a dict that receives, in place of the dispatcher, the block's aten kernels."""
    register = torch.library.Library.impl
    try:
        yield intercept_registrations(device)
    finally:
        torch.library.Library.impl = register


def kernels_offered(implementation: implementations.Implementation, module: Any) -> Kernels:
    """Return the aten kernels that an implementation lists in its `ATEN` dict or its folders.

    An implementation may instead register its kernels with `torch.library`. This function triggers
    that, and those kernels then arrive in the dict of `intercept_registrations`.
    """
    if implementation.is_default:  # the package of built-in kernels
        with module.enabled():  # entering registers its kernels
            return {}
    if not implementation.path:  # `aten` or `torch.compile`
        return {}
    return kernels_in_folders(implementation.path) | declared_kernels(module)


def overload_name(given: Any) -> str:
    """Return the harness's name for an overload, or "" if the dispatcher does not know it."""
    op = schemas.overload(given.removeprefix("aten.")) if isinstance(given, str) else given
    return schemas.name_of(op) if isinstance(op, torch._ops.OpOverload) else ""


def declared_kernels(module: Any) -> Kernels:
    """Return the kernels in the module's `ATEN` dict.

    If it has none, call its `enable()`, whose kernels then go to `intercept_registrations`.
    """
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
        if not overload_name(name):
            others = ", ".join(schemas.siblings(name)[:8]) if isinstance(name, str) else ""
            raise HarnessError(
                f"ATEN names {name!r}, which is no overload" + (others and f"; there are {others}")
            )
        if not callable(function):
            raise HarnessError(f"ATEN[{name!r}] must be a function, not {function!r}")
        kernels[overload_name(name)] = function
    return kernels


def kernels_in_folders(path: str) -> Kernels:
    """Return the kernels under `path`, by overload, if it has BackendBench's layout.

    In that layout, a file in the folder `add__Tensor` defines `add__Tensor_kernel_impl`. A folder
    that names no overload, such as `add`, serves all that op's overloads without `out=`. A file is
    imported when its op is first called, so that a broken file affects no other op.
    """
    for_one_overload, for_all_overloads = Kernels(), Kernels()
    for file in sorted(Path(path).glob("*/*_implementation*.py"), reverse=True):
        folder, kernel = file.parent.name, KernelInFile(file)
        if "__" in folder and (name := overload_name(".".join(folder.rsplit("__", 1)))):
            for_one_overload[name] = kernel
        for name in schemas.siblings(folder):
            if name.partition(".")[0] == ATEN + folder and not schemas.out_names(
                schemas.overload(name)
            ):
                for_all_overloads[name] = kernel
    return for_all_overloads | for_one_overload


class KernelInFile:
    """The kernel in one file of BackendBench's layout, which is imported on the first call."""

    def __init__(self, file: Path) -> None:
        self.file, self.function_name = file, f"{file.parent.name}_kernel_impl"

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        module = implementations.import_path(str(self.file), private=True)
        return getattr(module, self.function_name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

"""Seeing which library computes an aten call: one that the program enables, or that of `--impl`.

A library here is Python code that overrides aten's kernels, such as FlagGems. `--impl` is the
implementation that the user has asked the harness to check.
"""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .host import refuse_library_kernel

_DEVICE_KEYS = ("CPU", "CUDA", "PrivateUse1", "NPU", "CompositeExplicit")


class Kernel(NamedTuple):
    """A Python function that stands in for one of aten's kernels."""

    op: str
    name: str  # the function's name, by which FlagGems's `enable(unused=...)` switches it off
    import_name: str  # as "package.module:function", or empty if it has none
    library: str  # the name of its top-level module
    path: str  # the folder or file of that module
    takes_unused: bool  # whether the library has an `enable(unused=...)`


def _path_of(module: Any) -> str:
    return next(iter(getattr(module, "__path__", ())), "") or getattr(module, "__file__", "") or ""


def _kernel_of(op: str, function: Any) -> Kernel:
    """Describe the function registered for an op, and the library that it comes from."""
    while isinstance(function, functools.partial):
        function = function.func
    module = getattr(function, "__module__", None) or ""
    # `own` is the function's top-level package. `top` is the outermost imported package whose
    # folder holds `own`, or else `own` itself.
    own = sys.modules.get(module.partition(".")[0])
    # FlagGems imports the folder of a GPU's own kernels as a top-level package, such as `hopper`.
    around = (sys.modules.get(folder.name) for folder in Path(_path_of(own)).parents[::-1])
    top = next((m for m in around if m and Path(_path_of(m)) in Path(_path_of(own)).parents), own)
    path = _path_of(top)
    qualified = getattr(function, "__qualname__", "<unnamed>")
    enable = getattr(top, "enable", None)
    return Kernel(
        op,
        getattr(function, "__name__", op),
        "" if "<" in qualified or top is not own else f"{module}:{qualified}",
        getattr(top, "__name__", module),
        path and os.path.abspath(path),
        inspect.isfunction(enable) and "unused" in inspect.signature(enable).parameters,
    )


def import_from_harness(root: str, module: str) -> Any:
    """Import a module of the harness, which the program's Python need not have installed."""
    if root not in sys.path:
        sys.path.append(root)
    return importlib.import_module(f"harness.{module}")


class _Thread(threading.local):
    kernels: list[Kernel] | None = None


class LibraryWatcher:
    """Watches what is registered for aten, and runs the kernels of `--impl`.

    Parameters:
        impl: The fields of the `Implementation` of `--impl`, if there is one.
        device: The type of device on whose tensors that is used.
        root: The folder that holds the harness.
    """

    def __init__(self, impl: Mapping[str, Any] | None, device: str, root: str) -> None:
        self._impl, self._device, self._root = impl, device, root
        self._impl_functions: dict[str, Callable[..., Any]] = {}  # those of `--impl`, by op
        self._registered: dict[str, weakref.ref[Any]] = {}  # the `Library` of each op
        self._kernels: dict[str, Callable[[], Kernel]] = {}
        self._thread = _Thread()
        register = torch.library.Library.impl

        def impl_noted(library: Any, op: Any, fn: Any, dispatch_key: str = "", **more: Any) -> Any:
            key = str(dispatch_key or library.dispatch_key)
            is_torchs = (getattr(fn, "__module__", None) or "").partition(".")[0] == "torch"
            if library.ns == "aten" and key.startswith(_DEVICE_KEYS) and not is_torchs:
                name = (op if isinstance(op, str) else op.name()).removesuffix(".default")
                name = "aten::" + name.removeprefix("aten::")
                self._registered[name], fn = weakref.ref(library), self._noting(name, fn, fn)
            return register(library, op, fn, dispatch_key, **more)

        torch.library.Library.impl = impl_noted

    def _noting(self, op: str, function: Any, described: Any) -> Callable[..., Any]:
        """Wrap a library's function so that each call adds its `Kernel` to `noting_kernels`.

        The `Kernel` is made from `described`: the function itself, or the one that it adapts.
        """
        self._kernels[op] = kernel = functools.cache(lambda: _kernel_of(op, described))

        @functools.wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            refuse_library_kernel()
            if (kernels := self._thread.kernels) is not None:
                kernels.append(kernel())
            return function(*args, **kwargs)

        return noted

    def kernel(self, op: str) -> Kernel | None:
        """Return the kernel that stands in for this overload just now, if one does."""
        # A `Library` whose `m` is None has been destroyed, and its kernels with it.
        library = self._registered[op]() if op in self._registered else None
        is_provided = op in self._impl_functions or (library is not None and library.m is not None)
        return self._kernels[op]() if is_provided else None

    def load_impl(self) -> None:
        """Load `--impl`, unless that is done, or the program is itself just importing it."""
        if not (impl := self._impl):
            return
        module = sys.modules.get(impl["module"] or impl["name"])
        if getattr(getattr(module, "__spec__", None), "_initializing", False):
            return
        self._impl = None
        loader = import_from_harness(self._root, "service.in_program")
        # `offered` is the implementation's function, and `adapted` wraps it to take aten's
        # arguments.
        for op, (adapted, offered) in loader.kernels_of(impl, self._device).items():
            self._impl_functions[op] = self._noting(op, adapted, offered)

    def function_for(self, name: str, op: Any, device: str) -> Callable[..., Any]:
        """Return the function of `--impl` for the overload `name` on this device, or else `op`."""
        return self._impl_functions.get(name, op) if device == self._device else op

    @contextlib.contextmanager
    def noting_kernels(self) -> Iterator[list[Kernel]]:
        """Yield a list, which gets the libraries' kernels that run inside the block."""
        outer, self._thread.kernels = self._thread.kernels, []
        try:
            yield self._thread.kernels
        finally:
            self._thread.kernels = outer

"""Seeing which library computes an aten call: one that the program enables, or that of `--impl`."""

import functools
import importlib
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .host import keep_library_out

_DEVICE_KEYS = ("CPU", "CUDA", "PrivateUse1", "NPU", "CompositeExplicit")


class Kernel(NamedTuple):
    """A Python function that stands in for one of aten's kernels."""

    op: str
    name: str  # the function's own, by which FlagGems switches it off
    import_name: str  # as "package.module:function", or empty if it has none
    library: str  # the name of its top-level module
    path: str  # of that module
    takes_unused: bool  # whether the library has an `enable(unused=...)`


def _path_of(module: Any) -> str:
    return next(iter(getattr(module, "__path__", ())), "") or getattr(module, "__file__", "") or ""


def _kernel_of(op: str, function: Any) -> Kernel:
    """Describe the function registered for an op, and the library that it comes from."""
    while isinstance(function, functools.partial):
        function = function.func
    module = getattr(function, "__module__", None) or ""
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


class Libraries:
    """Watches what is registered for aten, and runs the kernels of `--impl`.

    Parameters:
        impl: The fields of the `Implementation` of `--impl`, if there is one.
        device: The type of device on whose tensors that is used.
        root: The folder that holds the harness.
    """

    def __init__(self, impl: Mapping[str, Any] | None, device: str, root: str) -> None:
        self._impl, self._device, self._root = impl, device, root
        self._routed: dict[str, Callable[..., Any]] = {}
        self._registered: dict[str, weakref.ref[Any]] = {}  # the `Library` of each op
        self._running = threading.local()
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
        """Wrap a library's function so that each call records which kernel ran."""
        kernel = functools.cache(lambda: _kernel_of(op, described))

        @functools.wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            keep_library_out()
            if (kernels := getattr(self._running, "kernels", None)) is not None:
                kernels.append(kernel())
            return function(*args, **kwargs)

        return noted

    def provide(self, op: str) -> bool:
        """Return whether a library stands in for this overload just now."""
        library = self._registered[op]() if op in self._registered else None
        return op in self._routed or (library is not None and library.m is not None)

    def load_impl(self) -> None:
        """Load `--impl`, unless that is done, or the program is itself just importing it."""
        if not (impl := self._impl):
            return
        module = sys.modules.get(impl["module"] or impl["name"])
        if getattr(getattr(module, "__spec__", None), "_initializing", False):
            return
        self._impl = None
        loader = import_from_harness(self._root, "service.in_program")
        for op, (adapted, offered) in loader.kernels_of(impl, self._device).items():
            self._routed[op] = self._noting(op, adapted, offered)

    def run(
        self, name: str, op: Any, args: Any, kwargs: Any, device: str, kernels: list[Kernel]
    ) -> Any:
        """Make an aten call on this type of device, and add the kernels that run to `kernels`."""
        outer, self._running.kernels = getattr(self._running, "kernels", None), kernels
        try:
            function = self._routed.get(name, op) if device == self._device else op
            return function(*args, **kwargs)
        finally:
            self._running.kernels = outer

    @property
    def is_in_aten_call(self) -> bool:
        return getattr(self._running, "kernels", None) is not None

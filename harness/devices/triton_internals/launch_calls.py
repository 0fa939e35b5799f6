"""Intercepting the host code's launches of Triton kernels, on a GPU or in the interpreter."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any


def _kernel_class() -> Any:
    return importlib.import_module("triton.runtime.jit").KernelInterface


def is_kernel(value: object) -> bool:
    return issubclass(type(value), _kernel_class())


@contextlib.contextmanager
def around_launches(around: Callable[[Callable[[], Any], list[Any]], Any]) -> Iterator[None]:
    """Turn each `kernel[grid](...)` into `around(launch, arguments)`, where `launch()` makes it."""
    kernel_class, is_active = _kernel_class(), True
    with_grid = kernel_class.__getitem__

    def wrapped_getitem(kernel: Any, grid: Any) -> Any:
        launch = with_grid(kernel, grid)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if not is_active:  # the host code has kept `kernel[grid]` until after the block
                return launch(*args, **kwargs)
            return around(functools.partial(launch, *args, **kwargs), [*args, *kwargs.values()])

        return wrapped

    kernel_class.__getitem__ = wrapped_getitem
    try:
        yield
    finally:
        kernel_class.__getitem__, is_active = with_grid, False


def watch_launcher_builds(building: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Run the C compiler, with which Triton builds the code that launches, inside `building()`."""
    module: Any = importlib.import_module("triton.runtime.build")
    build = module._build

    def watched_build(*args: Any, **kwargs: Any) -> Any:
        with building():
            return build(*args, **kwargs)

    module._build = watched_build


def hash_the_compiler() -> None:
    """Compute the hash of Triton's own files, which the first compile in a process waits for."""
    for name in ("triton.runtime.cache", "triton.compiler.compiler"):
        if triton_key := getattr(importlib.import_module(name), "triton_key", None):
            triton_key()
            return

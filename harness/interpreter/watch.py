"""Seeing the launches of Triton kernels, on a card or in the interpreter."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def watching_launches(note: Callable[[], None]) -> Iterator[None]:
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        yield
        return
    with_grid = jit.KernelInterface.__getitem__

    def noted(kernel: Any, grid: Any) -> Any:
        note()
        return with_grid(kernel, grid)

    jit.KernelInterface.__getitem__ = noted
    try:
        yield
    finally:
        jit.KernelInterface.__getitem__ = with_grid

"""Interpreted kernels that are `JITFunction`s too, since libraries' wrappers look inside those."""

import functools
import gc
import hashlib
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, KernelInterface

from ..patching import patch
from .state import STATE


def install(launch: Callable[..., Any]) -> None:
    plain = interpreter.InterpretedFunction

    def complete(kernel: Any, options: dict[str, Any]) -> None:
        hooks = getattr(kernel, "pre_run_hooks", [])
        vars(kernel).pop("run", None)  # up to Triton 3.5, each kernel has its own
        JITFunction.__init__(kernel, kernel.fn, **options)
        kernel.pre_run_hooks = hooks

    class InterpretedFunction(plain, JITFunction):  # type: ignore[misc, valid-type]
        __name__ = ""  # the interpreter's cannot be set
        __hash__ = object.__hash__
        __getitem__ = lambda self, grid: KernelInterface.__getitem__(self, grid)  # noqa: E731

        def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
            plain.__init__(self, fn, **options)
            complete(self, options)

        @functools.cached_property
        def cache_key(self) -> str:
            """No card's, so that what a tuner stores here is never used on one."""
            return hashlib.sha256(f"interpreted {self.src}".encode()).hexdigest()

        def rewrite(self) -> Any:
            if STATE.tape:
                STATE.tape.note_function(self.fn)
            return STATE.edited.get(self.fn) or plain.rewrite(self)

        def run(self, *args: Any, **kwargs: Any) -> Any:
            return launch(self, *args, **kwargs)

    patch(interpreter, "InterpretedFunction", InterpretedFunction, "fn")
    # The API's caller has made its kernels already.
    for kernel in (each for each in gc.get_objects() if type(each) is plain):
        if not kernel.fn.__module__.startswith("triton."):
            kernel.__class__ = InterpretedFunction
            complete(kernel, kernel.rewriter.kwargs)

"""Interpreted kernels that are `JITFunction`s too, because libraries' wrappers inspect those."""

import functools
import gc
import hashlib
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, KernelInterface

from ..patching import patch
from .kernel_trace import KernelTrace
from .overrides import Overrides


def install(launch: Callable[..., Any]) -> None:
    """Replace Triton's InterpretedFunction by a class whose launches go to `launch`."""
    original_class = interpreter.InterpretedFunction

    def init_as_jit_function(kernel: Any, options: dict[str, Any]) -> None:
        """Give an interpreted kernel the attributes of a `JITFunction`, and keep its hooks."""
        hooks = getattr(kernel, "pre_run_hooks", [])
        vars(kernel).pop("run", None)  # up to Triton 3.5, each kernel has its own
        JITFunction.__init__(kernel, kernel.fn, **options)
        kernel.pre_run_hooks = hooks

    class InterpretedFunction(original_class, JITFunction):  # type: ignore[misc, valid-type]
        __name__ = ""  # hides the interpreter's read-only property, since `JITFunction` sets it
        __hash__ = object.__hash__
        __getitem__ = lambda self, grid: KernelInterface.__getitem__(self, grid)  # noqa: E731

        def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
            original_class.__init__(self, fn, **options)
            init_as_jit_function(self, options)

        @functools.cached_property
        def cache_key(self) -> str:
            """Return a key that no compiled kernel has, so no GPU reuses this autotuning."""
            return hashlib.sha256(f"interpreted {self.src}".encode()).hexdigest()

        def rewrite(self) -> Any:
            """Return the Python function to run: an edited version if one is being tried.

            If kernels' operations are being recorded in a `KernelTrace`, note there that this
            function ran.
            """
            if KernelTrace.current:
                KernelTrace.current.note_function(self.fn)
            return Overrides.current.functions.get(self.fn) or original_class.rewrite(self)

        def run(self, *args: Any, **kwargs: Any) -> Any:
            return launch(self, *args, **kwargs)

    patch(interpreter, "InterpretedFunction", InterpretedFunction, "fn")
    # A caller of the Python API has defined its kernels already, so those are converted.
    for kernel in (instance for instance in gc.get_objects() if type(instance) is original_class):
        if not kernel.fn.__module__.startswith("triton."):
            kernel.__class__ = InterpretedFunction
            init_as_jit_function(kernel, kernel.rewriter.kwargs)

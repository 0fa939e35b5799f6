"""Turning the interpreter on in a process that has imported Triton without TRITON_INTERPRET=1.

`triton.jit` reads that variable when it defines a kernel. So the kernels that exist already,
Triton's own among them, are changed in place into what it would have made of them.
"""

import gc
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline")


def convert_compiled_kernels() -> None:
    """Make each compiled kernel an interpreted one. Call this once the interpreter is patched."""

    class SameLayout(JITFunction):
        """Python changes an object's class only to one whose first base has the same C struct."""

    class InterpretedFunction(SameLayout, interpreter.InterpretedFunction):
        pass

    for name, member in list(vars(tl.tensor).items()):
        if type(member) is JITFunction:  # only the compiler can call it as a method, as in x.sum()
            setattr(tl.tensor, name, _as_method(member))
    for kernel in [instance for instance in gc.get_objects() if type(instance) is JITFunction]:
        options = {name: getattr(kernel, name) for name in _OPTIONS if hasattr(kernel, name)}
        hooks, kernel.__class__ = kernel.pre_run_hooks, InterpretedFunction
        kernel.__init__(kernel.fn, **options)
        kernel.pre_run_hooks = hooks


def _as_method(function: Any) -> Any:
    return lambda *args, **kwargs: function(*args, **kwargs)

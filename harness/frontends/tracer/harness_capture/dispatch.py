"""Seeing every aten call of a process: in each thread, and in the backward passes."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# An observer takes the mode, the overload's name, the overload, the tensor subclasses, args and
# kwargs, and makes the call. If it enters the mode, it sees the calls inside that one too.
Observer = Callable[[TorchDispatchMode, str, Any, Any, Any, Any], Any]

_KEYS = torch._C._TorchDispatchModeKey
_TRACING_MODES = (_KEYS.FAKE, _KEYS.PROXY, _KEYS.FUNCTIONAL)  # these compute no values
_JIT_TRACER = torch._C._dispatch_key_parse("Tracer")


@functools.cache
def _positions_that_refuse_numbers(op: Any) -> list[int]:
    """Return the positions of the op's tensor arguments, unless it takes numbers for them."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return []
    positional = (each for each in op._schema.arguments if not each.kwarg_only)
    return [n for n, each in enumerate(positional) if isinstance(each.type, torch.TensorType)]


def _with_numbers_as_tensors(op: Any, args: Any) -> Any:
    """Return the arguments so that the op takes them. TorchScript's constants arrive as numbers."""
    for position in _positions_that_refuse_numbers(op):
        if isinstance(number := args[position], int | float):
            tensor = torch.tensor(number, dtype=type(number), device="cpu")
            args = (*args[:position], tensor, *args[position + 1 :])
    return args


def show_calls_to(observer: Observer) -> None:
    """Have the observer make the aten calls of this thread, and of each later one."""

    class Tracer(TorchDispatchMode):
        supports_higher_order_operators = True  # otherwise `flex_attention` and `cond` would raise

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # otherwise `torch.compile` would run the program's code uncompiled

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op.namespace != "aten" or any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
                return op(*args, **(kwargs or {}))
            args = _with_numbers_as_tensors(op, args)
            if torch._C._is_tracing():  # a mode would hide a convolution from `torch.jit.trace`
                with torch._C._SetExcludeDispatchKeyGuard(_JIT_TRACER, False):
                    return op(*args, **(kwargs or {}))
            return observer(self, op.name().removesuffix(".default"), op, types, args, kwargs or {})

    run_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def run_traced(thread: threading.Thread) -> None:
        torch._C._push_on_torch_dispatch_stack(Tracer())
        try:
            run_thread(thread)
        finally:
            # Torch would release the mode after `join` has returned. If Python is exiting by then,
            # that aborts the program.
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = run_traced  # type: ignore[attr-defined]
    Tracer().__enter__()

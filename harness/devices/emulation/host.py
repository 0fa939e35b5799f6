"""Running code that asks for a GPU by name, as in `device="cuda"`, with tensors on the CPU."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# The dispatch keys under which a library registers GPU kernels.
_GPU_KEYS = ("CUDA", "PrivateUse1", "NPU")


def _is_gpu(device: Any) -> bool:
    """Return whether a `device` argument names a GPU or an NPU. A bare index does."""
    is_named = isinstance(device, str | torch.device) and str(device).startswith(("cuda", "npu"))
    return is_named or type(device) is int


class OnTheHost(TorchFunctionMode):
    """Makes `device="cuda"` and `.to("cuda")` mean `device`, and makes `.cuda()` do nothing."""

    def __init__(self, device: str = "cpu") -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function with GPU devices redirected to the host, and no pinned memory."""
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.device and args and str(args[0]).startswith("npu"):
            return torch.device(self._device)  # torch knows that name only with torch_npu
        if func is torch.Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], self._device, *args[2:])
        if _is_gpu(kwargs.get("device")):
            kwargs = {**kwargs, "device": self._device}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)


def is_entered() -> bool:
    """Return whether the running code is inside `OnTheHost`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(isinstance(mode, OnTheHost) for mode in modes)


def _on_the_host(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, wrapped so that it always runs inside `OnTheHost`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with OnTheHost():
            return function(*args, **kwargs)

    return call


def extend_into_torch() -> None:
    """Make `OnTheHost` apply in backward passes and in `torch.library` ops too.

    torch turns function modes off while it runs those.
    """
    backward = torch.autograd.function.BackwardCFunction
    backward.apply = _on_the_host(backward.apply)
    register, with_gpu_kernel = torch.library.Library.impl, set()

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        """Register a GPU kernel as the op's CPU kernel, in place of any CPU kernel that it has.

        aten's own ops are left alone, because the harness compares results with them.
        """
        key, name = dispatch_key or library.dispatch_key, (library.ns, str(op_name))
        if library.ns in ("aten", "prims") or fn is torch.library.fallthrough_kernel:
            return register(library, op_name, fn, dispatch_key, **options)
        if key in _GPU_KEYS:
            with_gpu_kernel.add(name)
            # torch refuses a second kernel for one key, so it must forget the first.
            torch.library._impls -= {k for k in library._op_impls if k.endswith(f"/{op_name}/CPU")}
        elif key == "CPU" and name in with_gpu_kernel:
            return None
        kernel = _on_the_host(fn) if key in (*_GPU_KEYS, "CompositeExplicitAutograd") else fn
        return register(library, op_name, kernel, "CPU" if key in _GPU_KEYS else key, **options)

    torch.library.Library.impl = impl


def on_the_host_unless(on_gpu: bool) -> contextlib.AbstractContextManager[Any]:
    """Return the context for code that may ask for a GPU, which is `OnTheHost` if there is none."""
    return contextlib.nullcontext() if on_gpu else OnTheHost()

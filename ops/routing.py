"""`enabled()`, which temporarily routes aten's own ops to these kernels."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from .exponential import exponential_
from .logsumexp import logsumexp
from .prod import prod, prod_dim
from .rowwise import DTYPES
from .softmax import log_softmax, log_softmax_backward, safe_softmax
from .targets import INTERPRETED

_log = logging.getLogger("ops")
_ROUTES: dict[str, Callable[..., torch.Tensor]] = {
    "_log_softmax": log_softmax,
    "_log_softmax_backward_data": log_softmax_backward,
    "_safe_softmax": safe_softmax,
    "logsumexp": logsumexp,
    "prod": prod,
    "prod.dim_int": prod_dim,
    "exponential_": exponential_,
}
# Complex dtypes and the rare integer dtypes go to aten's `out=` overloads, which are not routed.
_FALLBACKS: dict[str, Callable[..., torch.Tensor]] = {
    "logsumexp": torch.logsumexp,
    "prod": lambda x, **kwargs: torch.prod(x.reshape(-1), 0, **kwargs),
    "prod.dim_int": torch.prod,
}

_lock = threading.Lock()
_users = 0  # the number of `enabled()` blocks that are open, in any thread
_library: Any = None


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Route the seven aten ops to these kernels, in every thread, until the block ends.

    Blocks may be nested. The logger `ops` writes a debug line for each routed call.

        with ops.enabled():
            loss = model(batch)
    """
    global _users, _library
    with _lock:
        if not _users:
            _library = _register_routes()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _library._destroy()


def _register_routes() -> Any:
    """Override aten's kernels, and return the library whose destruction restores them."""
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device is not None:
        dispatch_key = "CUDA" if device.type == "cuda" else "PrivateUse1"
    elif INTERPRETED:
        dispatch_key = "CPU"
    else:
        raise RuntimeError(
            "ops.enabled() needs a GPU, or TRITON_INTERPRET=1 set before triton is imported"
        )
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _ROUTES:
            library.impl(name, _routed(name), dispatch_key)
    return library


def _routed(name: str) -> Callable[..., torch.Tensor]:
    """Return the function that stands in for the aten op `name`."""
    route, fallback = _ROUTES[name], _FALLBACKS.get(name)

    def call(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        requested_dtype = kwargs.get("dtype")
        if fallback and (
            x.dtype not in DTYPES or (requested_dtype and requested_dtype not in DTYPES)
        ):
            _log.debug("aten::%s of %s is left to aten", name, x.dtype)
            promoted = torch.get_default_dtype() if name == "logsumexp" else torch.int64
            dtype = requested_dtype or (
                x.dtype if x.is_complex() or x.is_floating_point() else promoted
            )
            return fallback(x, *args, **kwargs, out=x.new_empty(0, dtype=dtype))
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("aten::%s is routed: %s %s", name, x.dtype, x.shape)
        # aten's autograd layer has already recorded the call, so ours must not. The context
        # managers cost microseconds, and so are used only under forward-mode autograd.
        if forward_ad._current_level >= 0:
            with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
                return route(x, *args, **kwargs)
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            return route(x, *args, **kwargs)
        finally:
            torch._C._set_grad_enabled(was_enabled)

    return call

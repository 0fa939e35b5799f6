"""`enabled()`: aten's own ops, routed to these kernels for a while."""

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
# Complex input, and the rare integers, stay with aten, whose `out=` overloads are not routed.
_FOR_OTHER_DTYPES: dict[str, Callable[..., torch.Tensor]] = {
    "logsumexp": torch.logsumexp,
    "prod": lambda x, **named: torch.prod(x.reshape(-1), 0, **named),
    "prod.dim_int": torch.prod,
}

_lock = threading.Lock()
_users = 0
_library: Any = None


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Inside, aten's seven ops run on these kernels, in every thread. It nests.

    The logger `ops` has a debug line for each call.
    """
    global _users, _library
    with _lock:
        _library = _library if _users else _override()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _library._destroy()


def _override() -> Any:
    card = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if card is None and not INTERPRETED:
        raise RuntimeError(
            "ops.enabled() needs a card, or TRITON_INTERPRET=1 set before triton is imported"
        )
    key = "CPU" if card is None else "CUDA" if card.type == "cuda" else "PrivateUse1"
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _ROUTES:
            library.impl(name, _routed(name), key)
    return library


def _routed(name: str) -> Callable[..., torch.Tensor]:
    route, for_others = _ROUTES[name], _FOR_OTHER_DTYPES.get(name)

    def call(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        asked = kwargs.get("dtype")
        if for_others and (x.dtype not in DTYPES or (asked and asked not in DTYPES)):
            _log.debug("aten::%s of %s is left to aten", name, x.dtype)
            promoted = torch.get_default_dtype() if name == "logsumexp" else torch.int64
            dtype = asked or (x.dtype if x.is_complex() or x.is_floating_point() else promoted)
            return for_others(x, *args, **kwargs, out=x.new_empty(0, dtype=dtype))
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("aten::%s is routed: %s %s", name, x.dtype, x.shape)
        # aten has seen to the gradients. These context managers cost microseconds.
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

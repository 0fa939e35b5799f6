"""Triton kernels for five op families, with aten's names, signatures and contract."""

from .shadowing import gives_way

if not (__name__ == "ops" and gives_way(__name__, __file__)):
    from .exponential import exponential_
    from .logsumexp import logsumexp
    from .prod import prod, prod_dim
    from .routing import enabled
    from .softmax import log_softmax, log_softmax_backward, safe_softmax

__all__ = [
    "enabled",
    "exponential_",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "prod",
    "prod_dim",
    "safe_softmax",
]

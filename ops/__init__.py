"""Triton kernels for five op families, with aten's names, signatures and behaviour.

    y = ops.log_softmax(x, dim=-1)   # Call a kernel directly,
    with ops.enabled():              # or route aten's own ops to the kernels.
        y = x.log_softmax(-1)

A row-wise call goes through `registered` (autograd and tracing), `rowwise` (the tensors as rows),
`plans` (the tile sizes), `scheduling` (the launches) and `launch`, to a kernel in `kernels`. Over a
middle dim, one of the modules named `*_plans` may take the place of `plans`.
"""

from .shadowing import defer_to_local_folder

# If the user's project has its own folder named `ops`, `import ops` gives that folder instead.
if not (__name__ == "ops" and defer_to_local_folder(__name__, __file__)):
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

"""The input model, which every op shares.

A `Signature` says which calls an op takes, and a `Case` is one of those calls. The generator makes
the cases of any signature, and the shrinker makes any case simpler. A front end (the code for one
way of describing ops) only has to make signatures, so an improvement here reaches every op.

Users reach the functions of `structures.py` here, as in `harness.inputs.offsets(B, total=T)`.
"""

from .structures import (
    block_table,
    counts,
    gates,
    lengths,
    log_decays,
    offsets,
    packed,
    permutation,
    quantised,
    routing,
    slots,
)

__all__ = [
    "block_table",
    "counts",
    "gates",
    "lengths",
    "log_decays",
    "offsets",
    "packed",
    "permutation",
    "quantised",
    "routing",
    "slots",
]

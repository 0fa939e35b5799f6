"""Seeing whether kernels really compute in tf32, or add up in half precision.

On a GPU this is read from the IR of each kernel that is launched. The interpreter reports it
itself, in `interpreting/numerics.py`.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from ...model.faults import HALF_ACCUMULATOR, TF32
from .hooks import on_each_compiled_launch
from .interpreting.scoped import Scoped

_HALF = r"(?:\b|x)b?f16\b"
_PATTERNS = {
    TF32: re.compile(r"tt\.dot .*inputPrecision = tf32\b[^:]*: tensor<[\dx]+f32>"),
    # An addition, a product's accumulator or an atomic addition in half precision, or a value that
    # is rounded to half precision and widened again.
    HALF_ACCUMULATOR: re.compile(
        rf"arith\.addf .*{_HALF}|tt\.dot .*-> .*{_HALF}|tt\.atomic_rmw fadd.*{_HALF}"
        r"|(%[\w#.]+) = arith\.truncf (?s:.*)arith\.extf \1 "
    ),
}


class PrecisionLog(Scoped):
    """Collects in `seen` the lower precisions of the kernels that run inside its block."""

    current: ClassVar["PrecisionLog"]  # the log of the innermost `with` block, set by `Scoped`

    def __init__(self, seen: set[str]) -> None:
        self.seen = seen


PrecisionLog.current = PrecisionLog(set())


@functools.lru_cache(maxsize=256)
def precisions_in(ir: str) -> list[str]:
    """Return the lower precisions that a kernel's Triton IR computes in."""
    return [precision for precision, pattern in _PATTERNS.items() if pattern.search(ir)]


@contextlib.contextmanager
def watching_precisions(seen: set[str]) -> Iterator[None]:
    """Add to `seen` the lower precisions of the Triton kernels that the block launches."""

    def read_ir(kernel: Any, grid: Any) -> None:
        seen.update(precisions_in(kernel.asm.get("ttir", "")))

    with PrecisionLog(seen), on_each_compiled_launch(read_ir):
        yield

"""Programmatic dependent launch (sm_90 and later): a kernel starts before the previous one ends.

A kernel calls `wait_for_previous_launch` before it touches memory, because only that wait makes
earlier writes visible. The last kernel of an op never calls `allow_next_launch`: a kernel that
started beside it would be spread unevenly over the SMs.
"""

import triton
import triton.language as tl


@triton.jit
def allow_next_launch(CHAINED: tl.constexpr):
    """Let the next kernel start while this one runs, which hides its launch latency."""
    if CHAINED:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def wait_for_previous_launch(CHAINED: tl.constexpr):
    """Wait until the previous kernel has ended and its writes are visible."""
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)

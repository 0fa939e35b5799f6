"""Launches that start before the last one has ended (programmatic dependent launch, from sm_90).

No launch touches memory until it has awaited the one before it: only that wait makes earlier writes
visible. The last launch of a call admits nothing, since a kernel that started beside it would be
spread unevenly over the cores.
"""

import triton
import triton.language as tl


@triton.jit
def admit_next_launch(CHAINED: tl.constexpr):
    """Let the next launch start beside this one, so that its start costs no time of its own."""
    if CHAINED:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def await_last_launch(CHAINED: tl.constexpr):
    """Wait until the last launch has ended, and its writes can be seen."""
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)

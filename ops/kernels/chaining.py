"""Launches that start before the last one has ended (programmatic dependent launch, from sm_90).

The first launch of a call touches no memory until it has awaited whatever came before it on the
stream, and admits the next only after that. So later launches may read the inputs at once. The last
launch admits nothing: a kernel that started beside it would be spread unevenly over the cores.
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

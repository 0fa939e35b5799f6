"""A kernel trace, indexed for the rules that blame source lines.

A trace is the record of every operation that the kernels ran in Triton's interpreter. A rule is a
function of this package that looks for one sort of bug in a trace, and yields the lines to blame,
the likeliest first.
"""

import ast
import functools
from collections.abc import Iterator
from linecache import getline
from typing import NamedTuple

import numpy as np

from ...devices.triton_internals.interpreting.kernel_trace import (
    KernelTrace,
    Line,
    TracedLaunch,
    syntax_tree_of,
)
from .accesses import Access, accesses_in
from .dependencies import lanes_behind

# These operations pass values on, and compute nothing.
DATA_MOVEMENTS = ("splat", "broadcast", "expand_dims", "reshape", "trans", "select", "fp_ext")


class BlamedLine(NamedTuple):
    """A line that may cause a fault, and the reason to suspect it."""

    line: Line
    why: str
    is_guess: bool = False  # nothing in the trace points at this line in particular
    is_certain: bool = False  # this line is the cause, and not just a place where the fault shows
    differs_from_reference: bool = False  # what the line does is seen to differ from the reference
    loses_precision: bool = False  # the line rounds too coarsely, or cancels digits
    is_wrong_access: bool = False  # the line loads or stores the wrong elements


BlamedLines = Iterator[BlamedLine]


def launch_line(launch: TracedLaunch) -> Line:
    """Return the line that launches a kernel, outside any tuners or wrappers of a library."""
    callers = launch.callers
    naming_the_kernel = [line for line in callers if f"{launch.kernel}[" in getline(*line.position)]
    no_wrappers = [line for line in callers if line.function not in ("run", "<lambda>", "__call__")]
    return (naming_the_kernel or no_wrappers or callers)[0]._replace(function=launch.kernel)


class TraceEvidence:
    """The accesses in a trace, and the lanes that the worst wrong element depends on.

    Parameters:
        trace: The record of the failing call.
        wrong: The addresses of the result's wrong elements, the worst first.

    Attributes:
        accesses: Each load, store and atomic, by its operation. `stores` has the atomics too.
        lanes: For each operation that the worst element was computed from, a mask of the lanes
            that went into it. The latest operation comes first.
        traces_one_element: False if no kernel stored that element. `lanes` then covers all that
            the kernels stored.
    """

    def __init__(self, trace: KernelTrace, wrong: np.ndarray) -> None:
        self.trace, self.wrong, self.accesses = trace, wrong, accesses_in(trace)
        self.stores = [access for access in self.accesses.values() if not access.is_load]
        self.loads = [access for access in self.accesses.values() if access.is_load]
        behind_worst = lanes_behind(trace, self.accesses, wrong[:1])
        self.traces_one_element = bool(behind_worst)
        # If the host has worked on what the kernels stored, any of that may be to blame.
        self.lanes = behind_worst or lanes_behind(trace, self.accesses, None)

    def lanes_used(self, load: Access) -> np.ndarray:
        """Return the lanes of `load` that reach the wrong element."""
        return self.lanes.get(load.operation, np.zeros_like(load.active))

    @functools.cached_property
    def _loops(self) -> list[tuple[str, ast.For | ast.While]]:
        return [
            (function.__code__.co_filename, node)
            for function in self.trace.functions
            for node in ast.walk(syntax_tree_of(function))
            if isinstance(node, ast.For | ast.While)
        ]

    def loops_around(self, inner: Line) -> list[Line]:
        """Return the first line of each loop that encloses a line, the innermost first."""
        return [
            inner._replace(line=loop.lineno)
            for file, loop in reversed(self._loops)
            if file == inner.file and loop.lineno < inner.line <= (loop.end_lineno or 0)
        ]

    def last_store(self) -> BlamedLines:
        """Yield the store of the wrong element, or else the last launch, as a last resort."""
        store = next((self.accesses[op] for op in self.lanes if op in self.accesses), None)
        if store and not store.is_load:
            access = store.describe(self.lanes[store.operation])
            yield BlamedLine(store.line, f"this is the last store, where {access}", is_guess=True)
        elif self.trace.launches:
            line = launch_line(self.trace.launches[-1])
            yield BlamedLine(line, "this is the last launch", is_guess=True)

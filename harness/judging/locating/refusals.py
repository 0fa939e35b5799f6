"""Finding the lines behind a call that an exception, a limit or the compiler has ended.

A `Rerun` is that call, made again in Triton's interpreter, and the `KernelTrace` is the record of
its launches and operations. The functions here yield the source lines to blame. A limit is one of
the device's, such as its largest number of warps.
"""

import ast
import inspect
import time
import traceback
from collections.abc import Callable
from typing import Any

from ...devices.triton_internals.interpreting.errors import CompilationError
from ...devices.triton_internals.interpreting.kernel_trace import (
    KernelTrace,
    Line,
    TracedLaunch,
    is_users,
    syntax_tree_of,
)
from ...devices.triton_internals.interpreting.overrides import Overrides
from ...devices.vendors.limits import Limit
from ...model.errors import root_cause
from ..checks.calls import ImplementationError, LaunchRefusedError
from ..checks.guards import NAN
from .evidence import BlamedLine, BlamedLines, launch_line
from .rerun import Rerun, overriding


def _raising_line(error: BaseException, function: Callable[..., Any]) -> BlamedLines:
    """Yield the user's line that raised `error`, or the `def` if the arguments do not fit it."""
    frames = [pair for pair in traceback.walk_tb(error.__traceback__) if is_users(pair[0])]
    for frame, line in frames[-1:]:
        code = frame.f_code
        yield BlamedLine(
            Line(code.co_filename, line, ""),
            f"it is raised here, in {code.co_name}",
            is_certain=True,
        )
    entry = getattr(inspect.unwrap(function), "__code__", None)
    if not frames and entry and isinstance(error, TypeError) and entry.co_name in str(error):
        yield BlamedLine(
            Line(entry.co_filename, entry.co_firstlineno, ""),
            "the call does not fit this",
            is_certain=True,
        )


def _largest_fitting(rerun: Rerun, launch: TracedLaunch, limit: Limit, deadline: float) -> str:
    """Halve the warps or the largest tile size until the launch is within the device's `limit`.

    Return the end of a message, such as "; it fits with BLOCK=64", or "" if nothing fits by
    `deadline`. A tile size is any integer argument with an upper-case name.
    """
    if limit is Limit.GRID:
        return ""
    sizes = {
        name: value
        for name, value in launch.arguments.items()
        if type(value) is int and (name == "num_warps" if limit is Limit.WARPS else name.isupper())
    }
    while max(sizes.values(), default=0) > 1 and time.thread_time() <= deadline:
        sizes[max(sizes, key=sizes.__getitem__)] //= 2
        constants = {(launch.kernel, name): size for name, size in sizes.items()}
        with overriding(Overrides(constants=constants), deadline):
            if not Rerun(rerun.under_test, rerun.prepared, NAN).ended:
                changed = (
                    f"{n}={size}" for n, size in sizes.items() if size != launch.arguments[n]
                )
                return f"; it fits with {', '.join(changed)}"
    return ""


def _refused_statement(error: CompilationError) -> BlamedLines:
    """Yield the statement that the compiler refuses, if it is known."""
    if error.function:
        statements = [
            n for n in ast.walk(syntax_tree_of(error.function)) if isinstance(n, ast.stmt)
        ]
        code = error.function.__code__
        line = Line(code.co_filename, statements[error.statement].lineno, code.co_name)
        yield BlamedLine(line, "the compiler refuses this", is_certain=True)


def refusal_lines(trace: KernelTrace, rerun: Rerun, deadline: float) -> BlamedLines:
    """Yield the line that raised or that the compiler refuses, and then the refused launch."""
    if isinstance(rerun.ended, ImplementationError):
        if not isinstance(root := root_cause(rerun.ended.error), CompilationError):
            yield from _raising_line(rerun.ended.error, rerun.under_test.function)
            return
        yield from _refused_statement(root)
    if trace.launches:
        launch, fits = trace.launches[-1], ""
        limit = rerun.ended.limit if isinstance(rerun.ended, LaunchRefusedError) else None
        if limit:
            fits = _largest_fitting(rerun, launch, limit, deadline)
        why = f"this launch, with the grid {launch.grid}, is refused{fits}"
        yield BlamedLine(launch_line(launch), why, is_certain=True)
        if limit and trace.operations and (last := trace.operations[-1]).launch is launch:
            yield BlamedLine(last.line, "it had got as far as this")

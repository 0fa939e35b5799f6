"""The lines behind a call that an exception, a limit or the compiler has ended."""

import ast
import inspect
import time
import traceback
from collections.abc import Callable
from typing import Any

from ...devices.triton_internals.interpreting.state import CompilationError
from ...devices.triton_internals.interpreting.tape import Launched, Line, Tape, is_users, source_of
from ...model.errors import root_cause
from ...model.faults import Kind
from ..checks.calls import ImplementationError
from ..checks.guards import NAN
from .attempt import Attempt, trying
from .evidence import Clue, Clues, launch_line


def _raised(error: BaseException, function: Callable[..., Any]) -> Clues:
    frames = [pair for pair in traceback.walk_tb(error.__traceback__) if is_users(pair[0])]
    for frame, line in frames[-1:]:
        code = frame.f_code
        yield Clue(Line(code.co_filename, line, ""), f"it is raised here, in {code.co_name}")
    own = getattr(inspect.unwrap(function), "__code__", None)
    if not frames and own and isinstance(error, TypeError) and own.co_name in str(error):
        yield Clue(Line(own.co_filename, own.co_firstlineno, ""), "the call does not fit this")


def _largest_fitting(attempt: Attempt, launch: Launched, deadline: float) -> str:
    """Halve the largest tile, or the warps, until the launch is taken."""
    limit = attempt.faults[0].actual.partition(";")[0]
    sizes = {
        name: value
        for name, value in launch.named.items()
        if type(value) is int and (name == "num_warps" if "num_warps" in limit else name.isupper())
    }
    while "grid" not in limit and max(sizes.values(), default=0) > 1:
        if time.monotonic() > deadline:
            break
        sizes[max(sizes, key=sizes.__getitem__)] //= 2
        with trying(deadline, constants={(launch.kernel, n): x for n, x in sizes.items()}):
            if not Attempt(attempt.subject, attempt.problem, NAN).ended:
                changed = (f"{n}={x}" for n, x in sizes.items() if x != launch.named[n])
                return f"; it fits with {', '.join(changed)}"
    return ""


def _uncompiled(error: CompilationError) -> Clues:
    if error.function:
        statements = [n for n in ast.walk(source_of(error.function)) if isinstance(n, ast.stmt)]
        code = error.function.__code__
        at = Line(code.co_filename, statements[error.statement].lineno, code.co_name)
        yield Clue(at, "the compiler refuses this")


def refusal(tape: Tape, attempt: Attempt, deadline: float) -> Clues:
    if isinstance(attempt.ended, ImplementationError):
        if not isinstance(root := root_cause(attempt.ended.error), CompilationError):
            yield from _raised(attempt.ended.error, attempt.subject.function)
            return
        yield from _uncompiled(root)
    if tape.launches:
        launch, is_limit = tape.launches[-1], attempt.faults[0].kind == Kind.LAUNCH_LIMIT
        too_large = is_limit or "numel" in attempt.faults[0].actual
        fits = _largest_fitting(attempt, launch, deadline) if too_large else ""
        why = f"this launch, with the grid {launch.grid}, is refused{fits}"
        yield Clue(launch_line(launch), why)
        if is_limit and tape.operations and (last := tape.operations[-1]).launch is launch:
            yield Clue(last.at, "it had got as far as this")

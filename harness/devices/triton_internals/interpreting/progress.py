"""The callbacks by which the interpreter shows that a slow call is not a hung one."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from .scoped import Scoped


@dataclass
class InterpreterProgress(Scoped):
    """The callbacks that the interpreter calls as it works.

    Inside a `with` block on an instance, that instance is `current`, and its callbacks are used.
    """

    current: ClassVar["InterpreterProgress"]

    # This is called when a program starts, and when a load or a store reaches a new tile.
    on_step: Callable[[], None] = lambda: None
    # This is entered while the compiler's front end checks a launch.
    compiling: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


InterpreterProgress.current = InterpreterProgress()
